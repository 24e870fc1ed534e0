// One answer: what has arrived of it, how fast, and how it looks.

import { stream } from "./api.js";
import { html, prose, update } from "./dom.js";
import { count, short } from "./format.js";
import { markdown } from "./markdown.js";

const PAUSE_MS = 1000; // a longer silence is a pause

export class Answer {
  text = "";
  #reasoning = "";
  #tokens = 0; // chunks, until the usage says better
  #sent = performance.now();
  #first = null;
  #last = null;
  #ending = null; // once it has ended: what to say of that
  #error = "";
  #aborter = new AbortController();
  #thought = html("div");
  #thinking = html("details", { class: "reasoning", hidden: true }, html("summary", {}, "Reasoning"), this.#thought);
  #body = html("div", { class: "markdown" });
  #footer = html("footer");
  element = html("article", { class: "answer", "aria-busy": "true" }, this.#thinking, this.#body, this.#footer);

  /** Resolves when the answer has ended, in whatever way. */
  async read(request, onChange) {
    let ending = "";
    try {
      for await (const { choices, usage } of stream("v1/chat/completions", request, this.#aborter.signal)) {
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

  #add(delta) {
    const [content, reasoning] = [delta.content ?? "", delta.reasoning_content ?? delta.reasoning ?? ""];
    if (!content && !reasoning) return;
    // The reasoning is open while it is all there is to read. After that it is the user's to open.
    if (content ? !this.text : !this.#reasoning) this.#thinking.open = !content;
    this.text += content;
    this.#reasoning += reasoning;
    this.#tokens += 1;
    this.#last = performance.now();
    this.#first ??= this.#last;
  }

  /** `state` is that of the model's deployment, which explains a silence. */
  paint(state) {
    this.element.setAttribute("aria-busy", this.#ending === null);
    this.#thinking.hidden = !this.#reasoning.trim();
    update(this.#thought, this.#reasoning.trim());
    update(this.#body, markdown(this.text));
    update(
      this.#footer,
      this.#error && html("p", { class: "error", role: "alert" }, prose(this.#error)),
      html("p", { class: "quiet" }, [...this.#figures(), this.#ending ?? this.#silence(state)].filter(Boolean).join(" · ")),
    );
  }

  #figures() {
    if (this.#first === null) return [];
    const seconds = (this.#last - this.#first) / 1000;
    return [
      count(this.#tokens, "token"),
      seconds > 0.05 && `${short((this.#tokens - 1) / seconds)} tokens/s`,
      `first in ${((this.#first - this.#sent) / 1000).toFixed(2)} s`,
    ];
  }

  #silence(state) {
    if (this.#first === null) return state === "ready" ? "Reading the prompt…" : "Waiting for the model…";
    return state !== "ready" && performance.now() - this.#last > PAUSE_MS && "paused while the ring recovers…";
  }
}
