// One answer as it arrives from the node.

import { stream } from "./api.js";
import { count, dotted, speed } from "./format.js";

const PAUSE_MS = 1000; // a longer silence is a pause

export class Answer {
  #model;
  #text = "";
  #reasoning = "";
  #tokens = 0; // chunks, until the usage says better
  #sent = performance.now();
  #first = null;
  #last = null;
  #ending = "cut off"; // which is so if the page closes before the answer ends
  #error = "";
  #aborter = new AbortController();

  constructor(model) {
    this.#model = model;
  }

  /** What a conversation keeps of it. */
  get record() {
    return {
      model: this.#model,
      text: this.#text,
      reasoning: this.#reasoning,
      figures: this.#figures(),
      ending: this.#ending,
      error: this.#error,
    };
  }

  /** Resolves when the answer has ended, in whatever way. */
  async read(request, onChange) {
    let ending = "";
    try {
      for await (const { choices, usage } of stream("v1/chat/completions", { ...request, model: this.#model }, this.#aborter.signal)) {
        if (choices[0]) this.#add(choices[0].delta);
        if (choices[0]?.finish_reason === "length") ending = "reached the limit";
        this.#tokens = usage?.completion_tokens ?? this.#tokens;
        onChange();
      }
    } catch (error) {
      if (this.#aborter.signal.aborted) ending = "stopped";
      else this.#error = error.message;
    }
    this.#ending = ending;
  }

  stop() {
    this.#aborter.abort();
  }

  /** What to say while it is being written. `state` is its model's, which explains a silence. */
  progress(state) {
    if (state === "unloading") return "the model unloads when this answer ends";
    if (this.#first === null) return state === "ready" ? "reading the prompt…" : "waiting for the model…";
    return state !== "ready" && performance.now() - this.#last > PAUSE_MS ? "paused while the ring recovers…" : "";
  }

  #add(delta) {
    const content = delta.content ?? "";
    const reasoning = delta.reasoning_content ?? delta.reasoning ?? "";
    if (!content && !reasoning) return;
    this.#text += content;
    this.#reasoning += reasoning;
    this.#tokens += 1;
    this.#last = performance.now();
    this.#first ??= this.#last;
  }

  #figures() {
    if (this.#first === null) return "";
    const seconds = (this.#last - this.#first) / 1000;
    return dotted(
      count(this.#tokens, "token"),
      seconds > 0.05 && speed((this.#tokens - 1) / seconds),
      `first in ${((this.#first - this.#sent) / 1000).toFixed(2)} s`,
    );
  }
}
