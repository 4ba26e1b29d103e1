// Starts the page, and joins its parts: sending, stopping, clearing and the API key.
import { checkKey, describe, storeKey, KeyError } from "./api.js";
import * as composer from "./composer.js";
import { choices, showServer } from "./controls.js";
import { chat } from "./conversation/chat.js";
import * as conversation from "./conversation/conversation.js";
import { draw } from "./conversation/draw.js";
import { byId, onSingleClick, show } from "./dom.js";
import { endLive, live, startLive } from "./live/panel.js";
import { allowSound } from "./media/player.js";
import { pauseAll } from "./media/view.js";
import { removeAll } from "./storage.js";

const POLL_MILLISECONDS = 2000;
const [text, problem] = ["text", "problem"].map(byId);

async function send() {
  if (byId("send").disabled) return;
  allowSound();
  show(problem, "");
  const draft = await composer.finishedDraft();
  // Two sends may have waited for one draft, and the first has taken it.
  if (!draft || composer.isEmpty() || (!draft.text && !draft.files.length)) return;
  const chosen = choices();
  if (chosen.mode === "draw" && draft.files.length) {
    return show(problem, "A picture is drawn from words alone. Remove the files.");
  }
  composer.setDraft("", []);
  stop();
  const earlier = [...conversation.turns];
  const turn = conversation.addTurn({ kind: chosen.mode, text: draft.text }, draft.files);
  try {
    await (chosen.mode === "draw" ? draw(turn, chosen) : chat(turn, earlier, chosen));
    turn.end("done");
    byId("announcer").textContent = turn.state.words || "The reply is ready.";
  } catch (error) {
    if (turn.isOpen) fail(turn, error);
  }
  live?.remember(turn);
}

// The question is given back for another try, without a file that would only fail it again.
function fail(turn, error) {
  turn.end("failed", error.message || "This server needs an API key.");
  byId("announcer").textContent = error.message;
  if (composer.isEmpty()) composer.setDraft(turn.state.text, turn.files.filter((file) => file !== error.file));
  if (error instanceof KeyError) askForKey(true);
}

// Live mode ends its own turns, since the server must learn how much was heard.
const typedTurns = () => [...conversation.active].filter((turn) => !turn.state.isLive);

function stop() {
  live?.interrupt();
  for (const turn of typedTurns()) turn.stop();
  pauseAll();
}

function closeDevices() {
  endLive();
  composer.endRecording();
}

function clear() {
  closeDevices();
  conversation.clear();
  show(problem, "");
  text.focus();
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

composer.listen(send, stop);
byId("stop").onclick = stop;
byId("clear").onclick = clear;
byId("erase").onclick = async () => {
  clear();
  storeKey("");
  await removeAll();
  location.reload();
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  storeKey(byId("key").value.trim());
  byId("key").value = "";
  signIn();
};
byId("examples").onclick = ({ target }) => {
  if (!target.matches("button")) return;
  composer.setDraft(target.textContent);
  text.focus();
  send();
};
onSingleClick(byId("go-live"), () => {
  stop();
  composer.endRecording();
  startLive((error) => {
    show(problem, error.message);
    if (error instanceof KeyError) askForKey(true);
  });
});
// The browser may keep the page for its Back button, and must not then listen again.
addEventListener("pagehide", closeDevices);
document.onkeydown = (event) => {
  if (event.key !== "Escape") return;
  stop();
  composer.endRecording();
};
// A file that the user plays silences the reply. Its text goes on, and its speech can be played afterwards.
byId("turns").addEventListener(
  "play",
  ({ target }) => {
    pauseAll(target);
    live?.interrupt();
    for (const turn of typedTurns()) turn.player.stop();
  },
  { capture: true },
);

await Promise.all([conversation.restore(), watchServer()]);
await signIn();
