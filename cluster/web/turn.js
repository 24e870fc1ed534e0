// How one question and its answer look, and the buttons under them.

import { isSlip } from "./clicks.js";
import { copy } from "./clipboard.js";
import { html, prose, update } from "./dom.js";
import { count, dotted, stem } from "./format.js";
import { Markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";
import { directionOf } from "./tree.js";

const button = (action, label, attributes) => html("button", { type: "button", class: "plain", "data-action": action, ...attributes }, label);

const question = ({ question: text, pictures, lostPictures }) =>
  html(
    "article",
    { class: "question" },
    pictures.length > 0 && html("div", { class: "pictures" }, pictures.map(thumbnail)),
    lostPictures > 0 && html("p", { class: "quiet" }, `The browser had no room to keep ${count(lostPictures, "picture")}.`),
    text && html("p", { dir: directionOf(text) }, text),
  );

export class TurnView {
  #text = "";
  #hasThought = false;
  #markdown = new Markdown();
  #thought = html("div");
  #thinking = html("details", { class: "reasoning", hidden: true }, html("summary", {}, "Reasoning"), this.#thought);
  #error = html("p", { class: "error", role: "alert" });
  #facts = html("p", { class: "quiet" });
  #raw = button("raw", "Raw", { "aria-pressed": "false", title: "Show the answer as the model wrote it" });
  #actions = html(
    "div",
    { class: "actions" },
    button("copy", "Copy"),
    this.#raw,
    button("retry", "Retry", { title: "Ask again, with the model that is chosen now" }),
  );
  #answer = html(
    "article",
    { class: "answer" },
    this.#thinking,
    this.#markdown.element,
    this.#error,
    html("footer", {}, this.#facts, this.#actions),
  );

  constructor(turn, onRetry) {
    this.element = html("div", { class: "turn" }, question(turn), this.#answer);
    this.#answer.addEventListener("click", (event) => {
      const { target } = event;
      const { action } = target.dataset;
      if (action === "copy") copy(this.#text, target);
      if (action === "copy-code") copy(target.closest(".code").querySelector("pre").textContent, target);
      if (action === "raw") this.#toggleRaw();
      if (action === "retry" && !isSlip(event)) onRetry();
    });
  }

  /** `progress` is given while the answer is being written, and may be empty. */
  show({ model, text, reasoning, figures, ending, error }, progress = null) {
    const isBusy = progress !== null;
    const thought = reasoning.trim();
    // The reasoning is open while it is all there is to read. After that it is the user's to open.
    if (text && !this.#text) this.#thinking.open = false;
    else if (!text && thought && !this.#hasThought) this.#thinking.open = true;
    this.#text = text;
    this.#hasThought = Boolean(thought);

    this.#answer.setAttribute("aria-busy", isBusy);
    this.#thinking.hidden = !thought;
    this.#thought.dir = directionOf(thought);
    update(this.#thought, thought);
    this.#markdown.show(text);
    update(this.#error, error && prose(error));
    const rest = dotted(figures, progress ?? ending);
    update(this.#facts, html("span", { class: "author", title: model }, stem(model)), rest && ` · ${rest}`);
  }

  #toggleRaw() {
    const isRaw = this.#raw.ariaPressed !== "true";
    this.#raw.ariaPressed = String(isRaw);
    this.#markdown.showRaw(isRaw);
  }
}
