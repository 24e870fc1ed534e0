// The row of figures under the ring.

import { byId, html, update } from "./dom.js";
import { percent, short } from "./format.js";

/** Each is a name, a value, and what it means. */
function figuresOf(deployment, adapters) {
  const { active_requests: active, waiting_requests: waiting, predicted_tokens_per_second: predicted } = deployment;
  const { pages, draft, guessed, accepted, hit_rate: hits, embeds, stages } = deployment;
  const names = adapters.filter((adapter) => adapter.model === deployment.model).map((adapter) => adapter.name);
  return [
    ["Requests", `${active} active`, "From every node's clients"],
    waiting && ["Queue", `${waiting} waiting`, "For a slot or for pages"],
    predicted && !embeds && ["Predicted", `${short(predicted)} tokens/s`, "For one stream, at a short context and without draft tokens"],
    !embeds && ["KV pages", `${pages.used} of ${pages.total}`, `In use. The prefix cache holds ${pages.cached}.`],
    draft !== "off" && ["Draft tokens", guessed ? `${percent(accepted / guessed)} right` : "none yet", `${accepted} of ${guessed}, from ${draft}`],
    deployment.offloaded && ["Experts on disk", hits === null ? "none read yet" : `${percent(hits)} cached`, "The share found in memory"],
    names.length && ["Adapters", names.join(", "), "LoRA adapters of this model"],
    (stages.length > 1 || deployment.covered) && ["A node's loss", deployment.covered ? "covered" : "not covered", "Covered: the others have its layers on disk, and room for them"],
  ].filter(Boolean);
}

export function showFigures(deployment, adapters) {
  const figures = deployment?.stages.length ? figuresOf(deployment, adapters) : [];
  update(byId("figures"), figures.map(([name, value, title]) => html("div", { title }, html("dt", {}, name), html("dd", {}, value))));
}
