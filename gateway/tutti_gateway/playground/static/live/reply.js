// One Realtime response as it fills a turn, and its interruption.
import { decodeBase64 } from "../media/files.js";

export class Reply {
  itemId = null;
  // The server is still making it.
  isRunning = true;
  ended = Promise.withResolvers();
  hasSound = false;
  #isCut = false;
  #speaks;
  #send;

  constructor(turn, response, send) {
    [this.turn, this.id, this.#send] = [turn, response.id, send];
    this.#speaks = response.output_modalities.includes("audio");
  }

  get isActive() {
    return !this.#isCut && (this.isRunning || this.turn.player.isPlaying);
  }

  handle(event) {
    if (event.type === "response.output_item.added") this.itemId ??= event.item.id;
    else if (event.type === "response.done") this.#end(event.response);
    else if (this.#isCut || !event.type.endsWith(".delta")) return;
    else if (event.type === "response.output_audio.delta") this.#play(event.delta);
    else this.turn.write("words", event.delta);
  }

  // Stops the sound at once. The server then cuts its history to what was heard.
  interrupt(note) {
    if (!this.isActive) return;
    this.#isCut = true;
    this.turn.stop("");
    if (note && this.turn.state.words) this.turn.note(note);
    if (this.isRunning) this.#send("response.cancel", { response_id: this.id });
    else this.#truncate();
  }

  #play(data) {
    this.hasSound = true;
    this.turn.player.play(decodeBase64(data));
  }

  #end({ status, status_details: details, warnings = [] }) {
    this.isRunning = false;
    this.ended.resolve();
    for (const warning of warnings) this.turn.note(warning.message, "warning");
    if (this.#isCut) return this.#truncate();
    // The session keeps a question whose reply failed, so the page does too.
    if (status === "failed" && details.error.code !== "no_speech") this.turn.note(details.error.message, "problem");
    if (status === "incomplete") this.turn.note("The reply was cut short: the model's room for it ran out.");
    this.turn.end("done");
  }

  #truncate() {
    if (!this.itemId || !this.#speaks) return;
    const heard = Math.floor(this.turn.player.playedSeconds * 1000);
    this.#send("conversation.item.truncate", { item_id: this.itemId, content_index: 0, audio_end_ms: heard });
  }
}
