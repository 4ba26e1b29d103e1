// Files as the page shows them, and as a request holds them.
import { element } from "./dom.js";

// A body may have 256 MiB, and base64 adds a third.
const MAX_MEGABYTES = 190;
// Browsers give these no type on some systems.
const KINDS_BY_ENDING = {
  ...Object.fromEntries(["heic", "heif", "hif", "avif"].map((ending) => [ending, "image"])),
  ...Object.fromEntries(["mkv", "avi", "mov"].map((ending) => [ending, "video"])),
  ...Object.fromEntries(["flac", "opus", "m4a"].map((ending) => [ending, "audio"])),
};

export const KIND_NAMES = { image: "a picture", audio: "a sound", video: "a video" };

export const kindOf = (file) =>
  file.type.match(/^(image|audio|video)\//)?.[1] ?? KINDS_BY_ENDING[file.name.split(".").pop().toLowerCase()];

// For a file picker's `accept`.
export const patternsFor = (kind) => [
  `${kind}/*`,
  ...Object.keys(KINDS_BY_ENDING).flatMap((ending) => (KINDS_BY_ENDING[ending] === kind ? [`.${ending}`] : [])),
];

export const anyOf = (kinds) =>
  new Intl.ListFormat("en-GB", { type: "disjunction" }).format(kinds.map((kind) => KIND_NAMES[kind]));

// Why a file cannot join those that are `attached`, or "".
export function refusal(file, attached, inputs) {
  if (!inputs.length) return `${file.name} cannot be attached: only text is taken here.`;
  if (!inputs.includes(kindOf(file))) return `This model cannot take ${file.name}. Attach ${anyOf(inputs)}.`;
  if (!file.size) return `${file.name} is empty.`;
  if (attached.reduce((sum, other) => sum + other.size, file.size) > MAX_MEGABYTES * 2 ** 20) {
    return `With ${file.name}, the files pass the limit of ${MAX_MEGABYTES} MiB. Compress or cut it.`;
  }
  return "";
}

export function partOf(file) {
  const type = `${kindOf(file)}_url`;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type, [type]: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach it again.`));
    // Without its type, which may hold a comma. The server detects the format from the bytes.
    reader.readAsDataURL(new Blob([file]));
  });
}

export function view(file, label = file.name) {
  const [kind, src] = [kindOf(file), URL.createObjectURL(file)];
  if (kind === "image") return element("img", { src, alt: label });
  return element(kind, { src, controls: true, ariaLabel: label, onplay: (event) => pauseAll(event.target) });
}

export function pauseAll(except) {
  for (const media of document.querySelectorAll("audio, video")) if (media !== except) media.pause();
}

// Empties a part of the page, and frees its blob URLs.
export function discard(node) {
  for (const media of node.querySelectorAll("[src^='blob:']")) URL.revokeObjectURL(media.src);
  node.replaceChildren();
}
