// Loads, unloads and removes models, for each part of the page that offers that.

import { post } from "./api.js";

export class Manager {
  #loads = new Map(); // those under way, by what they ask for
  #known = []; // the listed models that have had a plan
  #refresh;
  #choose;

  /** `refresh` asks for the cluster's state again. `choose` turns the page to a model. */
  constructor({ refresh, choose }) {
    this.#refresh = refresh;
    this.#choose = choose;
  }

  isLoading(model) {
    return [...this.#loads.values()].some((load) => load.model === model);
  }

  /** The node names a model only once it is ready, so the first that starts loading is taken for the one asked for. */
  notice(deployments) {
    const names = deployments.filter((each) => each.stages.length || this.#known.includes(each.model)).map((each) => each.model);
    const arrival = names.find((name) => !this.#known.includes(name));
    const load = [...this.#loads.values()].find((each) => !each.shown);
    this.#known = names;
    if (!arrival || !load) return;
    load.shown = arrival;
    this.#choose(arrival);
  }

  /** Resolves once the model is ready. Asking for the same again meanwhile only waits. */
  load(request) {
    const key = JSON.stringify(request);
    if (!this.#loads.has(key)) {
      const load = { model: request.model, shown: null };
      this.#loads.set(key, load);
      load.done = this.#act("load", request)
        .then(({ model }) => load.shown !== model && this.#choose(model))
        .finally(() => this.#loads.delete(key));
    }
    return this.#loads.get(key).done;
  }

  unload(model) {
    return this.#act("unload", { model });
  }

  remove(model) {
    return this.#act("remove", { model });
  }

  async #act(action, request) {
    try {
      return await post(`cluster/${action}`, request);
    } finally {
      this.#refresh();
    }
  }
}
