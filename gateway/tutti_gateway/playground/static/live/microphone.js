// The microphone as a stream of PCM, with the reply's echo removed by the browser.
import { closeDevice, openDevice } from "../media/devices.js";
import { allowSound } from "../media/player.js";

const CONSTRAINTS = { audio: { echoCancellation: true, noiseSuppression: true, autoGainControl: true } };

// The result's `start(onPiece)` begins the stream. `onLost` is called if the device goes away.
export async function openMicrophone(onLost) {
  const context = allowSound();
  await context.audioWorklet?.addModule(new URL("capture.js", import.meta.url));
  const stream = await openDevice("microphone", CONSTRAINTS);
  const [track] = stream.getAudioTracks();
  track.onended = onLost;
  let source, capture;
  return {
    start(onPiece) {
      const mono = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };
      capture = new AudioWorkletNode(context, "capture", mono);
      capture.port.onmessage = ({ data }) => onPiece(data);
      source = context.createMediaStreamSource(stream);
      source.connect(capture);
    },
    // It then gives silence, which also ends a turn that is open.
    setMuted(isMuted) {
      track.enabled = !isMuted;
    },
    close() {
      closeDevice(stream);
      source?.disconnect();
      capture?.port.postMessage("close");
      capture?.port.close();
    },
  };
}
