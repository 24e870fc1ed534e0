// Shows a text that may still be growing as Markdown. The node parses it, and without the node it is shown as typed.

import { post } from "./api.js";
import { html, update } from "./dom.js";
import { build, directionOf } from "./tree.js";

const MAX_CHARACTERS = 200_000; // as in cluster/api/node/bodies.py
const TIMEOUT_MS = 15_000;
const LEAST_REST_MS = 100;
const MOST_REST_MS = 2000;
const REST_FACTOR = 5; // parsing shares its cores with the model, so a growing text rests longer than it works
const RETRY_MS = 5000;

let queue = Promise.resolve(); // one request at a time, so that a long conversation doesn't hold up the polling

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function inTurn(work) {
  const result = queue.then(work);
  queue = result.catch(() => {});
  return result;
}

export class Markdown {
  element = html("div", { class: "markdown" });
  #text = "";
  #parsed = { text: "", nodes: null };
  #isRaw = false;
  #isParsing = false;

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    if (this.#isRaw || !this.#parsed.nodes) this.#paint();
    if (!this.#isParsing) this.#catchUp();
  }

  showRaw(isRaw) {
    this.#isRaw = isRaw;
    this.#paint();
  }

  async #catchUp() {
    this.#isParsing = true;
    while (this.#parsed.text !== this.#text) {
      const seconds = await inTurn(() => this.#parse());
      await sleep(this.#parsed.nodes ? Math.min(MOST_REST_MS, Math.max(LEAST_REST_MS, REST_FACTOR * seconds * 1000)) : RETRY_MS);
    }
    this.#isParsing = false;
  }

  /** Resolves to the seconds that it took. */
  async #parse() {
    const began = performance.now();
    const text = this.#text;
    let reply = null;
    if (this.element.isConnected && text.length <= MAX_CHARACTERS) {
      reply = await post("cluster/render", { text: text.toWellFormed() }, AbortSignal.timeout(TIMEOUT_MS)).catch(() => null);
    }
    this.#parsed = { text, nodes: reply?.nodes ?? null };
    this.#paint();
    return (performance.now() - began) / 1000;
  }

  #paint() {
    const { nodes } = this.#parsed;
    if (nodes && !this.#isRaw) {
      update(this.element, nodes.map(build));
      return;
    }
    const kind = this.#isRaw ? "as-typed raw" : "as-typed";
    update(this.element, this.#text && html("div", { class: kind, dir: directionOf(this.#text) }, this.#text));
  }
}
