// The first screen: the recommended models that fit this cluster, each one click away.

import { get } from "./api.js";
import { byId, html, prose, update } from "./dom.js";
import { bytes, capital, count, dotted, short } from "./format.js";

const READING_SPEED = 8; // tokens a second. The largest model that keeps ahead of a reader is the one to start with.
const FOR_GUESTS = "You are a guest here. A question wakes a model that went idle, and only an admin can load any other.";

export class Welcome {
  #manager;
  #models = null;
  #plannedFor = null;
  #isAsking = false;

  constructor(manager) {
    this.#manager = manager;
    byId("suggestions").addEventListener("click", ({ target }) => {
      const model = target.closest("button")?.dataset.model;
      if (model && !this.#isBusy) this.#load(model);
    });
  }

  get #isBusy() {
    return this.#models.some(({ model }) => this.#manager.isLoading(model));
  }

  show({ nodes, deployments }, { models, admin }) {
    const isLeaving = !byId("welcome").hidden && deployments.length > 0;
    if (isLeaving) scrollTo(0, 0); // on a phone, the chat takes the top of the page
    byId("welcome").hidden = deployments.length > 0;
    if (byId("welcome").hidden) return;
    // Models that the cluster has already come before new ones.
    byId("welcome").classList.toggle("later", models.length > 0);
    if (!admin) {
      update(byId("welcome-title"), "No model is loaded");
      update(byId("welcome-text"), FOR_GUESTS);
      return;
    }
    update(byId("welcome-title"), models.length ? "Or try another model" : "Choose a model");
    const alive = nodes.filter((node) => node.state === "alive");
    const devices = alive.flatMap((node) => node.devices);
    const memory = devices.reduce((sum, device) => sum + device.memory_budget, 0);
    const speeds = devices.every((device) => device.bytes_per_second) ? "Speeds are predicted for one answer, from this hardware's measured speed." : "";
    update(byId("welcome-text"), `Ringlet has ${bytes(memory)} on ${count(alive.length, "node")}. One click downloads a model and loads it. ${speeds}`);
    this.#plan(JSON.stringify(alive.map((node) => [node.id, node.draining, node.devices])));
  }

  async #plan(hardware) {
    if (this.#isAsking || hardware === this.#plannedFor) return;
    this.#isAsking = true;
    const reply = await get("cluster/suggestions").catch(() => null);
    this.#isAsking = false;
    if (!reply) return;
    this.#plannedFor = hardware;
    this.#models = reply.models;
    this.#paint();
  }

  async #load(model) {
    update(byId("welcome-result"));
    const loading = this.#manager.load({ model });
    this.#paint();
    try {
      await loading;
    } catch (error) {
      // A model that the cluster has taken on explains itself in the list of models.
      if (!byId("welcome").hidden) update(byId("welcome-result"), prose(error.message));
      byId("welcome-result").scrollIntoView({ block: "nearest" });
    }
    this.#paint();
  }

  #paint() {
    const fitting = this.#models.filter((model) => model.fits);
    const others = this.#models.filter((model) => !model.fits).reverse();
    const best = fitting.find((model) => model.predicted_tokens_per_second >= READING_SPEED);
    const ordered = best ? [best, ...fitting.filter((model) => model !== best)] : fitting;
    update(byId("suggestions"), ordered.map((model) => this.#tile(model, model === best)));
    const needs = others.map(({ model, memory }) => `${model} (${bytes(memory)})`).join(", ");
    const opening = fitting.length ? "With more memory" : "None of the recommended models fits. With more memory";
    update(byId("too-large"), needs && `${opening} or another node: ${needs}.`);
  }

  #tile({ model, repository, use, weight_bytes: size, nodes, predicted_tokens_per_second: predicted }, isBest) {
    const isLoading = this.#manager.isLoading(model);
    return html(
      "li",
      { "data-key": model },
      html(
        "button",
        { type: "button", class: isBest && "best", title: repository, "data-model": model, "aria-busy": isLoading && "true", "aria-disabled": this.#isBusy && "true" },
        html("strong", {}, model),
        isBest && html("span", { class: "tag" }, "start here"),
        html("span", { class: "quiet" }, capital(use)),
        predicted && html("span", { class: "quiet" }, html("span", { class: "speed" }, short(predicted)), " tokens/s"),
        html("span", { class: "foot" }, html("span", { class: "quiet" }, dotted(bytes(size), nodes > 1 && count(nodes, "node"))), html("span", { class: "go" }, isLoading ? "Starting…" : "Load")),
      ),
    );
  }
}
