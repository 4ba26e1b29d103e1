// The page's turns as the items of a Realtime conversation.
import { isRemembered, messagesOf, withFilesThat } from "../conversation/history.js";
import { base64Of, dataUrlOf, kindOf } from "../media/files.js";

// An event may have 32 MiB, and base64 adds a third.
const MAX_ITEM_BYTES = 22 * 2 ** 20;

// Each item comes with the turns that it holds.
export async function itemsOf(turns, model) {
  const items = [];
  for (const message of messagesOf(turns.filter(isRemembered), model)) {
    let room = MAX_ITEM_BYTES;
    const takes = (file) => kindOf(file) !== "video" && model.inputs.includes(kindOf(file)) && (room -= file.size) > 0;
    const onLeftOut = ({ turn, file }) => turn.note(`Live mode cannot take ${file.name}.`, "warning");
    const [{ role, parts }] = withFilesThat(takes, [message], onLeftOut);
    items.push({ item: await itemOf(role, parts), turns: [...new Set(parts.map((part) => part.turn))] });
  }
  return items;
}

export async function itemOf(role, parts) {
  return { type: "message", role, content: await Promise.all(parts.map((part) => contentOf(role, part))) };
}

async function contentOf(role, { text, file }) {
  if (!file) return { type: role === "user" ? "input_text" : "output_text", text };
  if (kindOf(file) === "image") return { type: "input_image", image_url: await dataUrlOf(file) };
  return { type: "input_audio", audio: await base64Of(file) };
}
