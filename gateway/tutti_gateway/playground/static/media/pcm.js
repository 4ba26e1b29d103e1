// The format of the API's sound: 16-bit mono PCM.
export const SAMPLE_RATE = 24000;

export function wavFile(pieces, name) {
  const size = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const [u16, u32] = [Uint16Array, Uint32Array].map((type) => (...numbers) => type.from(numbers));
  const format = [u32(16), u16(1, 1), u32(SAMPLE_RATE, 2 * SAMPLE_RATE), u16(2, 16)];
  const header = ["RIFF", u32(36 + size), "WAVEfmt ", ...format, "data", u32(size)];
  return new File([...header, ...pieces], name, { type: "audio/wav" });
}
