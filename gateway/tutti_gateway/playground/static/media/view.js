// Files as the page shows them.
import { element } from "../dom.js";
import { kindOf } from "./files.js";

// A picture or a player, with the file's name and a way to save it.
export function view(file, label = file.name) {
  const [kind, src] = [kindOf(file), URL.createObjectURL(file)];
  const media =
    kind === "image" ? element("img", { src, alt: label }) : element(kind, { src, controls: true, ariaLabel: label });
  const save = element("a", { href: src, download: file.name, ariaLabel: `Save ${file.name}` }, "Save");
  const caption = element("div", { className: "name" }, element("span", { title: file.name }, file.name), save);
  return element("div", { className: `file ${kind}` }, media, caption);
}

export function pauseAll(except) {
  for (const media of document.querySelectorAll(".file > :is(audio, video)")) if (media !== except) media.pause();
}

// Removes a part of the page, and frees its blob URLs.
export function discard(node) {
  for (const media of node.querySelectorAll("[src^='blob:']")) URL.revokeObjectURL(media.src);
  node.remove();
}
