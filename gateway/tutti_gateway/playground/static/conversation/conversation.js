// The turns on the page, which typed chat, Live mode and drawing share.
import { byId } from "../dom.js";
import { load, remove, reportDamage } from "../storage.js";
import { CLOSED, KEY_PREFIX, Turn } from "./turn.js";

// A reader who is this near the end is taken to follow it.
const NEAR_END_PIXELS = 40;
const scroller = byId("scroller");

export let turns = [];
// The turns that are being generated or played.
export const active = new Set();
let followsEnd = true;

export function addTurn(state, files = []) {
  const turn = new Turn(state);
  turn.attach(files);
  append(turn);
  active.add(turn);
  showStop();
  turn.finished().then(() => {
    active.delete(turn);
    showStop();
  });
  return turn;
}

export function removeTurn(turn) {
  turn.discard();
  turns = turns.filter((other) => other !== turn);
  byId("welcome").hidden = turns.length > 0;
}

export function clear() {
  turns.forEach(removeTurn);
  remove(KEY_PREFIX); // Also those of other tabs.
}

export async function restore() {
  const saved = await load(KEY_PREFIX);
  for (const key of saved.keys()) {
    try {
      if (!key.includes("/", KEY_PREFIX.length)) append(Turn.restored(key, saved));
    } catch {
      reportDamage();
    }
  }
}

function append(turn) {
  turns.push(turn);
  byId("turns").append(turn.view.element);
  byId("welcome").hidden = followsEnd = true;
}

function showStop() {
  if (!active.size && document.activeElement === byId("stop")) byId("text").focus();
  byId("stop").hidden = !active.size;
}

// Leaving the page breaks its requests, which must not count as their failure. Phones send only the second event.
for (const type of ["beforeunload", "pagehide"]) addEventListener(type, () => active.forEach((x) => x.stop(CLOSED)));

// The view follows a growing reply, unless the reader has scrolled up from it.
let lastTop = 0;
scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  followsEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS || (followsEnd && scrollTop >= lastTop);
  lastTop = scrollTop;
};
const follower = new ResizeObserver(() => followsEnd && scroller.scrollTo(0, scroller.scrollHeight));
for (const growing of [byId("turns"), scroller]) follower.observe(growing);
