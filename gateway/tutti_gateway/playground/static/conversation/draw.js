// Draws a picture for a turn.
import { stream } from "../api.js";
import { decodeBase64, fileName } from "../media/files.js";
import { pictureChart } from "./timeline.js";

export async function draw(turn, { model, size, steps }) {
  const { text: prompt } = turn.state;
  const body = { model: model.id, prompt, size, num_inference_steps: steps };
  const started = performance.now();
  let accepted, stepCount;
  for await (const event of stream("v1/images/generations", body, turn.signal)) {
    const now = (performance.now() - started) / 1000;
    turn.view.showLoading(event.loading);
    for (const warning of event.warnings ?? []) turn.note(warning.message, "warning");
    if (event.steps) {
      accepted ??= now;
      stepCount = event.steps;
      turn.view.showProgress("Drawing", `Step ${event.step} of ${event.steps}`, event.step, event.steps);
    } else if (event.b64_json) {
      const name = fileName(prompt, "picture", "png");
      turn.setOutput(new File([decodeBase64(event.b64_json)], name, { type: "image/png" }));
      const extras = { Size: event.size.replace("x", " × "), Steps: `${stepCount}`, Seed: `${event.seed}` };
      turn.update({ chart: pictureChart(accepted, now, Object.entries(extras)) });
    }
  }
}

// The model's own square, other shapes of the same area, and smaller and larger squares.
export function sizesFor({ default_side: side, side_multiple: multiple, max_side, max_pixels }) {
  if (!multiple) return [[side, side]];
  const fitted = (length) => Math.max(Math.floor(length / multiple), 1) * multiple;
  const shaped = (ratio) => [fitted(side * Math.sqrt(ratio)), fitted(side / Math.sqrt(ratio))];
  const squares = [0.25, 0.5, 0.75, 1.5].map((scale) => [fitted(side * scale), fitted(side * scale)]);
  const sizes = [[side, side], ...[4 / 3, 3 / 4, 16 / 9, 9 / 16].map(shaped), ...squares];
  const allowed = sizes.filter((size) => size[0] * size[1] <= max_pixels && Math.max(...size) <= max_side);
  return [...new Map(allowed.map((size) => [`${size}`, size])).values()];
}
