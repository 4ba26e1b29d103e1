// Where a reply's time went. A chart is plain data, so that it can be saved with its turn.
import { element } from "../dom.js";

// The parts of a bar, by their fields in a stage's timings.
const PARTS = {
  work: "Work",
  queue_wait: "In a queue",
  input_wait: "Waiting for the stage before",
  output_wait: "Waiting for the next stage or the listener",
  paused: "Paused for other listeners",
};

const duration = (seconds) => (seconds < 0.9995 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`);
const lengthOf = (row) => Object.values(row.parts).reduce((sum, seconds) => sum + seconds, 0);

// Each stage has its own clock, so its first output aligns it with the gateway's. That is the first token
// for the thinker, the first audio for code2wav, and the start of code2wav for the talker.
function stageRows(timings) {
  const firstOutputs = { thinker: timings.first_text_seconds, code2wav: timings.first_audio_seconds };
  const rows = [];
  for (const stage of timings.stages.toReversed()) {
    const first = firstOutputs[stage.role] ?? rows[0]?.start ?? timings.total_seconds;
    const start = Math.max(first - (stage.first_output_seconds ?? stage.total_seconds), 0);
    const parts = Object.fromEntries(Object.keys(PARTS).map((part) => [part, stage[`${part}_seconds`]]));
    rows.unshift({ name: stage.role, start: start + stage.hearing_seconds, parts });
    if (stage.hearing_seconds) rows.unshift({ name: "hearing", start, parts: { work: stage.hearing_seconds } });
  }
  return rows;
}

export function replyChart(timings) {
  const { admission_wait_seconds: queued, client_wait_seconds: unread, bottleneck } = timings;
  const rows = stageRows(timings);
  if (queued) rows.unshift({ name: "admission", start: 0, parts: { queue_wait: queued } });
  const marks = [
    { name: "First token", role: "thinker", at: timings.first_text_seconds },
    { name: "First audio", role: "code2wav", at: timings.first_audio_seconds },
  ].filter((mark) => mark.at !== undefined);
  const extras = [["Tokens", `${timings.completion_tokens}`]];
  if (timings.audio_seconds) extras.push(["Speech", duration(timings.audio_seconds)]);
  if (unread) extras.push(["Held by the client", duration(unread)]);
  return { rows, marks, total: timings.total_seconds, extras, bottleneck };
}

// `accepted` is when the stage took the request, after any wait for admission or for the model to load.
export function pictureChart(accepted, total, extras) {
  const rows = [{ name: "diffusion", start: 0, parts: { queue_wait: accepted, work: total - accepted } }];
  return { rows, marks: [], total, extras };
}

export function timeline({ rows, marks, total, extras, bottleneck }) {
  const scale = Math.max(total, ...rows.map((row) => row.start + lengthOf(row))) || 1;
  const figures = [...marks.map((x) => [x.name, duration(x.at), x.role]), ["Total", duration(total)], ...extras];
  if (bottleneck) figures.push(["Bottleneck", bottleneck, `bottleneck ${bottleneck}`]);
  const tracks = rows.map((row) => {
    const pins = marks.map((mark) => placed(`mark ${mark.role}`, mark.at / scale, 0));
    return element(
      "div",
      { className: `stage ${row.name}${row.name === bottleneck ? " slowest" : ""}` },
      element("span", {}, row.name),
      element("div", { className: "track" }, bar(row, scale), ...pins),
      element("span", {}, duration(row.parts.work ?? lengthOf(row))),
    );
  });
  return element(
    "figure",
    { className: "timeline", ariaLabel: "Timeline of the stages" },
    element("dl", {}, ...figures.map(figure)),
    ...tracks,
    legend(rows, scale),
  );
}

function figure([name, value, className = ""]) {
  return element("div", { className }, element("dt", {}, name), element("dd", {}, value));
}

// Work and waiting alternate many times, so each part of a bar is their sum.
function bar(row, scale) {
  const made = placed("bar", row.start / scale, lengthOf(row) / scale);
  const parts = Object.entries(row.parts).filter(([, seconds]) => seconds > 0);
  const described = parts.map(([part, seconds]) => `${PARTS[part]}: ${duration(seconds)}`);
  made.role = "img";
  made.ariaLabel = made.title = [row.name, ...described].join(". ");
  for (const [part, seconds] of parts) {
    made.appendChild(element("div", { className: part })).style.width = `${(100 * seconds) / lengthOf(row)}%`;
  }
  return made;
}

function legend(rows, scale) {
  const isSeen = (part) => rows.some((row) => row.parts[part] > scale / 200);
  const key = (part) => element("span", {}, element("i", { className: part }), PARTS[part]);
  const keys = Object.keys(PARTS).filter(isSeen).map(key);
  return element("figcaption", {}, ...keys, element("span", {}, "Each part is a sum. The figures are work."));
}

function placed(className, left, width) {
  const made = element("div", { className });
  Object.assign(made.style, { left: `${100 * left}%`, width: `${100 * width}%` });
  return made;
}
