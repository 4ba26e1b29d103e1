// The gateway's REST API. Paths are relative, so the page also works under a proxy's prefix.
const KEY = "tutti-api-key";
const MODE_ROLES = { chat: "thinker", draw: "diffusion" };
const TASK_MODES = { chat: "chat", images: "draw" };
const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const BROKEN = "The connection broke before the reply ended. Send it again.";

export class KeyError extends Error {}

export const storeKey = (key) => sessionStorage.setItem(KEY, key);

export function decodeBase64(text) {
  const letters = atob(text);
  return new Uint8Array(letters.length).map((_, index) => letters.charCodeAt(index));
}

async function request(path, options = {}) {
  const key = sessionStorage.getItem(KEY);
  const headers = { "content-type": "application/json" };
  // A header holds bytes, and the server compares those of UTF-8.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.status === 401) throw new KeyError(key ? "That API key is wrong." : "");
  return response;
}

export const checkKey = () => request("v1/models");

// What the server can do now, and why it cannot do the rest.
export async function describe() {
  const health = await (await request("health")).json().catch(() => {
    throw new Error(UNREACHABLE);
  });
  const serves = (role) => health.stages.some((stage) => stage.role === role && stage.serving);
  const problems = health.stages.filter((stage) => !serves(stage.role)).map((stage) => stage.problem);
  const has = (role) => health.stages.some((stage) => stage.role === role && !stage.info?.stands_alone);
  const modes = Object.keys(MODE_ROLES).filter((mode) => has(MODE_ROLES[mode]));
  if (!modes.length) problems.push("This server's models neither chat nor draw. The API page shows their routes.");
  return {
    // A stage that is down keeps its mode, or a question would be drawn instead of being answered.
    modes: modes.length ? modes : ["chat"],
    models: health.models.filter(({ task }) => !task || task in TASK_MODES).map((model) => abilities(model, health)),
    problem: health.status === "draining" ? "The server is shutting down." : (problems[0] ?? ""),
  };
}

function abilities(model, health) {
  // A model still writes while its talker is down.
  const isOwn = ({ role, info }) => !["talker", "code2wav"].includes(role) && info?.model === model.id;
  const ready = health.stages.some((stage) => stage.serving && isOwn(stage));
  return {
    id: model.id,
    mode: TASK_MODES[model.task] ?? "chat",
    ready,
    speaks: model.serving && model.outputs.includes("audio"),
    inputs: ready ? ["image", "audio", "video"].filter((kind) => model.inputs.includes(kind)) : [],
    voices: model.voices,
    problem: model.problem,
  };
}

// The events of a streamed answer. Only one that reaches [DONE] ends without an error.
export async function* stream(path, body, signal) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
  const response = await request(path, options);
  if (!response.ok) {
    const answer = await response.json().catch(() => null);
    throw new Error(answer?.error?.message ?? `The server answered with status ${response.status}.`);
  }
  for await (const line of lines(response.body)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw new Error(event.error.message);
    yield event;
  }
  throw new Error(BROKEN);
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const pieces = value.split("\n");
    pieces[0] = unfinished + pieces[0];
    unfinished = pieces.pop();
    yield* pieces;
  }
}
