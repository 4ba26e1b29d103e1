// Answers a typed or recorded question over REST.
import { stream } from "../api.js";
import { MAX_BYTES, dataUrlOf, decodeBase64, kindOf, totalBytes } from "../media/files.js";
import { forget, isRemembered, messagesOf, withFilesThat, withoutOldest } from "./history.js";
import { replyChart } from "./timeline.js";

const DOES_NOT_FIT = ["context_length_exceeded", "too_many_items"];
// The room that a reply needs. The server fits videos into all but an eighth of the context, so this is less.
const REPLY_SHARE = 1 / 16;
const MAX_REPLY_TOKENS = 1024;
// How the server's errors and warnings name a part of the request.
const PATH = /^messages\[(\d+)\]\.content\[(\d+)\]\S*/;

// Sends as many of the `earlier` turns as fit. An error about one of this turn's files has it in `file`.
export async function chat(turn, earlier, choices) {
  let remembered = earlier.filter(isRemembered);
  for (let kept = remembered; ; ) {
    const request = new ChatRequest(turn, kept, choices);
    try {
      return await request.run(() => forget(remembered.slice(0, remembered.length - kept.length), turn));
    } catch (error) {
      if (!turn.isOpen || request.isAccepted) throw error;
      const { part, message } = request.locate(error);
      if (DOES_NOT_FIT.includes(error.code) && kept.length && (part?.turn ?? turn) === turn) {
        kept = withoutOldest(kept);
      } else if (part && part.turn !== turn) {
        // It was stopped before the server had read its files, or they are too many by now.
        part.turn.update({ status: "failed" });
        turn.note(`An earlier question is left out. ${message}`, "warning");
        [remembered, kept] = [remembered, kept].map((turns) => turns.filter(isRemembered));
      } else {
        throw Object.assign(error, { message, file: part?.file });
      }
    }
  }
}

class ChatRequest {
  isAccepted = false;
  #turn;
  #choices;
  #hasHistory;
  #messages;

  constructor(turn, earlier, choices) {
    const { model, instructions } = choices;
    const takes = (file) => model.inputs.includes(kindOf(file));
    const onLeftOut = ({ file }) => turn.note(`This model cannot take ${file.name}, so it is left out.`, "warning");
    const system = instructions ? [{ role: "system", parts: [{ text: instructions }] }] : [];
    this.#messages = [...system, ...withFilesThat(takes, messagesOf([...earlier, turn], model), onLeftOut)];
    [this.#turn, this.#choices, this.#hasHistory] = [turn, choices, earlier.length > 0];
  }

  get #fileParts() {
    return this.#messages.flatMap(({ parts }) => parts.filter((part) => part.file));
  }

  async run(onAccepted) {
    const turn = this.#turn;
    this.#checkRoom(totalBytes(this.#fileParts.map((part) => part.file)) > MAX_BYTES);
    for await (const chunk of stream("v1/chat/completions", await this.#body(), turn.signal)) {
      turn.view.showLoading(chunk.loading);
      if (chunk.accepted) {
        this.#accept(chunk.accepted);
        onAccepted();
      }
      for (const warning of chunk.warnings ?? []) this.#warn(warning);
      const [{ delta, finish_reason }] = chunk.choices;
      if (delta.reasoning_content) turn.write("thinking", delta.reasoning_content);
      if (delta.content) turn.write("words", delta.content);
      if (delta.audio?.data) turn.player.play(decodeBase64(delta.audio.data));
      if (finish_reason === "length") turn.note("The reply was cut short: the model's room for it ran out.");
      if (chunk.timings) turn.update({ chart: replyChart(chunk.timings) });
    }
  }

  // The part that an error or a warning is about, and its message with the file's name in place of the path.
  locate({ message, file }) {
    const [path, index, number] = message.match(PATH) ?? [];
    const part = path ? this.#messages[index]?.parts[number] : this.#fileParts.find((x) => x.file === file);
    if (!part?.file) return { message };
    return { part, message: message.replace(PATH, () => `${part.file.name}:`) };
  }

  async #body() {
    const { model, voice, usesVideoSound } = this.#choices;
    return {
      model: model.id,
      messages: await Promise.all(this.#messages.map(messageJson)),
      modalities: voice === null ? ["text"] : ["text", "audio"],
      audio: voice === null ? undefined : { voice, format: "pcm16" },
      use_audio_in_video: usesVideoSound || undefined,
      include_timings: true,
    };
  }

  #accept({ prompt_tokens: tokens, transcripts }) {
    const recordings = this.#fileParts.filter(({ file }) => kindOf(file) === "audio");
    const { model } = this.#choices;
    const context = recordings.length < this.#fileParts.length ? model.visionContext : model.context;
    this.#checkRoom(context && context - tokens < Math.min(context * REPLY_SHARE, MAX_REPLY_TOKENS));
    this.isAccepted = true;
    // A model with its own audio encoder gives none.
    transcripts.forEach((transcript, index) => recordings[index].turn.hear(recordings[index].file, transcript));
  }

  #checkRoom(isFull) {
    if (isFull && this.#hasHistory) throw Object.assign(new Error(), { code: DOES_NOT_FIT[0] });
  }

  // The server warns about the whole conversation each time.
  #warn(warning) {
    const { part, message } = this.locate(warning);
    (part?.turn ?? this.#turn).note(message, "warning");
  }
}

async function messageJson({ role, parts }) {
  if (role !== "user") return { role, content: parts.map((part) => part.text).join(" ") };
  return { role, content: await Promise.all(parts.map(partJson)) };
}

async function partJson({ text, file }) {
  if (!file) return { type: "text", text };
  const type = `${kindOf(file)}_url`;
  return { type, [type]: { url: await dataUrlOf(file) } };
}
