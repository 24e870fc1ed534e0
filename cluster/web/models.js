// The list of the cluster's models, with the buttons that manage them.

import { isSlip, rest } from "./clicks.js";
import { confirmed } from "./confirm.js";
import { badge, byId, html, meter, prose, update } from "./dom.js";
import { bytes, capital, count, distinct, dotted, percent, stem } from "./format.js";
import { dropExplained, report } from "./load-form.js";
import { deploymentOf, loadedShare, phaseOf } from "./phases.js";
import { changeToken } from "./token.js";

const REMOVAL = "This unloads it, and deletes Ringlet's copy of its weights on every node. Your own files stay.";

export function startModels(manager) {
  async function act(action, model) {
    if (action === "remove" && !(await confirmed({ title: `Remove ${stem(model)}?`, text: REMOVAL, action: "Remove" }))) return;
    await report("", async () => {
      if (action === "load" || action === "retry") await manager.load({ model });
      if (action === "unload") await manager.unload(model);
      if (action === "remove") await manager.remove(model);
    });
  }

  byId("model-list").addEventListener("click", (event) => {
    const { action } = event.target.dataset;
    if (!action || isSlip(event)) return;
    rest(byId("model-list"));
    act(action, event.target.closest("li").dataset.key);
  });
  byId("change-token").addEventListener("click", changeToken);
}

export function showModels({ models, admin }, deployments) {
  const names = models.map((model) => model.model);
  // The node lists its default first, and that changes. A row must not move away under the pointer.
  const sorted = models.toSorted((one, other) => stem(one.model).localeCompare(stem(other.model)) || one.model.localeCompare(other.model));
  const rows = sorted.map((model) => row(model, distinct(model.model, names), deployments, admin));
  update(byId("model-list"), rows.length ? rows : html("li", {}, html("p", { class: "quiet" }, "There are none yet.")));
  dropExplained(deployments);
  byId("load").hidden = !admin;
  byId("guest").hidden = admin;
}

const button = (action, model, kind) =>
  html("button", { type: "button", class: kind, "data-action": action, "aria-label": `${capital(action)} ${model}` }, capital(action));

function purposeOf({ reranks, embeds, context }) {
  if (reranks) return "reranking";
  if (embeds) return "embeddings";
  return context && `context ${context.toLocaleString("en")}`;
}

function row(model, title, deployments, admin) {
  const deployment = deploymentOf(model.model, deployments);
  const phase = phaseOf(model, deployments);
  const replicas = deployments.filter((each) => each.model === model.model).length;
  const isLoading = phase === "loading";
  const facts = dotted(
    model.precision,
    purposeOf(model),
    model.vision && "sees pictures",
    replicas > 1 && count(replicas, "replica"),
    isLoading ? `${percent(loadedShare(deployment))} loaded` : model.stored_bytes && `${bytes(model.stored_bytes)} here`,
  );
  const why = phase === "unloading" ? "Its memory is freed when its answers end." : deployment?.why;
  const action = deployment && phase !== "unloading" ? "unload" : "load";
  const retry = phase === "failed" && button("retry", model.model);
  return html(
    "li",
    { "data-key": model.model },
    html("strong", { title: model.model }, title),
    html("div", {}, admin && [button("remove", model.model, "plain"), button(action, model.model), retry]),
    html("p", { class: "quiet" }, badge(phase), facts),
    isLoading && meter("Loaded", loadedShare(deployment)),
    why && html("p", { class: "quiet" }, prose(why)),
  );
}
