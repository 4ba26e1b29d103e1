// A Realtime session, kept in step with the page's conversation.
import * as conversation from "../conversation/conversation.js";
import { forget } from "../conversation/history.js";
import { byId, show } from "../dom.js";
import { timedName } from "../media/files.js";
import { SAMPLE_RATE, wavFile } from "../media/pcm.js";
import { takeFrame } from "./camera.js";
import { itemOf, itemsOf } from "./items.js";
import { Reply } from "./reply.js";

const TRANSCRIPTION = "conversation.item.input_audio_transcription";
// A turn's sound begins a little before the server reports it.
const KEPT_MILLISECONDS = 5000;
// The server may end a reply, or delete an item, while the page's event about it is on its way.
const RACES = ["response_cancel_not_active", "item_not_found"];
const LOST = "The connection to the server ended. Press Live to go on.";

const recordingOf = (turn) => turn.files.find((file) => file.type === "audio/wav");

export class Session {
  #socket;
  #listeners;
  // The turn that is being spoken, and the one that waits for its reply.
  #speaking = null;
  #waiting = null;
  #reply = null;
  // By item id: the turns of each question, and the turn of each reply.
  #questions = new Map();
  #answers = new Map();
  #wordless = new WeakSet();
  #warned = new Set();
  #frameId = null;
  #itemCount = 0;
  // The recent sound, each piece with its time in the session.
  #sound = [];
  #heardMilliseconds = 0;
  #hasNamedVoice = false;
  #lastError = "";

