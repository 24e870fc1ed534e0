// What is wrong, above everything else.

import { byId, html, prose, update } from "./dom.js";

export function problemsOf({ nodes, problems }) {
  const ofNode = (node) => [
    ...node.failures.map(({ model, reason }) => `Node ${node.name} can't load ${model}: ${reason}`),
    ...node.warnings.map((warning) => `Node ${node.name}: ${warning}`),
  ];
  const alive = nodes.filter((node) => node.state === "alive");
  return [...problems.map(({ text, remedy }) => `${text} ${remedy}`), ...alive.flatMap(ofNode)];
}

export const showNotices = (texts) => update(byId("notices"), texts.map((text) => html("p", { class: "notice" }, prose(text))));
