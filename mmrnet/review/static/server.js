// Asking the server, saving corrections, and showing what became of both.

import { byId, make } from "./dom.js";

const NO_ANSWER = "The server does not answer. Start 'mmrnet review' again, and open its new address.";
const SAVE_LIMIT_MS = 40000;

const lastSaves = new Map();
let saves = Promise.resolve();
let unsaved = 0;

export async function ask(path, query = {}, options = {}) {
  const pairs = Object.entries(query).flatMap(([name, own]) => [own].flat().map((one) => [name, one]));
  const response = await fetch(`${path}?${new URLSearchParams(pairs)}`, options).catch(() => {
    throw Object.assign(new Error(NO_ANSWER), { status: 0 });
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  if (!options.method) [...byId("errors").children].find((one) => one.title === NO_ANSWER)?.remove();
  return response;
}

export const get = async (path, query) => (await ask(path, query)).json();

/** Show an error until the reader dismisses it. */
export function showError(text) {
  const errors = byId("errors");
  if ([...errors.children].some((one) => one.title === text)) return;
  const dismiss = make("button", { onclick: () => line.remove() }, "Dismiss");
  const line = make("p", { title: text }, text, dismiss);
  errors.append(line);
}

/** Save corrections in the order given. Gives the new card, or the error if it was not saved. */
export function save(card, change) {
  const saved = byId("saved");
  unsaved += 1;
  saved.className = "dim";
  saved.textContent = "Saving…";
  saves = saves.then(async () => {
    try {
      const response = await ask(`patients/${card.number}/corrections`, {}, {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify(change),
        signal: AbortSignal.timeout(SAVE_LIMIT_MS),
      });
      if (unsaved === 1) saved.textContent = `✓ Saved at ${new Date().toLocaleTimeString()}`;
      saved.className = "";
      return { card: await response.json() };
    } catch (error) {
      saved.className = "failed";
      saved.textContent = "Not saved";
      return { error };
    } finally {
      unsaved -= 1;
    }
  });
  lastSaves.set(card.number, saves);
  return saves;
}

/** Wait for one patient's corrections. A slow disk must not hold up the next patient. */
export const whenSaved = (number) => lastSaves.get(number);

addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
