// Which turns the model is sent, and as what. A part of a message is { turn, text } or { turn, file }.
import { kindOf } from "../media/files.js";

// A turn that failed stays out, or each later one would fail with it.
export const isRemembered = ({ state }) => state.kind === "chat" && state.status !== "failed" && !state.isForgotten;

// Drops a third at once, since each drop invalidates the server's prefix cache.
export const withoutOldest = (turns) => turns.slice(Math.max(Math.floor(turns.length / 3), 1));

// Marks turns as no longer sent, and says so under `current`.
export function forget(turns, current) {
  for (const turn of turns) turn.update({ isForgotten: true });
  if (turns.length) current.note("The conversation is full, so the model no longer sees the faded turns above.");
}

// The roles alternate, as some chat templates demand: a question that got no reply joins the next one.
export function messagesOf(turns, model) {
  const messages = [];
  const add = (role, parts) => {
    if (messages.at(-1)?.role === role) messages.at(-1).parts.push(...parts);
    else if (parts.length) messages.push({ role, parts });
  };
  const lastWithCamera = turns.findLast((turn) => turn.files.some((file) => isCameraFrame(turn, file)));
  for (const turn of turns) {
    const files = turn.files.filter((file) => !isCameraFrame(turn, file) || turn === lastWithCamera);
    const parts = [...files.map((file) => partOf(turn, file, model)), { turn, text: turn.state.text }];
    const question = parts.filter((part) => part.file || part.text.trim());
    add("user", question);
    // A reply to a silent recording answers nothing. In Live mode it continues the reply before.
    const isAnswer = question.length || (turn.state.isLive && messages.length);
    if (isAnswer && turn.state.words.trim()) add("assistant", [{ turn, text: turn.state.words }]);
  }
  return messages;
}

const isCameraFrame = (turn, file) => turn.state.isLive && kindOf(file) === "image";

// A recording is transcribed once. After that, only a model with its own audio encoder needs the sound.
function partOf(turn, file, model) {
  const transcript = turn.state.heard[turn.files.indexOf(file)];
  const needsSound = model.inputs.includes("audio") && !model.usesAsr;
  return transcript === undefined || needsSound ? { turn, file } : { turn, text: transcript };
}

// The messages with only the files that pass `takes`. `onLeftOut` gets each of the others.
export function withFilesThat(takes, messages, onLeftOut) {
  const kept = (part) => {
    if (!part.file || takes(part.file)) return part;
    onLeftOut(part);
    return { turn: part.turn, text: `[${part.file.name}]` };
  };
  return messages.map(({ role, parts }) => ({ role, parts: parts.map(kept) }));
}
