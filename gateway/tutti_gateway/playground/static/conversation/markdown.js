// The Markdown that models write, as DOM nodes. HTML stays text, and nothing is ever loaded from a URL.
import { element } from "../dom.js";

// Deeper nesting stays text, so that no reply can exhaust the stack.
const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,}(?!~))[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*(?:[-*+•]|(\d{1,9})[.)])[ \t]+/;
const DIVIDER_CELL = /^:?-+:?$/;

// Each search for a closing mark is bounded, so that the time stays linear in the length of the text.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_{}[\]()#+\-.!|~<>])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{0,1000}?[^`])\k<ticks>(?!`)/,
    /(?<image>!?)\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<url>https?:\/\/[^\s<>"]{0,2000}[^\s<>".,;:!?'*_)\]])/,
    // Not after a letter or a digit, so that 2*3*4, x**2 and snake_case keep their marks.
    /(?<![A-Za-z0-9*_])(?<mark>\*{1,3}|_{1,3}|~~)(?![\s*_])(?<inner>.{1,1000}?)/.source +
      // A closing mark is a whole run, or the end of one that also closes an inner span.
      /(?<![\s\\])(?:(?<![*_])|(?<=\*)(?=\*\*)|(?<=\*\*))\k<mark>(?![*_]|(?<=_)[A-Za-z0-9])/.source,
  ]
    .map((pattern) => pattern.source ?? pattern)
    .join("|"),
  "gs",
);

export const markdown = (text) => blocks(text.replaceAll("\r\n", "\n").split("\n"), 0);

// Each takes the lines that are left, and if they begin with its kind of block, removes them and returns it.
const READERS = [codeBlock, heading, rule, quote, list, table, paragraph];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(READERS.reduce((node, read) => node ?? read(lines, depth), null));
    else takeWhile(lines, (line) => !line.trim());
  }
  return nodes;
}

// Removes the lines before the first one, from `from` on, that does not pass `test`.
function takeWhile(lines, test, from = 0) {
  const end = lines.findIndex((line, index) => index >= from && !test(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

// In columns. Some models indent their lists with tabs.
const widthOf = (text) => text.replaceAll("\t", "    ").length;
const indentOf = (line) => widthOf(line.match(/^\s*/)[0]);

// Tabs beyond `width` stay, since code may need them.
function dedented(line, width) {
  let [at, left] = [0, Math.min(indentOf(line), width)];
  while (left > 0) left -= widthOf(line[at++]);
  return " ".repeat(-left) + line.slice(at);
}

// One that is not closed yet runs to the end, as it does while the reply streams.
function codeBlock(lines) {
  const [, fence] = lines[0].match(FENCE) ?? [];
  if (!fence) return null;
  const indent = indentOf(lines[0]);
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const code = takeWhile(lines, (line) => !closes(line), 1).slice(1);
  lines.shift();
  const text = code.map((line) => dedented(line, indent)).join("\n");
  return element("pre", { dir: "ltr", tabIndex: 0 }, element("code", {}, text));
}

function heading(lines) {
  const [, marks, text] = lines[0].match(HEADING) ?? [];
  if (!marks) return null;
  lines.shift();
  return element(`h${Math.min(marks.length + 2, 6)}`, {}, ...inline(text)); // The page has h1 and h2.
}

function rule(lines) {
  return RULE.test(lines[0]) && lines.shift() ? element("hr") : null;
}

function quote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return quoted.length ? element("blockquote", {}, ...blocks(quoted, depth + 1)) : null;
}

function list(lines, depth) {
  const [marker, number] = lines[0].match(ITEM) ?? [];
  if (!marker) return null;
  const indent = indentOf(marker);
  const made = element(number ? "ol" : "ul");
  for (let item; (item = lines[0]?.match(ITEM)) && Boolean(item[1]) === Boolean(number); ) {
    const [first, ...rest] = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent + 1, 1);
    const inner = [first.slice(item[0].length), ...rest.map((line) => dedented(line, widthOf(item[0])))];
    // The model's own numbers, since they are the ones that are spoken.
    made.append(element("li", number ? { value: item[1] } : {}, ...blocks(inner, depth + 1)));
  }
  return made;
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

const isTable = (head, divider = "") =>
  head.includes("|") && divider.includes("|") && cellsOf(divider).every((cell) => DIVIDER_CELL.test(cell));

function table(lines) {
  if (!isTable(lines[0], lines[1])) return null;
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const row = (line, tag) => element("tr", {}, ...cellsOf(line).map((cell) => element(tag, {}, ...inline(cell))));
  return element("table", {}, row(head, "th"), ...body.map((line) => row(line, "td")));
}

function paragraph(lines) {
  const opensBlock = (line, index) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line)) || isTable(line, lines[index + 1]);
  const own = takeWhile(lines, (line, index) => line.trim() && !opensBlock(line, index), 1);
  return element("p", { dir: "auto" }, ...inline(own.join("\n").trim()));
}

function inline(text, depth = 0) {
  const nodes = [];
  let at = 0;
  for (const match of depth > MAX_DEPTH ? [] : text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), span(match, depth + 1));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span({ 0: source, groups: { escaped, code, image, label, target, url, mark, inner } }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (url) return link(url, [url]) ?? source;
  // A picture becomes a link, since loading it would tell its host about the conversation.
  if (target) return link(target, image ? [`Picture: ${label || target}`] : inline(label || target, depth)) ?? source;
  if (mark === "~~") return element("del", {}, ...inline(inner, depth));
  const made = element(mark.length === 1 ? "em" : "strong", {}, ...inline(inner, depth));
  return mark.length === 3 ? element("em", {}, made) : made;
}

function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);
}
