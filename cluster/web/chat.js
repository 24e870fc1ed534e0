// The conversation, and the form that adds to it.

import { Answer } from "./answer.js";
import { byId, html, offer } from "./dom.js";

const FOLLOW_PIXELS = 24;

export class Chat {
  #history = [];
  #answer = null; // the one being written
  #painting = false;
  #paintMs = 0;
  #following = true;
  #scrolledTo = 0;
  #stateOf = () => "";

  constructor() {
    byId("compose").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#answer) this.#answer.stop();
      else if (byId("prompt").value.trim()) this.#ask(byId("prompt").value);
    });
    byId("compose").addEventListener("invalid", () => showSettings(true), true);
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#answer) byId("compose").requestSubmit();
    });
    byId("prompt").addEventListener("input", fitPrompt);
    byId("show-settings").addEventListener("click", () => showSettings(byId("settings").hidden));
    byId("new-chat").addEventListener("click", () => this.#clear());
    // Only scrolling up lets go of the answer's end: the text also moves when the window changes size.
    byId("messages").addEventListener("scroll", ({ target: log }) => {
      if (log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS) this.#following = true;
      else if (log.scrollTop < this.#scrolledTo) this.#following = false;
      this.#scrolledTo = log.scrollTop;
    });
    document.addEventListener("keydown", (event) => event.key === "Escape" && this.#answer?.stop());
  }

  /** `names` are those that can be chatted with. `stateOf` gives the state of the deployment behind one. */
  show(names, stateOf) {
    offer(byId("chat-model"), names);
    byId("chat-model").hidden = !names.length;
    byId("messages").dataset.empty = names.length ? "Ask something, and watch it go round the ring." : "Load a model to chat with it.";
    this.#stateOf = stateOf;
    this.#paintSoon();
  }

  #clear() {
    this.#answer?.stop();
    this.#history = [];
    byId("messages").replaceChildren();
    byId("prompt").focus();
  }

  async #ask(content) {
    const [history, question, answer] = [this.#history, { role: "user", content }, new Answer()];
    this.#setAnswer(answer);
    setPrompt("");
    byId("messages").append(html("article", { class: "question" }, content), answer.element);
    this.#following = true;
    this.#paint(answer);

    await answer.read(requestFor([...history, question]), () => this.#paintSoon());

    this.#setAnswer(null);
    this.#paint(answer);
    // Many templates insist that turns alternate, so a question without an answer goes back to the box.
    if (answer.text) history.push(question, { role: "assistant", content: answer.text });
    else if (history === this.#history && !byId("prompt").value) setPrompt(content);
  }

  #setAnswer(answer) {
    this.#answer = answer;
    byId("send").textContent = answer ? "Stop" : "Send";
    byId("send").formNoValidate = Boolean(answer);
  }

  /** The browser may share its cores with the node, so painting gets a tenth of one at most. */
  #paintSoon() {
    if (this.#painting) return;
    this.#painting = true;
    setTimeout(() => {
      this.#painting = false;
      if (this.#answer) this.#paint(this.#answer);
    }, Math.min(1000, Math.max(40, 10 * this.#paintMs)));
  }

  #paint(answer) {
    const [began, log] = [performance.now(), byId("messages")];
    answer.paint(this.#stateOf(byId("chat-model").value));
    if (this.#following) log.scrollTop = log.scrollHeight;
    this.#paintMs = performance.now() - began;
  }
}

function requestFor(turns) {
  const system = byId("system").value.trim();
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    model: byId("chat-model").value,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
  };
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("show-settings").setAttribute("aria-expanded", shown);
}

function setPrompt(text) {
  byId("prompt").value = text;
  fitPrompt();
}

function fitPrompt() {
  const box = byId("prompt");
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}
