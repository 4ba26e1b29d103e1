// Plays a reply's 16-bit PCM piece by piece, as it arrives.
const SAMPLE_RATE = 24000;
// A short delay, so that the start of the first piece is not cut off.
const LEAD_SECONDS = 0.05;

let context;

// Browsers let sound start only from a click or a key, so call this in one.
export function allowSound() {
  // At any other rate each piece would be resampled alone, and click at its edges.
  context ??= new AudioContext({ sampleRate: SAMPLE_RATE });
  context.resume();
}

export class Player {
  #pieces = [];
  #sources = new Set();
  #endsAt = 0;
  #onSilence = () => {};

  play(bytes) {
    const samples = new Float32Array(new Int16Array(bytes.buffer)).map((sample) => sample / 32768);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.onended = () => {
      this.#sources.delete(source);
      if (!this.#sources.size) this.#onSilence();
    };
    const start = this.#endsAt > context.currentTime ? this.#endsAt : context.currentTime + LEAD_SECONDS;
    source.start(start);
    this.#endsAt = start + buffer.duration;
    this.#sources.add(source);
    this.#pieces.push(bytes);
  }

  stop() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#onSilence();
  }

  async silence() {
    if (this.#sources.size) await new Promise((resolve) => (this.#onSilence = resolve));
  }

  // All that has arrived as a WAV file, or null if nothing has.
  file() {
    const size = this.#pieces.reduce((sum, piece) => sum + piece.length, 0);
    if (!size) return null;
    const [u16, u32] = [Uint16Array, Uint32Array].map((type) => (...numbers) => type.from(numbers));
    const format = [u32(16), u16(1, 1), u32(SAMPLE_RATE, 2 * SAMPLE_RATE), u16(2, 16)];
    const header = ["RIFF", u32(36 + size), "WAVEfmt ", ...format, "data", u32(size)];
    return new Blob([...header, ...this.#pieces], { type: "audio/wav" });
  }
}
