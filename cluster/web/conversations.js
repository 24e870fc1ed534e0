// The conversations that this browser keeps. docs/storage.md has the format.
// Each has a key of its own, so a damaged one costs no other, and two tabs don't overwrite each other's.

import { isPicture } from "./pictures.js";
import { keyOf } from "./stored.js";

const FORMAT = 1;
const PREFIX = keyOf("chat.");
const ANSWER_FIELDS = ["model", "text", "reasoning", "figures", "ending", "error"];

export function newConversation() {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, updated: Date.now(), turns: [] };
}

const isTurn = (turn) =>
  typeof turn.question === "string" &&
  turn.pictures.every(isPicture) &&
  ANSWER_FIELDS.every((name) => typeof turn.answer[name] === "string");

/** Gives null for one that is missing, damaged or of a later format. Such a one is left as it is. */
export function loadConversation(id) {
  try {
    const { format, updated, turns } = JSON.parse(localStorage.getItem(PREFIX + id));
    const isDated = Number.isFinite(updated) && !Number.isNaN(new Date(updated).getTime());
    return format === FORMAT && isDated && turns.length && turns.every(isTurn) ? { id, updated, turns } : null;
  } catch {
    return null;
  }
}

/** The id of the conversation that a key of the store holds, if it holds one. */
export const idOfKey = (key) => (key?.startsWith(PREFIX) ? key.slice(PREFIX.length) : null);

function storedIds() {
  try {
    return Object.keys(localStorage).map(idOfKey).filter(Boolean);
  } catch {
    return [];
  }
}

/** `readable` has the latest first. `unreadable` has ids. */
export function listConversations() {
  const ids = storedIds();
  const loaded = ids.map(loadConversation);
  return {
    readable: loaded.filter(Boolean).sort((one, other) => other.updated - one.updated),
    unreadable: ids.filter((_, index) => !loaded[index]),
  };
}

function write({ id, updated }, turns) {
  try {
    localStorage.setItem(PREFIX + id, JSON.stringify({ format: FORMAT, updated, turns }));
    return true;
  } catch {
    return false;
  }
}

const withoutPictures = (turn) => ({ ...turn, pictures: [], lostPictures: turn.pictures.length || turn.lostPictures });

/** Returns what the user should know, if anything. No other conversation is dropped to make room. */
export function saveConversation(conversation) {
  const { id, turns } = conversation;
  if (!turns.length) {
    deleteConversation(id);
    return "";
  }
  if (write(conversation, turns)) return "";
  if (write(conversation, turns.map(withoutPictures))) {
    return "The browser's store is full, so this chat is saved without its pictures. Delete some under History.";
  }
  return "The browser's store is full or turned off, so a reload loses the latest of this chat. Delete some under History.";
}

export function deleteConversation(id) {
  try {
    localStorage.removeItem(PREFIX + id);
  } catch {}
}
