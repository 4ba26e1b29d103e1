// The question that is being written: its text, its files and its recording. The first two survive a reload.
import { inputs } from "./controls.js";
import { byId, element, onSingleClick, show } from "./dom.js";
import { identified, refusal } from "./media/files.js";
import { record } from "./media/recorder.js";
import { load, reportDamage, save, saveSettings, settings } from "./storage.js";

const FILES_KEY = "draft/files";
const TOO_SHORT = "The recording was too short. Press the microphone once, speak, and press it again.";
const [text, problem] = ["text", "problem"].map(byId);

let attached = [];
// Settles once every file that was offered is attached or refused.
let attaching = load(FILES_KEY)
  .then((saved) => showFiles(saved.get(FILES_KEY) ?? []))
  .catch(reportDamage);
// A promise of the recording in progress. It is set before the browser asks for the microphone.
let recording = null;

export const isEmpty = () => !text.value && !attached.length;

// Ends any recording. The result is null if that recording is of no use.
export async function finishedDraft() {
  const [wasRecording, file] = [Boolean(recording), await endRecording()];
  if (wasRecording && !file) {
    if (problem.hidden) show(problem, TOO_SHORT);
    return null;
  }
  await (file ? attach([file]) : attaching);
  return { text: text.value.trim(), files: attached };
}

export function setDraft(words, files = attached) {
  text.value = words;
  saveSettings({ draft: words });
  if (files !== attached) setFiles(files);
}

function setFiles(files) {
  showFiles(files);
  save(FILES_KEY, files);
}

function showFiles(files) {
  byId("attachments").replaceChildren(...files.map(chip));
  attached = files;
}

function chip(file) {
  const onclick = () => {
    setFiles(attached.filter((other) => other !== file));
    text.focus();
  };
  const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, "×");
  return element("li", {}, element("span", {}, file.name), remove);
}

function attach(offered) {
  attaching = attaching.then(async () => {
    const files = await Promise.all(offered.map(identified));
    const [kept, refusals] = [[...attached], []];
    for (const file of files) {
      const reason = refusal(file, kept, inputs());
      if (reason) refusals.push(reason);
      else kept.push(file);
    }
    setFiles(kept);
    show(problem, refusals.join(" "));
  });
  return attaching;
}

function beginRecording() {
  show(problem, "");
  recording = record(showRecording).catch((error) => {
    show(problem, error.message);
    recording = null;
  });
}

// Gives the recording's file, if there is one.
export async function endRecording() {
  const ending = recording;
  recording = null;
  const file = await (await ending)?.finish();
  if (!recording) showRecording(null);
  return file;
}

function showRecording(seconds) {
  const [button, isOn] = [byId("record"), seconds !== null];
  button.classList.toggle("recording", isOn);
  button.ariaLabel = button.title = isOn ? "Send the recording" : "Record a question";
  byId("discard").hidden = !isOn;
  byId("recorded").textContent = isOn ? `${Math.floor(seconds / 60)}:${`${seconds % 60}`.padStart(2, "0")}` : "";
}

// `send` is called when the draft should go, and `onRecord` just before a recording begins.
export function listen(send, onRecord) {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  onSingleClick(byId("record"), () => {
    if (recording) return send();
    onRecord();
    beginRecording();
  });
}

text.value = settings.draft ?? "";
text.oninput = () => saveSettings({ draft: text.value });
byId("discard").onclick = () => {
  endRecording();
  byId("record").focus();
};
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
