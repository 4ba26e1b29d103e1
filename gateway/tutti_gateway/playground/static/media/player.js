// Plays a reply's PCM piece by piece, as it arrives.
import { SAMPLE_RATE, wavFile } from "./pcm.js";
import { pauseAll } from "./view.js";

// A short delay, so that the start of the first piece is not cut off.
const LEAD_SECONDS = 0.05;

let context;
// The player that began last. Only one voice sounds at a time.
let sounding = null;

// Browsers let sound start only from a click or a key, so call this in one.
export function allowSound() {
  // At any other rate each piece would be resampled alone, and click at its edges.
  context ??= new AudioContext({ sampleRate: SAMPLE_RATE });
  context.resume();
  return context;
}

export class Player {
  #pieces = [];
  // Each piece that has not ended, with the time at which it starts.
  #sources = new Map();
  #endedSeconds = 0;
  #endsAt = 0;
  #isStopped = false;
  #awaitingSilence = [];

  // Once it has been stopped, the pieces are only kept for `takeFile`.
  play(bytes) {
    this.#pieces.push(bytes);
    if (this.#isStopped) return;
    if (sounding !== this) {
      sounding?.stop();
      sounding = this;
      pauseAll();
    }
    const samples = new Float32Array(new Int16Array(bytes.buffer)).map((sample) => sample / 32768);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.onended = () => {
      if (this.#sources.delete(source)) this.#endedSeconds += buffer.duration;
      if (!this.#sources.size) this.#onSilence();
    };
    const start = this.#endsAt > context.currentTime ? this.#endsAt : context.currentTime + LEAD_SECONDS;
    source.start(start);
    this.#endsAt = start + buffer.duration;
    this.#sources.set(source, start);
  }

  get isPlaying() {
    return this.#sources.size > 0;
  }

  // How much has been heard. Gaps between late pieces do not count.
  get playedSeconds() {
    const played = ([{ buffer }, start]) => Math.min(Math.max(context.currentTime - start, 0), buffer.duration);
    return [...this.#sources].reduce((sum, entry) => sum + played(entry), this.#endedSeconds);
  }

  stop() {
    this.#isStopped = true;
    this.#endedSeconds = this.playedSeconds;
    for (const source of this.#sources.keys()) source.stop();
    this.#sources.clear();
    this.#onSilence();
  }

  async silence() {
    if (this.isPlaying) await new Promise((resolve) => this.#awaitingSilence.push(resolve));
  }

  #onSilence() {
    for (const resolve of this.#awaitingSilence.splice(0)) resolve();
  }

  // All that has arrived as a WAV file, or null if nothing has.
  takeFile(name) {
    return this.#pieces.length ? wavFile(this.#pieces.splice(0), name) : null;
  }
}
