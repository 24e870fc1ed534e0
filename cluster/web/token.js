// The HTTP token, and the dialog that asks for it.

import { byId } from "./dom.js";
import { recall, remember } from "./stored.js";

let token = recall("token");
let asking = null;

export const currentToken = () => token;

/** Resolves once there is another token to try than the one that the node refused. */
export async function replaceToken(refused) {
  if (refused === token) await (asking ??= ask());
}

function ask() {
  const dialog = byId("token");
  byId("token-error").textContent = token ? "The node refused that token." : "";
  dialog.showModal();
  byId("token-text").select();
  return new Promise((resolve) => {
    // Nothing works without it, so Escape doesn't dismiss the question.
    dialog.onclose = () => asking && !dialog.open && dialog.showModal();
    dialog.onsubmit = (event) => {
      event.preventDefault();
      token = byId("token-text").value.trim();
      remember("token", token, byId("token-kept").checked);
      asking = null;
      dialog.close();
      resolve();
    };
  });
}
