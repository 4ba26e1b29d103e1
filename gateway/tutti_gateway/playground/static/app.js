// The conversation, and what each key and button does to it.
import { checkKey, describe, storeKey, KeyError } from "./api.js";
import { chatOptions, inputs, mode, modelName, showServer } from "./controls.js";
import { byId, element, show } from "./dom.js";
import { discard, partOf, pauseAll, refusal } from "./media.js";
import { allowSound } from "./player.js";
import { record } from "./recorder.js";
import { Turn } from "./turn.js";

const POLL_MILLISECONDS = 2000;
const [text, problem, scroller] = ["text", "problem", "scroller"].map(byId);

let history = [];
let attached = [];
// The turn that is being generated or played.
let current = null;
// Settles once the last turn is in the history.
let written = Promise.resolve();
// A promise of the recording in progress. It is set before the browser asks for the microphone.
let recording = null;
let followsEnd = true;

async function send() {
  if (byId("send").disabled) return;
  allowSound();
  show(problem, "");
  const spoken = await endRecording();
  if (spoken) attach([spoken]);
  const [words, files] = [text.value.trim(), attached];
  if (mode() === "draw" && files.length) return show(problem, "A picture is drawn from words alone. Remove the files.");
  if (!words && !files.length) return;
  setComposer("", []);
  stop();
  const turn = (current = new Turn(words, files));
  byId("welcome").hidden = true;
  byId("stop").hidden = false;
  byId("turns").append(turn.element);
  followsEnd = true;
  const messages = history;
  await (written = written.then(() => answer(turn, words, files, messages)));
  await turn.finish();
  if (current !== turn) return;
  current = null;
  if (document.activeElement === byId("stop")) text.focus();
  byId("stop").hidden = true;
}

async function answer(turn, words, files, messages) {
  try {
    if (mode() === "draw") await turn.draw(words, byId("size").value, modelName());
    else await converse(turn, words, files, messages);
    byId("announcer").textContent = turn.words || "The reply is ready.";
  } catch (error) {
    if (turn.stopped) return turn.note("Stopped.");
    turn.note(error.message || "This server needs an API key.", "problem");
    byId("announcer").textContent = error.message;
    if (!text.value && !attached.length) setComposer(words, files);
    if (error instanceof KeyError) askForKey(true);
  }
}

// A turn that failed stays out of the history, or each later one would fail with it.
async function converse(turn, words, files, messages) {
  const parts = await Promise.all(files.map(partOf));
  const question = { role: "user", content: words ? [...parts, { type: "text", text: words }] : parts };
  const instructions = byId("instructions").value.trim();
  const system = instructions ? [{ role: "system", content: instructions }] : [];
  const remember = () => messages.push(question, { role: "assistant", content: turn.words });
  try {
    await turn.chat({ messages: [...system, ...messages, question], ...chatOptions() });
  } catch (error) {
    if (turn.stopped && turn.words) remember();
    throw error;
  }
  remember();
}

function stop() {
  current?.stop();
  pauseAll();
}

function setComposer(words, files) {
  text.value = words;
  attached = files;
  byId("attachments").replaceChildren(...files.map(chip));
}

function chip(file) {
  const onclick = () => {
    setComposer(text.value, attached.filter((other) => other !== file));
    text.focus();
  };
  const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, "×");
  return element("li", {}, element("span", {}, file.name), remove);
}

function attach(files) {
  const refusals = files.map((file) => {
    const reason = refusal(file, attached, inputs());
    if (!reason) setComposer(text.value, [...attached, file]);
    return reason;
  });
  show(problem, refusals.filter(Boolean).join(" "));
}

function beginRecording() {
  stop();
  show(problem, "");
  recording = record(showRecording).catch((error) => {
    show(problem, error.message);
    recording = null;
  });
}

async function endRecording() {
  const ending = recording;
  recording = null;
  const file = await (await ending)?.finish();
  showRecording(null);
  return file;
}

function showRecording(seconds) {
  const [button, isOn] = [byId("record"), seconds !== null];
  button.classList.toggle("recording", isOn);
  button.ariaLabel = button.title = isOn ? "Send the recording (Esc discards it)" : "Record a question";
  byId("recorded").textContent = isOn ? `${Math.floor(seconds / 60)}:${`${seconds % 60}`.padStart(2, "0")}` : "";
}

function askForKey(isNeeded) {
  byId("key-form").hidden = !isNeeded;
  byId("composer").hidden = byId("examples").hidden = isNeeded;
  (isNeeded ? byId("key") : text).focus();
}

async function signIn() {
  const error = await checkKey().then(() => null, (failure) => failure);
  show(problem, error instanceof KeyError ? error.message : "");
  askForKey(error instanceof KeyError);
}

async function watchServer() {
  try {
    const { problem: reason, ...server } = await describe();
    showServer(server);
    show(byId("health"), reason);
  } catch (error) {
    show(byId("health"), error.message);
  }
  setTimeout(() => requestAnimationFrame(watchServer), POLL_MILLISECONDS); // A hidden tab gets no frames.
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  storeKey(byId("key").value.trim());
  byId("key").value = "";
  signIn();
};
text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape") return;
  stop();
  endRecording();
};
byId("examples").onclick = ({ target }) => {
  if (!target.matches("button")) return;
  text.value = target.textContent;
  text.focus();
  send();
};
byId("clear").onclick = () => {
  stop();
  endRecording();
  history = [];
  discard(byId("turns"));
  show(problem, "");
  byId("welcome").hidden = false;
  text.focus();
};
byId("stop").onclick = stop;
byId("record").onclick = () => (recording ? send() : beginRecording());
byId("modes").addEventListener("change", endRecording);
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = text.onpaste = (event) => {
  const { files } = event.dataTransfer ?? event.clipboardData;
  if (!files.length) return;
  event.preventDefault();
  attach([...files]);
};

// The view follows a growing reply, unless the reader has scrolled up from it.
let lastTop = 0;
scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  followsEnd = scrollHeight - scrollTop - clientHeight < 40 || (followsEnd && scrollTop >= lastTop);
  lastTop = scrollTop;
};
const follower = new ResizeObserver(() => followsEnd && scroller.scrollTo(0, scroller.scrollHeight));
for (const growing of [byId("turns"), scroller]) follower.observe(growing);

await watchServer();
await signIn();
