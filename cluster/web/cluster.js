// The card of the ring: which deployment it shows, and its parts.

import { byId, html, offer, update } from "./dom.js";
import { showFigures } from "./figures.js";
import { count } from "./format.js";
import { showNodes } from "./nodes.js";
import { showRing } from "./ring.js";

export class ClusterCard {
  #status = null;
  #chatModel = "";
  #picked = null; // a model that was chosen here, which holds until one is chosen in the chat
  #replica = 0;

  constructor() {
    byId("shown").addEventListener("change", ({ target }) => this.pick(target.value));
    byId("replicas").addEventListener("click", ({ target }) => {
      if (!target.dataset.key) return;
      this.#replica = Number(target.dataset.key);
      this.#paint();
    });
  }

  pick(model) {
    if (model !== byId("shown").value) this.#replica = 0;
    this.#picked = model;
    if (this.#status) this.#paint();
  }

  show(status, chatModel) {
    this.#status = status;
    this.#chatModel = chatModel;
    this.#paint();
  }

  #paint() {
    const { nodes, deployments, adapters } = this.#status;
    const names = [...new Set(deployments.map((each) => each.model))];
    const baseOf = (name) => adapters.find((adapter) => adapter.name === name)?.model ?? name;
    offer(byId("shown"), names, [this.#picked, this.#chatModel].map(baseOf).find((name) => names.includes(name)));
    byId("shown").hidden = names.length < 2;

    const replicas = deployments.filter((each) => each.model === byId("shown").value);
    const shown = replicas[this.#replica] ?? replicas[0];
    const tab = (each) => html("button", { type: "button", "data-key": each.replica, "aria-pressed": String(each === shown) }, `Replica ${each.replica}`);
    update(byId("replicas"), replicas.map(tab));
    byId("replicas").hidden = replicas.length < 2;

    update(byId("cluster-title"), shown ? "Ring" : "Nodes");
    update(byId("reason"), shown?.stages.length && `${count(shown.layers, "layer")} at ${shown.precision}, ${shown.reason}`);
    showRing(shown, nodes);
    showNodes(nodes, shown, replicas);
    showFigures(shown, adapters);
  }
}
