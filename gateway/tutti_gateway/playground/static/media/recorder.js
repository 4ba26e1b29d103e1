// One recording from the microphone, in the browser's own format. The server reads them all.
import { closeDevice, openDevice } from "./devices.js";
import { timedName } from "./files.js";

// A shorter one holds no word, and the browser may not even finish its header.
const MIN_MILLISECONDS = 400;

// `onSecond` gets the length so far. The result's `finish()` frees the microphone and gives the file, or null
// if the recording is too short.
export async function record(onSecond) {
  const microphone = await openDevice("microphone", { audio: true });
  const recorder = new MediaRecorder(microphone);
  const pieces = [];
  recorder.ondataavailable = ({ data }) => data.size && pieces.push(data);
  const stopped = new Promise((resolve) => (recorder.onstop = resolve));
  recorder.start();
  const started = performance.now();
  const ticker = setInterval(() => onSecond(Math.floor((performance.now() - started) / 1000)), 200);
  onSecond(0);
  return {
    async finish() {
      const isTooShort = performance.now() - started < MIN_MILLISECONDS;
      clearInterval(ticker);
      recorder.stop();
      await stopped;
      closeDevice(microphone);
      if (isTooShort || !pieces.length) return null;
      const format = pieces[0].type.match(/\/(\w+)/)?.[1] ?? "webm";
      return new File(pieces, timedName("recording", format), { type: `audio/${format}` });
    },
  };
}
