// Strings become text nodes here, never markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const byId = (id) => document.getElementById(id);

// Shows the text in a node, or hides the node if the text is empty.
export function show(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}

// For a button that starts and ends something: a double click would undo its own first half.
export function onSingleClick(button, action) {
  button.onclick = (event) => event.detail > 1 || action();
}
