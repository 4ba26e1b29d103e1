// Opens the microphone or the camera, with errors that say what to do.

// `name` is "microphone" or "camera".
export async function openDevice(name, constraints) {
  if (!navigator.mediaDevices) {
    throw new Error(`Browsers give the ${name} only to pages on localhost or HTTPS. Open this one that way.`);
  }
  const remedies = {
    NotAllowedError: `The ${name} is blocked. Allow it in the browser's settings for this site.`,
    NotFoundError: `There is no ${name}. Connect one, or attach a file.`,
  };
  return navigator.mediaDevices.getUserMedia(constraints).catch((error) => {
    throw new Error(remedies[error.name] ?? `The ${name} cannot be used: ${error.message}`);
  });
}

export function closeDevice(stream) {
  for (const track of stream?.getTracks() ?? []) track.stop();
}
