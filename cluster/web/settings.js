// The chat's settings, and the two panels that open above the conversation.

import { byId } from "./dom.js";
import { recall, remember } from "./stored.js";

const FIELDS = ["system", "temperature", "max-tokens"];
const PANELS = ["history", "settings"];

/** Opens one panel and closes the other. With null it closes both. */
export function showPanel(name) {
  for (const panel of PANELS) {
    byId(panel).hidden = panel !== name;
    byId(`show-${panel}`).ariaExpanded = String(panel === name);
  }
}

export function startSettings() {
  for (const panel of PANELS) byId(`show-${panel}`).addEventListener("click", () => showPanel(byId(panel).hidden ? panel : null));
  for (const id of FIELDS) {
    byId(id).value = recall(id) ?? "";
    byId(id).addEventListener("input", () => remember(id, byId(id).value, true));
  }
}

/** Says whether the settings can be sent. If not, it opens them at the field that is wrong. */
export function checkSettings() {
  if (byId("settings").checkValidity()) return true;
  showPanel("settings");
  return byId("settings").reportValidity();
}

function contentOf({ question, pictures }) {
  if (!pictures.length) return question || "[A picture was here.]";
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return question ? [...parts, { type: "text", text: question }] : parts;
}

/** The request for an answer to the last of the turns. */
export function requestFor(turns) {
  const system = byId("system").value.trim();
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  const messages = system ? [{ role: "system", content: system }] : [];
  // Many templates insist that turns alternate, so a question that got no answer is left out.
  for (const turn of turns.slice(0, -1).filter(({ answer }) => answer.text)) {
    messages.push({ role: "user", content: contentOf(turn) }, { role: "assistant", content: turn.answer.text });
  }
  messages.push({ role: "user", content: contentOf(turns.at(-1)) });
  return { messages, temperature: number("temperature"), max_tokens: number("max-tokens") };
}
