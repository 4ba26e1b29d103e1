// Shows the controls for what the chosen model can do, and hides the rest.
import { byId, element, show } from "./dom.js";
import { anyOf, patternsFor } from "./media.js";

const EXAMPLES = {
  chat: ["Why is the sky blue?", "Tell me a short story.", "What is a cat?"],
  draw: ["A cup of coffee on a table", "A lighthouse at dusk"],
};
const NO_VOICE = "off";
const modes = byId("composer").elements.mode;

const NO_MODEL = { id: "", inputs: [], voices: [] };

let server = { modes: ["chat"], models: [] };
let model = NO_MODEL;
// By mode, the model that the user picked.
const picked = {};

export const mode = () => (server.modes.includes(modes.value) ? modes.value : server.modes[0]);
export const modelName = () => model.id;
export const inputs = () => (mode() === "chat" ? model.inputs : []);

// The fields of a chat request that the controls decide.
export function chatOptions() {
  const sound = !byId("sound-option").hidden && byId("sound").checked ? { use_audio_in_video: true } : {};
  const common = { model: model.id, ...sound };
  const { value, dataset } = byId("voice").selectedOptions[0] ?? {};
  if (!model.speaks || value === NO_VOICE) return { ...common, modalities: ["text"] };
  return { ...common, modalities: ["text", "audio"], audio: { voice: dataset.voice, format: "pcm16" } };
}

export function showServer(described) {
  // Rebuilding a control would close it, or take its focus.
  if (JSON.stringify(described) === JSON.stringify(server)) return;
  server = described;
  chooseModel();
}

function chooseModel() {
  const choices = server.models.filter((other) => other.mode === mode());
  model = choices.find(({ id }) => id === picked[mode()]) ?? choices[0] ?? NO_MODEL;
  const [select, label] = [byId("models"), byId("model")];
  select.replaceChildren(...choices.map(({ id }) => element("option", { value: id }, id)));
  select.value = label.title = model.id;
  select.hidden = choices.length < 2;
  label.textContent = select.hidden ? model.id : "";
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
    modes: server.modes.length > 1,
    attach: takes.length,
    record: takes.includes("audio"),
    voice: !draws && model.speaks,
    "instructions-option": !draws,
    "sound-option": takes.includes("video") && takes.includes("audio"),
    "size-option": draws,
  };
  for (const [id, isShown] of Object.entries(shown)) byId(id).hidden = !isShown;
  const { ready } = model;
  byId("send").disabled = !ready;
  byId("files").accept = takes.flatMap(patternsFor).join();
  byId("text").placeholder = draws ? "Describe a picture" : "Ask anything";
  show(byId("abilities"), ready ? welcomeText(draws, takes) : `Waiting for the model… ${server.models.length > 1 ? (model.problem ?? "") : ""}`);
  byId("examples").replaceChildren(...(ready ? EXAMPLES[mode()] : []).map((x) => element("button", {}, x)));
}

function welcomeText(draws, takes) {
  if (draws) return "Describe a picture, and watch it being drawn.";
  const ways = takes.includes("audio") ? "Type or speak" : "Type a question";
  const attach = takes.length ? `, or attach ${anyOf(takes)}` : "";
  return `${ways}${attach}.${model.speaks ? " The reply is spoken while it is still being written." : ""}`;
}

byId("modes").onchange = chooseModel;
byId("models").onchange = () => {
  picked[mode()] = byId("models").value;
  chooseModel();
};
byId("more").onclick = () => {
  byId("options").hidden = !byId("options").hidden;
  byId("more").ariaExpanded = String(!byId("options").hidden);
};