  constructor(socket, choices, listeners) {
    [this.#socket, this.model, this.#listeners] = [socket, choices.model, listeners];
    socket.onmessage = ({ data }) => {
      this.#handle(JSON.parse(data));
      listeners.onChange();
    };
    socket.onclose = () => listeners.onLost(new Error(this.#lastError || LOST));
    // A model with its own audio encoder makes no transcript unless it is asked for one.
    const input = { turn_detection: { type: "semantic_vad" }, transcription: {} };
    this.#send("session.update", { session: { type: "realtime", audio: { input } } });
    this.configure(choices);
    // Settles once the items that have been added so far are sent.
    this.ready = this.#add(conversation.turns);
  }

  get status() {
    if (!this.#heardMilliseconds) return "Connecting…";
    if (this.#speaking) return "Hearing you";
    if (this.#reply?.isActive && this.#reply.hasSound) return "Speaking";
    return this.#waiting || this.#reply?.isActive ? "Thinking" : "Listening";
  }

  configure({ instructions, voice }) {
    // The default voice is not named, unless that is the only way back to it.
    this.#hasNamedVoice ||= Boolean(voice);
    const output = this.#hasNamedVoice ? { voice: voice || this.model.voices[0] } : {};
    const modalities = [voice === null ? "text" : "audio"];
    const session = { type: "realtime", instructions, output_modalities: modalities, audio: { output } };
    this.#send("session.update", { session });
  }

  hear(piece) {
    this.#send("input_audio_buffer.append", { audio: btoa(String.fromCharCode(...new Uint8Array(piece.buffer))) });
    if (!this.model.usesAsr) this.#sound.push({ at: this.#heardMilliseconds, piece });
    const isFirst = !this.#heardMilliseconds;
    this.#heardMilliseconds += (1000 * piece.length) / SAMPLE_RATE;
    while (!this.#speaking && this.#sound[0]?.at < this.#heardMilliseconds - KEPT_MILLISECONDS) this.#sound.shift();
    if (isFirst) this.#listeners.onChange();
  }

  // Tells the session of a turn that was typed meanwhile.
  remember(turn) {
    if (this.#isQuestion(turn)) return;
    this.ready = this.ready.then(() => this.#add([turn])).catch(this.#listeners.onLost);
  }

  interrupt() {
    this.#reply?.interrupt("Stopped.");
    this.#listeners.onChange();
  }

  close() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.interrupt();
    for (const turn of [this.#speaking?.turn, this.#waiting].filter(Boolean)) {
      if (turn.state.text || recordingOf(turn)) turn.end("stopped");
      else conversation.removeTurn(turn);
    }
  }

  #send(type, fields) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  async #add(turns) {
    for (const { item, turns: own } of await itemsOf(turns, this.model)) {
      const id = this.#create(item);
      if (item.role === "user") this.#questions.set(id, own);
    }
  }

  #create(item) {
    const id = `page_${this.#itemCount++}`;
    this.#send("conversation.item.create", { item: { ...item, id } });
    return id;
  }

  #handle(event) {
    const { type, item_id: id } = event;
    if (type === "input_audio_buffer.speech_started") this.#beginTurn(event);
    else if (type === "input_audio_buffer.speech_stopped") this.#endTurn(event);
    else if (type === "response.created") this.#beginReply(event.response);
    else if (type.startsWith("response.")) this.#continueReply(event);
    else if (type.startsWith(TRANSCRIPTION) && !id.startsWith("page_")) this.#caption(event);
    else if (type === "conversation.item.truncated") this.#send("conversation.item.retrieve", { item_id: id });
    else if (type === "conversation.item.retrieved") this.#showHeardPart(event.item);
    else if (type === "conversation.item.deleted") this.#forget(id);
    else if (type === "error") this.#report(event.error);
  }

  #beginTurn({ item_id: id, audio_start_ms: from }) {
    this.#reply?.interrupt("Interrupted.");
    for (const turn of conversation.active) turn.stop(turn.state.isLive ? "" : "Interrupted.");
    this.#waiting = null;
    const frame = takeFrame();
    const turn = conversation.addTurn({ isLive: true }, frame ? [frame] : []);
    this.#speaking = { turn, from };
    this.#questions.set(id, [turn]);
    if (frame) this.ready = this.ready.then(() => this.#replaceFrame(frame));
  }

  // The model gets only the latest frame, so that each turn takes as long as the first.
  async #replaceFrame(file) {
    const item = await itemOf("user", [{ file }]);
    if (this.#frameId) this.#send("conversation.item.delete", { item_id: this.#frameId });
    this.#frameId = this.#create(item);
  }

  #endTurn({ audio_end_ms: to, warnings = [] }) {
    if (!this.#speaking) return;
    const { turn, from } = this.#speaking;
    for (const { message } of warnings.filter(({ code }) => !this.#warned.has(code))) turn.note(message, "warning");
    for (const { code } of warnings) this.#warned.add(code);
    [this.#speaking, this.#waiting] = [null, turn];
    // A model with its own audio encoder needs the sound again in later requests.
    const pieces = this.#sound.filter(({ at }) => from <= at && at < to).map(({ piece }) => piece);
    if (pieces.length) turn.attach([wavFile(pieces, timedName("recording", "wav"))]);
  }

  #caption({ type, item_id: id, delta, transcript, error }) {
    const [turn] = this.#questions.get(id) ?? [];
    if (!turn) return;
    if (type.endsWith(".delta")) return turn.write("text", turn.state.text ? delta : delta.trimStart());
    if (error) return turn.note(error.message, "warning");
    const recording = recordingOf(turn);
    if (recording) turn.hear(recording, transcript);
    turn.update({ text: recording ? "" : transcript.trim() });
    if (transcript.trim()) return;
    this.#wordless.add(turn);
    if (!recording && turn.files.length && this.#reply?.turn === turn) this.#withdrawFrame(this.#reply);
    this.#removeIfEmpty(turn);
  }

  // The server took the frame alone for a question. Without it, it treats the sound as any other without words.
  async #withdrawFrame(reply) {
    reply.interrupt("");
    reply.turn.update({ words: "" });
    await reply.ended.promise;
    this.#answers.delete(reply.itemId);
    for (const id of [reply.itemId, this.#frameId].filter(Boolean)) {
      this.#send("conversation.item.delete", { item_id: id });
    }
    if (!this.#speaking && !this.#waiting) this.#send("response.create");
  }

  // A cough leaves nothing on the page.
  #removeIfEmpty(turn) {
    const isAnswered = turn.state.words || (this.#reply?.turn === turn && this.#reply.isRunning);
    const isAsked = !this.#wordless.has(turn) && this.#isQuestion(turn);
    if (isAnswered || isAsked) return;
    if (this.#waiting === turn) this.#waiting = null;
    conversation.removeTurn(turn);
  }

  #isQuestion(turn) {
    return [...this.#questions.values()].some((turns) => turns.includes(turn));
  }

  // A reply has no question if the server goes on after an interruption that held no words.
  #beginReply(response) {
    const turn = this.#waiting ?? conversation.addTurn({ isLive: true });
    this.#waiting = null;
    this.#reply = new Reply(turn, response, (type, fields) => this.#send(type, fields));
    turn.finished().then(this.#listeners.onChange);
  }

  #continueReply(event) {
    const reply = this.#reply;
    if (reply?.id !== (event.response_id ?? event.response?.id)) return;
    reply.handle(event);
    if (reply.itemId) this.#answers.set(reply.itemId, reply.turn);
    if (!reply.isRunning) this.#removeIfEmpty(reply.turn);
  }

  #showHeardPart({ id, content }) {
    this.#answers.get(id)?.update({ words: content[0]?.transcript ?? "" });
  }

  // The server deletes the oldest items when the model's context is full.
  #forget(id) {
    if (id === this.#frameId) this.#frameId = null;
    const turns = this.#questions.get(id)?.filter((turn) => !this.#wordless.has(turn));
    if (turns && this.#reply) forget(turns, this.#reply.turn);
  }

  #report({ code, message }) {
    if (RACES.includes(code)) return;
    if (code === "draining") this.#lastError = message;
    if (this.#reply?.isRunning) this.#reply.turn.note(message, "problem");
    else show(byId("problem"), message);
  }
}
