// One question and its reply: how they look, and how a stream fills them.
import { decodeBase64, stream } from "./api.js";
import { element } from "./dom.js";
import { view } from "./media.js";
import { Player } from "./player.js";
import { replyTimeline, timeline } from "./timeline.js";

export class Turn {
  #controller = new AbortController();
  #player = new Player();
  #question = element("div", { className: "question" });
  #words = element("p", { className: "words", dir: "auto" });
  #reply = element("div", { className: "reply", ariaBusy: "true" }, this.#words);
  #thinking = null;
  #loading = null;
  element = element("article", {}, this.#question, this.#reply);

  constructor(text, files) {
    this.#question.append(...files.map((file) => view(file)));
    if (text) this.#question.append(element("p", { dir: "auto" }, text));
  }

  get words() {
    return this.#words.textContent;
  }

  get stopped() {
    return this.#controller.signal.aborted;
  }

  stop() {
    this.#controller.abort();
    this.#player.stop();
  }

  note(text, className = "note") {
    this.#reply.append(element("p", { className }, text));
  }

  async chat(body) {
    for await (const chunk of this.#events("v1/chat/completions", { ...body, include_timings: true })) {
      const [{ delta, finish_reason }] = chunk.choices;
      if (delta.reasoning_content) this.#think(delta.reasoning_content);
      if (delta.content) this.#words.append(delta.content);
      if (delta.audio?.data) this.#player.play(decodeBase64(delta.audio.data));
      if (finish_reason === "length") this.note("The reply was cut short: the model's room for it ran out.");
      if (chunk.timings) {
        // The server transcribes the whole conversation again, and this turn's recordings come last.
        const recordings = this.#question.querySelectorAll("audio").length;
        for (const transcript of recordings ? chunk.transcripts.slice(-recordings) : []) {
          this.#question.append(element("p", { className: "heard", dir: "auto" }, `Heard: ${transcript.trim()}`));
        }
        this.#reply.append(replyTimeline(chunk.timings));
      }
    }
  }

  async draw(prompt, size, model) {
    const started = performance.now();
    const progress = element("progress", { ariaLabel: "Drawing" });
    const waiting = element("p", { className: "note" });
    let firstStep;
    this.#words.replaceWith(progress, waiting);
    try {
      for await (const event of this.#events("v1/images/generations", { prompt, size, model })) {
        const now = (performance.now() - started) / 1000;
        progress.hidden = Boolean(event.loading);
        if (event.step) {
          firstStep ??= now;
          Object.assign(progress, { max: event.steps, value: event.step });
          waiting.textContent = `Step ${event.step} of ${event.steps}`;
        } else if (event.b64_json) {
          const file = new File([decodeBase64(event.b64_json)], prompt, { type: "image/png" });
          const span = { role: "diffusion", start: 0, wait: firstStep ?? now, length: now };
          const marks = [{ name: "First step", role: "diffusion", at: span.wait }];
          this.#reply.prepend(view(file));
          this.#reply.append(timeline([span], marks, now, [["Size", event.size.replace("x", " × ")]]));
        }
      }
    } finally {
      progress.remove();
      waiting.remove();
    }
  }

  // Offers the speech for replay, and waits until it has been played.
  async finish() {
    const speech = this.#player.file();
    if (speech) this.#words.after(view(speech, "The spoken reply"));
    this.#reply.ariaBusy = "false";
    await this.#player.silence();
  }

  async *#events(path, body) {
    try {
      for await (const event of stream(path, { ...body, include_progress: true }, this.#controller.signal)) {
        this.#controller.signal.throwIfAborted();
        this.#showLoading(event.loading);
        for (const warning of event.warnings ?? []) this.note(warning.message, "warning");
        yield event;
      }
    } finally {
      this.#showLoading(null);
    }
  }

  // A model that is loaded at first use reports its progress before the reply begins.
  #showLoading(loading) {
    if (!loading) return this.#loading?.remove();
    this.#loading ??= element(
      "div",
      { className: "loading" },
      element("progress", { ariaLabel: "Loading the model" }),
      element("p", { className: "note" }),
    );
    if (!this.#loading.isConnected) this.#reply.prepend(this.#loading);
    const [bar, label] = this.#loading.children;
    const { model, state, downloaded_bytes: done, total_bytes: total } = loading;
    if (total) Object.assign(bar, { max: total, value: done });
    else bar.removeAttribute("value");
    const verb = state === "downloading" ? "Downloading" : "Loading";
    const size = total >= 1e6 ? `: ${Math.round(done / 1e6)} of ${Math.round(total / 1e6)} MB` : "";
    label.textContent = `${verb} ${model}${size}. Later requests will not wait for this.`;
  }

  #think(text) {
    if (!this.#thinking) {
      this.#thinking = element("p", { dir: "auto" });
      this.#words.before(element("details", {}, element("summary", {}, "Thinking"), this.#thinking));
    }
    this.#thinking.append(text);
  }
}
