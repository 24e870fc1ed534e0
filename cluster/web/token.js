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

/** Lets a guest give an admin's token. The page then starts afresh, since the node shows an admin more. */
export function changeToken() {
  ask({ optional: true }).then(() => location.reload());
}

function ask({ optional = false } = {}) {
  const dialog = byId("token");
  byId("token-title").textContent = optional ? "Use another token" : "This node needs its token";
  byId("token-error").textContent = token && !optional ? "The node refused that token." : "";
  byId("token-cancel").hidden = !optional;
  byId("token-cancel").onclick = () => dialog.close();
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
