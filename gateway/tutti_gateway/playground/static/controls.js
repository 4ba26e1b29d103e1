// Shows the controls for what the chosen model can do, and hides the rest. Their values survive a reload.
import { sizesFor } from "./conversation/draw.js";
import { byId, element, show } from "./dom.js";
import { anyOf, patternsFor } from "./media/files.js";
import { saveSettings, settings } from "./storage.js";

const EXAMPLES = {
  chat: ["Why is the sky blue?", "Tell me a short story.", "What is a cat?"],
  draw: ["A cup of coffee on a table", "A lighthouse at dusk"],
};
const NO_VOICE = "off";
const modes = byId("composer").elements.mode;

const NO_MODEL = { id: "", inputs: [], voices: [] };

let server = { modes: ["chat"], models: [] };
let model = NO_MODEL;

const mode = () => (server.modes.includes(modes.value) ? modes.value : server.modes[0]);
export const inputs = () => (mode() === "chat" ? model.inputs : []);

// What the controls say now. `voice` is null for a reply in text only, and "" for the default voice.
export function choices() {
  const { value, dataset } = byId("voice").selectedOptions[0] ?? {};
  return {
    mode: mode(),
    model,
    voice: model.speaks && value !== NO_VOICE ? dataset.voice : null,
    instructions: byId("instructions").value.trim(),
    usesVideoSound: !byId("sound-option").hidden && byId("sound").checked,
    size: byId("size").value,
    steps: byId("steps").value ? Number(byId("steps").value) : undefined,
  };
}

export function showServer(described) {
  // Rebuilding a control would close it, or take its focus.
  if (JSON.stringify(described) === JSON.stringify(server)) return;
  server = described;
  chooseModel();
}

function chooseModel() {
  const models = server.models.filter((other) => other.mode === mode());
  model = models.find(({ id }) => id === settings.models?.[mode()]) ?? models[0] ?? NO_MODEL;
  const [select, label] = [byId("models"), byId("model")];
  select.replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
  select.value = label.title = model.id;
  select.hidden = models.length < 2;
  label.textContent = select.hidden ? model.id : "";
  if (model.speaks) listVoices();
  listSizes(model.drawLimits);
  updateControls();
}

function listVoices() {
  const options = (model.voices.length ? model.voices : [""]).map((voice, index) => {
    const option = element("option", { value: `voice:${voice}` }, voice || "Default voice");
    // The default voice is not named, so that text in another language gets a voice that knows it.
    option.dataset.voice = index ? voice : "";
    return option;
  });
  offer("voice", [...options, element("option", { value: NO_VOICE }, "Text only")]);
}

// A model that has not loaded yet does not know its sizes.
function listSizes(limits) {
  const option = ([width, height]) => element("option", { value: `${width}x${height}` }, `${width} × ${height}`);
  const sizes = limits ? sizesFor(limits).map(option) : [];
  offer("size", sizes.length ? sizes : [element("option", { value: "auto" }, "The model's own")]);
  const { min_steps: min = 1, max_steps: max = "", default_steps: usual } = limits ?? {};
  Object.assign(byId("steps"), { min, max, placeholder: usual ? `${usual} (${min} to ${max})` : "The model's own" });
}

// Fills a list, and selects what the user last chose in it, or else the first.
function offer(id, options) {
  const select = byId(id);
  select.replaceChildren(...options);
  select.value = settings[id];
  if (!select.value) select.selectedIndex = 0;
}

function updateControls() {
  const [draws, takes] = [mode() === "draw", inputs()];
  const shown = {
    modes: server.modes.length > 1,
    attach: takes.length,
    record: takes.includes("audio"),
    "go-live": takes.includes("audio"),
    voice: !draws && model.speaks,
    "instructions-option": !draws,
    "sound-option": takes.includes("video") && takes.includes("audio"),
    "size-option": draws,
    "steps-option": draws,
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

modes.value = settings.mode;
byId("sound").checked = settings.sound;
for (const id of ["instructions", "steps"]) byId(id).value = settings[id] ?? "";

for (const id of ["instructions", "steps", "voice", "size"]) {
  byId(id).oninput = () => saveSettings({ [id]: byId(id).value });
}
byId("sound").oninput = () => saveSettings({ sound: byId("sound").checked });
byId("modes").onchange = () => {
  saveSettings({ mode: modes.value });
  chooseModel();
};
byId("models").onchange = () => {
  saveSettings({ models: { ...settings.models, [mode()]: byId("models").value } });
  chooseModel();
};
byId("more").onclick = () => {
  byId("options").hidden = !byId("options").hidden;
  byId("more").ariaExpanded = String(!byId("options").hidden);
};
