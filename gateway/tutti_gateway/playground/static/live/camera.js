// The camera's preview, and single frames of it.
import { byId, element } from "../dom.js";
import { closeDevice, openDevice } from "../media/devices.js";
import { decodeBase64, timedName } from "../media/files.js";

// A larger frame costs a vision model more tiles, and so the listener more waiting.
const MAX_SIDE = 512;
const preview = byId("preview");

// Changes whenever the camera is closed, so that an opening that is still under way can tell.
let closings = 0;

export async function openCamera(onLost) {
  const before = closings;
  const stream = await openDevice("camera", { video: { facingMode: "environment" } });
  if (closings !== before) return closeDevice(stream);
  stream.getVideoTracks()[0].onended = onLost;
  Object.assign(preview, { srcObject: stream, hidden: false });
}

export function closeCamera() {
  closings++;
  closeDevice(preview.srcObject);
  Object.assign(preview, { srcObject: null, hidden: true });
}

// What the camera sees now, or null while it is off.
export function takeFrame() {
  if (!preview.srcObject || !preview.videoWidth) return null;
  const scale = Math.min(MAX_SIDE / Math.max(preview.videoWidth, preview.videoHeight), 1);
  const [width, height] = [preview.videoWidth, preview.videoHeight].map((side) => Math.round(side * scale));
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").drawImage(preview, 0, 0, width, height);
  const bytes = decodeBase64(canvas.toDataURL("image/jpeg", 0.85).split(",")[1]);
  return new File([bytes], timedName("camera", "jpg"), { type: "image/jpeg" });
}
