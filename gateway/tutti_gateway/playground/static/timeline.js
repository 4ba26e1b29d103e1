// When each stage worked on a reply.
import { element } from "./dom.js";

export const duration = (seconds) =>
  seconds < 0.9995 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`;

// Each stage has its own clock, so its first output aligns it with the gateway's. That is the first token
// for the thinker, the first audio for code2wav, and the start of code2wav for the talker.
function spansOf(timings) {
  const firstOutputs = { thinker: timings.first_text_seconds, code2wav: timings.first_audio_seconds };
  const spans = [];
  for (const stage of timings.stages.toReversed()) {
    const wait = stage.first_output_seconds ?? stage.total_seconds;
    const first = firstOutputs[stage.role] ?? spans[0]?.start ?? timings.total_seconds;
    const start = Math.max(first - wait, 0);
    spans.unshift({ role: stage.role, start, wait, length: stage.total_seconds });
  }
  return spans;
}

export function replyTimeline(timings) {
  const marks = [
    { name: "First token", role: "thinker", at: timings.first_text_seconds },
    { name: "First audio", role: "code2wav", at: timings.first_audio_seconds },
  ].filter((mark) => mark.at !== undefined);
  const extras = [["Tokens", `${timings.completion_tokens}`]];
  if (timings.audio_seconds) extras.push(["Speech", duration(timings.audio_seconds)]);
  return timeline(spansOf(timings), marks, timings.total_seconds, extras);
}

export function timeline(spans, marks, total, extras) {
  const scale = Math.max(total, ...spans.map((span) => span.start + span.length));
  const tracks = spans.map((span) => {
    const pins = marks.map((mark) => placed(`mark ${mark.role}`, mark.at, 0, scale));
    return element(
      "div",
      { className: `stage ${span.role}` },
      element("span", {}, span.role),
      element("div", { className: "track" }, bar(span, scale), ...pins),
      element("span", {}, duration(span.length)),
    );
  });
  const figures = [...marks.map((x) => [x.name, duration(x.at), x.role]), ["Total", duration(total)], ...extras];
  return element(
    "figure",
    { className: "timeline", ariaLabel: "Timeline of the stages" },
    element("dl", {}, ...figures.map(figure)),
    ...tracks,
    element("figcaption", {}, "A bar is pale until its stage's first output."),
  );
}

function figure([name, value, className = ""]) {
  return element("div", { className }, element("dt", {}, name), element("dd", {}, value));
}

function bar({ role, start, wait, length }, scale) {
  const made = placed("bar", start, length, scale);
  made.role = "img";
  made.ariaLabel = made.title = `${role}: from ${duration(start)} to ${duration(start + length)}`;
  made.append(placed("output", wait, length - wait, length));
  return made;
}

function placed(className, start, length, whole) {
  const made = element("div", { className });
  made.style.left = `${(100 * start) / (whole || 1)}%`;
  made.style.width = `${(100 * length) / (whole || 1)}%`;
  return made;
}
