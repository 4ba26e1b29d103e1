// Live mode's controls, and the devices and the connection that last as long as it does.
import { openRealtime } from "../api.js";
import { choices } from "../controls.js";
import { byId, show } from "../dom.js";
import { closeCamera, openCamera } from "./camera.js";
import { openMicrophone } from "./microphone.js";
import { Session } from "./session.js";

const [mute, camera] = ["mute", "camera"].map(byId);
const isPressed = (button) => button.ariaPressed === "true";

// The session, once it is connected.
export let live = null;
let microphone = null;
// Set from the start of Live mode to its end. Aborting it frees what has been opened so far.
let running = null;
let modelId = "";

export async function startLive(onFailure) {
  const { signal } = (running = new AbortController());
  modelId = choices().model.id;
  const fail = (error) => {
    if (signal.aborted) return;
    endLive();
    onFailure(error);
  };
  // The user may end Live mode while the browser asks for the microphone, or while it connects.
  const owned = async (opening) => {
    const opened = await opening;
    if (signal.aborted) opened.close();
    signal.throwIfAborted();
    signal.addEventListener("abort", () => opened.close());
    return opened;
  };
  show(byId("problem"), "");
  showPanel(true);
  try {
    microphone = await owned(openMicrophone(() => fail(new Error("The microphone was disconnected."))));
    microphone.setMuted(isPressed(mute));
    const socket = await owned(openRealtime(modelId));
    const session = (live = new Session(socket, choices(), { onChange: showStatus, onLost: fail }));
    signal.addEventListener("abort", () => session.close());
    await session.ready;
    signal.throwIfAborted();
    microphone.start((piece) => {
      session.hear(piece);
      showLevel(piece);
    });
    showStatus();
  } catch (error) {
    fail(error);
  }
}

export function endLive() {
  if (!running) return;
  running.abort();
  running = live = microphone = null;
  setCamera(false);
  showPanel(false);
}

function showPanel(isOn) {
  byId("live").hidden = !isOn;
  byId("go-live").disabled = byId("record").disabled = isOn;
  camera.hidden = !choices().model.inputs.includes("image");
  mute.ariaPressed = "false";
  showStatus();
  byId(isOn ? "mute" : "go-live").focus();
}

function showStatus() {
  const status = live?.status ?? "Connecting…";
  show(byId("live-status"), status === "Listening" && isPressed(mute) ? "Muted" : status);
}

function showLevel(piece) {
  const peak = piece.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0) / 32768;
  byId("level").style.scale = 1 + Math.sqrt(peak);
}

async function setCamera(isOn) {
  camera.ariaPressed = String(isOn);
  if (!isOn) return closeCamera();
  await openCamera(() => setCamera(false)).catch((error) => {
    camera.ariaPressed = "false";
    show(byId("problem"), error.message);
  });
}

mute.onclick = () => {
  mute.ariaPressed = String(!isPressed(mute));
  microphone?.setMuted(isPressed(mute));
  showStatus();
};
camera.onclick = () => setCamera(!isPressed(camera));
byId("end-live").onclick = endLive;
document.addEventListener("change", () => {
  // A session cannot change its model, even while it is still connecting.
  if (choices().model.id !== modelId) endLive();
  live?.configure(choices());
});
