// Shows the controls for what the served model can do, and hides the rest.
import { byId, element, show } from "./dom.js";
import { anyOf, patternsFor } from "./media.js";

const EXAMPLES = {
  chat: ["Why is the sky blue?", "Tell me a short story.", "What is a cat?"],
  draw: ["A cup of coffee on a table", "A lighthouse at dusk"],
};
const NO_VOICE = "off";
const modes = byId("composer").elements.mode;

let model = { modes: ["chat"], ready: {}, inputs: [], voices: [] };

export const mode = () => (model.modes.includes(modes.value) ? modes.value : model.modes[0]);
export const inputs = () => (mode() === "chat" ? model.inputs : []);

// The fields of a chat request that the controls decide.
export function chatOptions() {
  const sound = !byId("sound-option").hidden && byId("sound").checked ? { use_audio_in_video: true } : {};
  const { value, dataset } = byId("voice").selectedOptions[0] ?? {};
  if (!model.speaks || value === NO_VOICE) return { ...sound, modalities: ["text"] };
  return { ...sound, modalities: ["text", "audio"], audio: { voice: dataset.voice, format: "pcm16" } };
}

export function showModel(described) {
  // Rebuilding a control would close it, or take its focus.
  if (JSON.stringify(described) === JSON.stringify(model)) return;
  model = described;
  byId("model").textContent = byId("model").title = model.model;
  if (model.speaks) listVoices();
  updateControls();
}

function listVoices() {
  const select = byId("voice");
  const chosen = select.value;
  const options = (model.voices.length ? model.voices : [""]).map((voice, index) => {
    const option = element("option", { value: `voice:${voice}` }, voice || "Default voice");
    // The default voice is not named, so that text in another language gets a voice that knows it.
    option.dataset.voice = index ? voice : "";
    return option;
  });
  select.replaceChildren(...options, element("option", { value: NO_VOICE }, "Text only"));
  select.value = chosen;
  if (!select.value) select.selectedIndex = 0;
}

function updateControls() {
  const [draws, takes] = [mode() === "draw", inputs()];
  const shown = {
    modes: model.modes.length > 1,
    attach: takes.length,
    record: takes.includes("audio"),
    voice: !draws && model.speaks,
    "instructions-option": !draws,
    "sound-option": takes.includes("video") && takes.includes("audio"),
    "size-option": draws,
  };
  for (const [id, isShown] of Object.entries(shown)) byId(id).hidden = !isShown;
  const ready = model.ready[mode()];
  byId("send").disabled = !ready;
  byId("files").accept = takes.flatMap(patternsFor).join();
  byId("text").placeholder = draws ? "Describe a picture" : "Ask anything";
  show(byId("abilities"), ready ? welcomeText(draws, takes) : "Waiting for the model…");
  byId("examples").replaceChildren(...(ready ? EXAMPLES[mode()] : []).map((x) => element("button", {}, x)));
}

function welcomeText(draws, takes) {
  if (draws) return "Describe a picture, and watch it being drawn.";
  const ways = takes.includes("audio") ? "Type or speak" : "Type a question";
  const attach = takes.length ? `, or attach ${anyOf(takes)}` : "";
  return `${ways}${attach}.${model.speaks ? " The reply is spoken while it is still being written." : ""}`;
}

byId("modes").onchange = updateControls;
byId("more").onclick = () => {
  byId("options").hidden = !byId("options").hidden;
  byId("more").ariaExpanded = String(!byId("options").hidden);
};
