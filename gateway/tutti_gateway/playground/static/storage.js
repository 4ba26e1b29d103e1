// What survives a reload: small values in localStorage, and turns and files in IndexedDB.
// The page works without either, and says that it cannot save.
import { byId, show } from "./dom.js";

// Servers under different prefixes of one proxy share an origin.
const NAME = `tutti:${location.pathname}`;
const STORE = "values";
const FULL = "The browser's storage is full, so a reload will lose the latest changes. New chat frees space.";
const BLOCKED = "The browser does not let this page save, so a reload will lose the conversation.";
const DAMAGED = "Some saved data cannot be read, and is left out. Erase saved data, under Options, removes it.";

function report(error) {
  show(byId("unsaved"), error?.name === "QuotaExceededError" ? FULL : BLOCKED);
}

// Even naming `localStorage` throws where the browser blocks it.
export function attempt(action) {
  try {
    return action();
  } catch (error) {
    report(error);
  }
}

export const reportDamage = () => show(byId("unsaved"), DAMAGED);

function savedSettings() {
  try {
    return JSON.parse(attempt(() => localStorage.getItem(NAME)) ?? "{}");
  } catch {
    reportDamage();
  }
}

export const settings = { ...savedSettings() };

// This writes at once, so that a reload just after a key press loses nothing.
// It writes only the changes, since another tab may have saved others.
export function saveSettings(changes) {
  Object.assign(settings, changes);
  attempt(() => localStorage.setItem(NAME, JSON.stringify({ ...savedSettings(), ...changes })));
}

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open(NAME);
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(mode, action) {
  try {
    const transaction = (await database).transaction(STORE, mode);
    const result = action(transaction.objectStore(STORE));
    transaction.commit();
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return result;
  } catch (error) {
    report(error);
  }
}

const startingWith = (prefix) => IDBKeyRange.bound(prefix, `${prefix}\uffff`);

export const save = (key, value) => transact("readwrite", (store) => store.put(value, key));

// The values whose keys have that prefix, by key and in the order of their keys.
export async function load(prefix) {
  const read = (store) => [store.getAllKeys(startingWith(prefix)), store.getAll(startingWith(prefix))];
  const [keys, values] = (await transact("readonly", read)) ?? [];
  return new Map(keys?.result.map((key, index) => [key, values.result[index]]));
}

export async function remove(prefix) {
  const isDone = await transact("readwrite", (store) => store.delete(startingWith(prefix)));
  if (isDone && byId("unsaved").textContent === FULL) show(byId("unsaved"), "");
}

export async function removeAll() {
  attempt(() => localStorage.removeItem(NAME));
  await remove("");
}
