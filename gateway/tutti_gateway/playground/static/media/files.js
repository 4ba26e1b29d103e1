// What kind a file is, whether it can be attached, and its bytes as a request holds them.

// A body may have 256 MiB, and base64 adds a third.
const MAX_MEGABYTES = 190;
export const MAX_BYTES = MAX_MEGABYTES * 2 ** 20;
// Browsers give these no type on some systems.
const KINDS_BY_ENDING = {
  ...Object.fromEntries(["heic", "heif", "hif", "avif"].map((ending) => [ending, "image"])),
  ...Object.fromEntries(["mkv", "avi", "mov"].map((ending) => [ending, "video"])),
  ...Object.fromEntries(["flac", "opus", "m4a", "mka", "weba"].map((ending) => [ending, "audio"])),
};
// Browsers call these video, though they may hold only sound.
const SOUND_CONTAINERS = [".webm", ".mkv", ".mp4", ".mov", ".3gp", ".ogg"];
const SIGNATURES = {
  image: /^(\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|....ftyp(hei[cx]|mif1|avif))/s,
  audio: /^(RIFF....WAVE|ID3|fLaC)/s,
};
// A file's tracks are listed well within this.
const HEAD_BYTES = 1 << 18;
const KIND_NAMES = { image: "a picture", audio: "a sound", video: "a video" };

export const kindOf = (file) =>
  file.type.match(/^(image|audio|video)\//)?.[1] ?? KINDS_BY_ENDING[file.name.split(".").pop().toLowerCase()];

export const totalBytes = (files) => files.reduce((sum, file) => sum + file.size, 0);

// The file with a type that follows its content, since a browser goes by the name alone.
export async function identified(file) {
  const kind = await kindByContent(file).catch(() => undefined);
  if (!kind || kind === kindOf(file)) return file;
  return new File([file], file.name, { type: `${kind}/${file.type.split("/")[1] ?? "unknown"}` });
}

// A <video> element cannot tell: it also plays only the sound of a video whose codec it lacks.
async function kindByContent(file) {
  const head = await binaryText(file.slice(0, HEAD_BYTES));
  const signed = Object.keys(SIGNATURES).find((kind) => SIGNATURES[kind].test(head));
  if (signed) return signed;
  if (head.startsWith("\x1a\x45\xdf\xa3")) {
    // Matroska and WebM name each track's codec.
    return byTracks(head, /\x86[\x81-\xff]V_[A-Z]{2}/, /\x86[\x81-\xff]A_[A-Z]{2}/);
  }
  if (head.startsWith("OggS")) return byTracks(head, /\x80theora/, /OpusHead|\x01vorbis|\x7fFLAC/);
  // An audiobook's chapter pictures are a video track, so a file that is named as a sound stays one.
  if (head.startsWith("ftyp", 4) && kindOf(file) !== "audio") {
    return byTracks(await movieBox(file), /hdlr.{8}vide/s, /hdlr.{8}soun/s);
  }
}

const byTracks = (text, video, audio) => (video.test(text) ? "video" : audio.test(text) ? "audio" : undefined);

// An MP4 file lists its tracks in this box, which may come last.
async function movieBox(file) {
  for (let at = 0, size; at < file.size; at += size) {
    const header = new DataView(await file.slice(at, at + 16).arrayBuffer());
    size = header.getUint32(0) === 1 ? Number(header.getBigUint64(8)) : header.getUint32(0);
    if (size < 8) break;
    if ((await binaryText(file.slice(at + 4, at + 8))) === "moov") return binaryText(file.slice(at, at + size));
  }
  return "";
}

// One character for each byte.
const binaryText = async (blob) => atob(await base64Of(blob));

// For a file picker's `accept`.
export const patternsFor = (kind) => [
  `${kind}/*`,
  ...Object.keys(KINDS_BY_ENDING).flatMap((ending) => (KINDS_BY_ENDING[ending] === kind ? [`.${ending}`] : [])),
  ...(kind === "audio" ? SOUND_CONTAINERS : []),
];

export const anyOf = (kinds) =>
  new Intl.ListFormat("en-GB", { type: "disjunction" }).format(kinds.map((kind) => KIND_NAMES[kind]));

// Why a file cannot join those that are `attached`, or "".
export function refusal(file, attached, inputs) {
  if (!inputs.length) return `${file.name} cannot be attached: only text is taken here.`;
  if (!inputs.includes(kindOf(file))) return `This model cannot take ${file.name}. Attach ${anyOf(inputs)}.`;
  if (!file.size) return `${file.name} is empty.`;
  if (totalBytes([...attached, file]) > MAX_BYTES) {
    return `With ${file.name}, the files pass the limit of ${MAX_MEGABYTES} MiB. Compress or cut it.`;
  }
  return "";
}

export function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(Object.assign(new Error(`${file.name} cannot be read. Attach it again.`), { file }));
    // Without its type, which may hold a comma.
    reader.readAsDataURL(new Blob([file]));
  });
}

// The server detects the format from the bytes.
export const dataUrlOf = async (file) => `data:application/octet-stream;base64,${await base64Of(file)}`;

export const decodeBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

// A name that any file system takes, from the first words of `text`.
export function fileName(text, fallback, ending) {
  const words = text.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? [fallback];
  return `${[...words.slice(0, 8).join("-")].slice(0, 60).join("")}.${ending}`;
}

// Such as "recording-14-05-09.webm".
export const timedName = (what, ending) => fileName(`${what} ${new Date().toTimeString().slice(0, 8)}`, what, ending);
