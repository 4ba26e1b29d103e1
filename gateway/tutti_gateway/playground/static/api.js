// The gateway's API. Paths are relative, so the page also works under a proxy's prefix.
import { attempt } from "./storage.js";

const KEY = "tutti-api-key";
const MODE_ROLES = { chat: "thinker", draw: "diffusion" };
const TASK_MODES = { chat: "chat", images: "draw" };
const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const BROKEN = "The connection broke before the reply ended. Send it again.";
const NO_SOCKET = "Live mode cannot connect. Check that the server runs, and that any proxy passes WebSockets on.";

export class KeyError extends Error {}

let key = attempt(() => sessionStorage.getItem(KEY));

export function storeKey(given) {
  key = given;
  attempt(() => sessionStorage.setItem(KEY, key));
}

async function request(path, options = {}) {
  const headers = { "content-type": "application/json" };
  // A header holds bytes, and the server compares those of UTF-8.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.status === 401) throw new KeyError(key ? "That API key is wrong." : "");
  return response;
}

const errorOf = ({ message, code }) => Object.assign(new Error(message), { code });

async function post(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw errorOf(answer?.error ?? { message: `The server answered with status ${response.status}.` });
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
  const own = health.stages.filter((stage) => stage.serving && isOwn(stage));
  const ready = own.length > 0;
  const vision = health.models.find(({ id }) => id === model.vision_model) ?? model;
  return {
    id: model.id,
    mode: TASK_MODES[model.task] ?? "chat",
    ready,
    speaks: model.serving && model.outputs.includes("audio"),
    inputs: ready ? ["image", "audio", "video"].filter((kind) => model.inputs.includes(kind)) : [],
    voices: model.voices,
    problem: model.problem,
    usesAsr: Boolean(own[0]?.info.asr_model),
    // In tokens, without pictures and with them.
    context: model.max_model_len,
    visionContext: vision.max_model_len,
    // Unknown until a picture model has loaded.
    drawLimits: own.find(({ info }) => info.draw_limits)?.info.draw_limits,
  };
}

// The events of a streamed answer. Only one that reaches [DONE] ends without an error.
export async function* stream(path, body, signal) {
  const response = await post(path, { ...body, stream: true, include_progress: true }, signal);
  for await (const line of lines(response.body)) {
    signal.throwIfAborted();
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw errorOf(event.error);
    yield event;
  }
  throw new Error(BROKEN);
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  try {
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) return;
      const pieces = value.split("\n");
      pieces[0] = unfinished + pieces[0];
      unfinished = pieces.pop();
      yield* pieces;
    }
  } finally {
    reader.cancel().catch(() => {}); // A caller that leaves early ends the request.
  }
}

// An open Realtime socket. A browser can send a key only as a subprotocol, which allows few characters,
// so it sends a short-lived one in place of the server's own.
export async function openRealtime(model) {
  const secret = key && (await (await post("v1/realtime/client_secrets", {})).json()).value;
  const url = new URL(`v1/realtime?${new URLSearchParams({ model })}`, location);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url, ["realtime", ...(secret ? [`openai-insecure-api-key.${secret}`] : [])]);
  return new Promise((resolve, reject) => {
    socket.onopen = () => resolve(socket);
    socket.onerror = () => reject(new Error(NO_SOCKET));
  });
}
