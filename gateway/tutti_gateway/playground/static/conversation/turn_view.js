// How a turn looks. Only what has changed is rebuilt, so that a file that is playing plays on.
import { element, show } from "../dom.js";
import { discard, view } from "../media/view.js";
import { markdown } from "./markdown.js";
import { timeline } from "./timeline.js";

const SPEECH = "The spoken reply";

const noteLine = ({ text, kind }) => element("p", { className: kind }, text);

export class TurnView {
  #text = element("p", { dir: "auto" });
  #question = element("div", { className: "question" }, this.#text);
  #progress = element("div", { className: "loading", hidden: true }, element("progress"), element("p"));
  #thinking = element("details", {}, element("summary", {}, "Thinking"), element("p", { dir: "auto" }));
  #words = element("div", { className: "words", dir: "auto" });
  #notes = element("div", { className: "notes" });
  #reply = element("div", { className: "reply" }, this.#progress, this.#thinking, this.#words, this.#notes);
  // For each of the question's files, the line that has its transcript.
  #heard = [];
  #shown = {};
  element = element("article", {}, this.#question, this.#reply);

  show({ state, files, output }) {
    const now = { ...state, output };
    const changed = (field) => now[field] !== this.#shown[field];
    this.#showQuestion(state, files);
    this.#thinking.hidden = !state.thinking;
    show(this.#thinking.lastChild, state.thinking);
    if (changed("words")) this.#showWords(state.words);
    if (changed("notes")) this.#notes.replaceChildren(...state.notes.map(noteLine));
    if (changed("output") && output) this.#words.after(view(output, state.kind === "draw" ? state.text : SPEECH));
    if (changed("chart") && state.chart) this.#reply.append(timeline(state.chart));
    this.#reply.ariaBusy = String(state.status === "open");
    if (state.status !== "open") this.#progress.hidden = true;
    this.element.classList.toggle("forgotten", state.isForgotten);
    this.#shown = now;
  }

  // Finished blocks stay, so that they can be selected and clicked while the reply grows.
  #showWords(words) {
    const [blocks, shown] = [markdown(words), [...this.#words.children]];
    let same = 0;
    while (blocks[same]?.isEqualNode(shown[same] ?? null)) same++;
    for (const block of shown.slice(same)) block.remove();
    for (const block of blocks.slice(same)) this.#words.append(block);
  }

  #showQuestion({ text, heard }, files) {
    for (const file of files.slice(this.#heard.length)) {
      this.#heard.push(element("p", { className: "heard", dir: "auto" }));
      this.#text.before(view(file));
    }
    for (const [index, line] of this.#heard.entries()) {
      if (heard[index] === undefined) continue;
      show(line, `Heard: ${heard[index].trim() || "no words"}`);
      if (!line.parentNode) this.#question.querySelectorAll(".file")[index].after(line);
    }
    show(this.#text, text);
    this.#question.hidden = !text && !files.length;
  }

  // A bar that is not saved. Without `max`, it only shows that something goes on.
  showProgress(name, text, value, max) {
    const [bar, label] = this.#progress.children;
    bar.ariaLabel = name;
    if (max) Object.assign(bar, { max, value });
    else bar.removeAttribute("value");
    label.textContent = text;
    this.#progress.hidden = false;
  }

  // A model that is loaded at first use reports its progress before the reply begins.
  showLoading(loading) {
    this.#progress.hidden = !loading;
    if (!loading) return;
    const { model, state, downloaded_bytes: done, total_bytes: total } = loading;
    const verb = state === "downloading" ? "Downloading" : "Loading";
    const size = total >= 1e6 ? `: ${Math.round(done / 1e6)} of ${Math.round(total / 1e6)} MB` : "";
    const text = `${verb} ${model}${size}. Later requests will not wait for this.`;
    this.showProgress("Loading the model", text, done, total);
  }

  remove() {
    discard(this.element);
  }
}
