// What is wrong, above everything else.

import { byId, html, prose, update } from "./dom.js";

/** Nodes that fail for the same reason share a line. */
function failuresOf(nodes) {
  const failures = nodes.flatMap((node) => node.failures.map((failure) => ({ ...failure, node: node.name })));
  const alike = Map.groupBy(failures, ({ model, reason }) => `can't load ${model}: ${reason}`);
  const names = (group) => new Intl.ListFormat("en").format(group.map(({ node }) => node));
  return [...alike].map(([text, group]) => `${group.length > 1 ? "Nodes" : "Node"} ${names(group)} ${text}`);
}

export function problemsOf({ nodes, problems }) {
  const alive = nodes.filter((node) => node.state === "alive");
  const warnings = alive.flatMap((node) => node.warnings.map((warning) => `Node ${node.name}: ${warning}`));
  return [...problems.map(({ text, remedy }) => `${text} ${remedy}`), ...failuresOf(alive), ...warnings];
}

export function showNotices(texts) {
  const notices = byId("notices");
  update(notices, texts.map((text) => html("p", { class: "notice" }, prose(text))));
  // The chat gives up this much, so that its box stays on the screen.
  document.body.style.setProperty("--notices", texts.length ? `calc(${notices.offsetHeight}px + var(--gap))` : "0px");
}
