// Runs on the audio thread, and passes the microphone's sound on as pieces of 16-bit PCM.
const PIECE_SECONDS = 0.02;

class Capture extends AudioWorkletProcessor {
  #piece = new Int16Array(sampleRate * PIECE_SECONDS);
  #length = 0;
  #isOpen = true;

  constructor() {
    super();
    this.port.onmessage = () => (this.#isOpen = false);
  }

  // An input without channels is silent. The server times turns by their sound, so it gets that silence too.
  process([[samples = new Float32Array(128)]]) {
    for (const sample of samples) {
      this.#piece[this.#length++] = Math.max(-1, Math.min(sample, 1)) * 32767;
      if (this.#length < this.#piece.length) continue;
      this.port.postMessage(this.#piece);
      this.#length = 0;
    }
    return this.#isOpen;
  }
}

registerProcessor("capture", Capture);
