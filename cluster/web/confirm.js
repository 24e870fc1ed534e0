// The question before something that can't be undone.

import { byId } from "./dom.js";

/** Resolves to whether the user chose `action`. */
export function confirmed({ title, text, action }) {
  const dialog = byId("confirm");
  byId("confirm-title").textContent = title;
  byId("confirm-text").textContent = text;
  byId("confirm-yes").textContent = action;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}

// The second half of a double click must not answer the question that the first half has asked.
byId("confirm").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
