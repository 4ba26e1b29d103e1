// One question and its reply. Every change is shown and saved.
import { fileName } from "../media/files.js";
import { Player } from "../media/player.js";
import { remove, save } from "../storage.js";
import { TurnView } from "./turn_view.js";

export const KEY_PREFIX = "turn/";
export const CLOSED = "The page was closed during this reply.";
// While a reply streams, it is saved this often.
const SAVE_MILLISECONDS = 500;
const EMPTY = {
  // "chat" or "draw".
  kind: "chat",
  text: "",
  // It was spoken in Live mode, so a picture in it is the camera's.
  isLive: false,
  fileCount: 0,
  // By a file's index, its transcript.
  heard: {},
  thinking: "",
  words: "",
  notes: [],
  chart: null,
  // "open", "done", "stopped" or "failed".
  status: "open",
  // It no longer fits the model's context, and is not sent.
  isForgotten: false,
};

let lastTime = 0;

// Keys sort in the order of their turns. The random part keeps two tabs from overwriting each other.
function newKey() {
  lastTime = Math.max(Date.now(), lastTime + 1);
  return `${KEY_PREFIX}${lastTime}-${Math.random().toFixed(6).slice(2)}`;
}

export class Turn {
  player = new Player();
  view = new TurnView();
  files = [];
  // The spoken reply, or the picture.
  output = null;
  #controller = new AbortController();
  #ended = Promise.withResolvers();
  #saving = null;
  #frame = null;
  #isDiscarded = false;

  constructor(state, key = newKey()) {
    this.key = key;
    this.state = { ...EMPTY, ...state };
  }

  // Files have keys of their own, so that they are not written again with each word.
  static restored(key, saved) {
    const turn = new Turn(saved.get(key), key);
    turn.files = saved.get(`${key}/files`) ?? [];
    turn.output = saved.get(`${key}/output`) ?? null;
    turn.view.show(turn);
    if (turn.files.length < turn.state.fileCount) turn.note("This question's files could not be saved.", "warning");
    turn.end("stopped", CLOSED);
    return turn;
  }

  get signal() {
    return this.#controller.signal;
  }

  get isOpen() {
    return this.state.status === "open";
  }

  update(changes) {
    Object.assign(this.state, changes);
    this.view.show(this);
    this.save();
  }

  // Appends to a text of the state. Rendering and saving wait, since this comes with every token.
  write(field, text) {
    this.state[field] += text;
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.view.show(this);
    });
    this.#saving ??= setTimeout(() => this.save(), SAVE_MILLISECONDS);
  }

  // `kind` is "note", "warning" or "problem". A note that the turn already has is not repeated.
  note(text, kind = "note") {
    const { notes } = this.state;
    if (!notes.some((note) => note.text === text)) this.update({ notes: [...notes, { text, kind }] });
  }

  hear(file, transcript) {
    this.update({ heard: { ...this.state.heard, [this.files.indexOf(file)]: transcript } });
  }

  attach(files) {
    this.files = [...this.files, ...files];
    if (files.length) this.#store("/files", this.files);
    this.update({ fileCount: this.files.length });
  }

  setOutput(file) {
    this.output = file;
    this.#store("/output", file);
    this.view.show(this);
  }

  // Nothing more will arrive, though its speech may still be playing.
  end(status, note = "") {
    this.#ended.resolve();
    if (!this.isOpen) return;
    const speech = this.player.takeFile(fileName(this.state.words, "reply", "wav"));
    if (speech) this.setOutput(speech);
    if (note) this.note(note, status === "failed" ? "problem" : "note");
    this.update({ status });
  }

  stop(note = "Stopped.") {
    this.#controller.abort();
    this.player.stop();
    this.end("stopped", note);
  }

  // Waits until it has ended, and has been played.
  async finished() {
    await this.#ended.promise;
    await this.player.silence();
  }

  save() {
    clearTimeout(this.#saving);
    this.#saving = null;
    this.#store("", this.state);
  }

  discard() {
    this.#isDiscarded = true;
    this.stop();
    this.view.remove();
    remove(this.key);
  }

  #store(suffix, value) {
    if (!this.#isDiscarded) save(this.key + suffix, value);
  }
}
