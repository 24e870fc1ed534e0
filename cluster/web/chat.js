// The conversation that is open, and the answer that is being written in it.

import { Answer } from "./answer.js";
import { Composer } from "./composer.js";
import { idOfKey, listConversations, loadConversation, newConversation, saveConversation } from "./conversations.js";
import { byId, offer, update } from "./dom.js";
import { followEnd } from "./follow.js";
import { percent, stem } from "./format.js";
import { showHistory, startHistory } from "./history.js";
import { checkSettings, requestFor, showPanel, startSettings } from "./settings.js";
import { recall, remember } from "./stored.js";
import { TurnView } from "./turn.js";

const LEAST_PAINT_MS = 40;
const MOST_PAINT_MS = 1000;

export class Chat {
  #composer = new Composer({ onSend: (draft) => this.#ask(draft), onStop: () => this.#writing?.answer.stop() });
  #goToEnd = followEnd(byId("messages"));
  #conversation;
  #hadConversations = listConversations().readable.length > 0;
  #writing = null; // the answer that is under way, with its turn and its view
  #models = [];
  #wanted = recall("model"); // the user's choice, which may not be on offer yet
  #onChoice;
  #isPaintDue = false;
  #paintMs = 0;

  /** `onChoice` is called when a model is chosen, and when one is asked. */
  constructor(onChoice) {
    this.#onChoice = onChoice;
    startSettings();
    startHistory({ onOpen: (id) => this.#openSaved(id), onDeleted: (ids) => this.#forget(ids) });
    byId("show-history").addEventListener("click", () => showHistory(this.#conversation.id));
    byId("chat-model").addEventListener("change", ({ target }) => this.choose(target.value));
    byId("new-chat").addEventListener("click", () => {
      showPanel(null);
      this.#open(newConversation());
      byId("prompt").focus();
    });
    document.addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && !document.querySelector("dialog[open]")) this.#writing?.answer.stop();
    });
    // A phone may end a hidden page without any further event.
    document.addEventListener("visibilitychange", () => this.#writing && this.#save());
    addEventListener("pagehide", () => this.#writing && this.#save());
    addEventListener("storage", ({ key }) => this.#hearOfOtherTab(idOfKey(key)));

    const lastOpen = recall("open");
    this.#open((lastOpen ? loadConversation(lastOpen) : listConversations().readable[0]) ?? newConversation());
  }

  get model() {
    return byId("chat-model").value;
  }

  /** Whether there is a model to talk to, or a conversation to read. */
  get isOfUse() {
    return this.#models.length > 0 || this.#conversation.turns.length > 0 || this.#hadConversations;
  }

  /** `models` are those that can be chatted with, each with a `name`, `state`, `why`, `loaded` and `vision`. */
  show(models) {
    this.#models = models;
    this.#offer();
    this.#paintSoon();
  }

  choose(name) {
    this.#wanted = name;
    remember("model", name, true);
    this.#offer();
    this.#onChoice(name);
  }

  #offer() {
    const names = this.#models.map(({ name }) => name);
    const running = this.#models.find(({ state }) => state !== "unloaded");
    const shown = [this.#wanted, this.model, running?.name].find((name) => names.includes(name));
    offer(byId("chat-model"), names, shown);
    byId("chat-model").hidden = !names.length;
    const chosen = this.#models.find(({ name }) => name === this.model);
    byId("messages").dataset.empty = invitation(chosen);
    this.#composer.refusePictures(chosen && !chosen.vision ? `The model ${stem(chosen.name)} can't see pictures.` : "");
  }

  #open(conversation) {
    if (this.#writing) {
      this.#writing.answer.stop();
      this.#endWriting({ ...this.#writing.answer.record, ending: "stopped" });
    }
    this.#conversation = conversation;
    remember("open", conversation.id, false);
    this.#composer.complain("");
    update(byId("chat-unsaved"));
    byId("messages").replaceChildren();
    for (const turn of conversation.turns) this.#append(turn).show(turn.answer);
    this.#goToEnd();
  }

  #openSaved(id) {
    showPanel(null);
    byId("prompt").focus();
    const conversation = id !== this.#conversation.id && loadConversation(id);
    if (!conversation) return;
    this.#open(conversation);
    const { model } = conversation.turns.at(-1).answer;
    if (this.#models.some(({ name }) => name === model)) this.choose(model);
  }

  #forget(ids) {
    if (ids.includes(this.#conversation.id)) {
      this.#conversation.turns = []; // or else an answer that ends now would save it again
      this.#open(newConversation());
    } else if (byId("chat-unsaved").textContent) {
      this.#save();
    }
    showHistory(this.#conversation.id);
  }

  #hearOfOtherTab(id) {
    if (!id) return;
    if (id === this.#conversation.id && !this.#writing) this.#open(loadConversation(id) ?? newConversation());
    showHistory(this.#conversation.id);
  }

  #append(turn) {
    const view = new TurnView(turn, () => this.#retry(turn, view));
    byId("messages").append(view.element);
    return view;
  }

  #mayAsk() {
    if (this.#writing) return false;
    this.#composer.complain(this.model ? "" : "There is no model to ask yet.");
    return Boolean(this.model) && checkSettings();
  }

  async #ask(draft) {
    if (!this.#mayAsk()) return;
    const turn = { ...draft };
    const view = this.#append(turn);
    this.#conversation.turns.push(turn);
    this.#composer.fill({ question: "", pictures: [] });
    await this.#answer(turn, view, () => {
      if (!this.#composer.isEmpty) return; // the box has the next question, so this one stays, to be retried
      this.#conversation.turns.pop();
      view.element.remove();
      this.#composer.fill(draft);
    });
  }

  async #retry(turn, view) {
    if (!this.#mayAsk()) return;
    const before = turn.answer;
    await this.#answer(turn, view, () => {
      turn.answer = before;
      view.show(before);
    });
  }

  /** Writes the answer of the last turn. If it is refused or stopped before its first token, `takeBack` is called. */
  async #answer(turn, view, takeBack) {
    const answer = new Answer(this.model);
    const writing = { answer, turn, view };
    this.#writing = writing;
    this.#composer.setAnswering(true);
    this.#onChoice(this.model);
    this.#save();
    this.#paint();
    this.#goToEnd();

    await answer.read(requestFor(this.#conversation.turns), () => this.#paintSoon());

    if (this.#writing !== writing) return; // another conversation has been opened
    const { record } = answer;
    this.#endWriting(record);
    if (record.text || record.reasoning || !(record.error || record.ending === "stopped")) return;
    takeBack();
    if (turn.answer !== record || !view.element.isConnected) this.#composer.complain(record.error);
    this.#save();
  }

  #endWriting(record) {
    const { turn, view } = this.#writing;
    this.#writing = null;
    this.#composer.setAnswering(false);
    turn.answer = record;
    view.show(record);
    this.#save();
  }

  #save() {
    if (this.#writing) this.#writing.turn.answer = this.#writing.answer.record;
    this.#conversation.updated = Date.now();
    update(byId("chat-unsaved"), saveConversation(this.#conversation));
    showHistory(this.#conversation.id);
  }

  /** The browser may share its cores with the node, so painting gets a tenth of one at most. */
  #paintSoon() {
    if (this.#isPaintDue) return;
    this.#isPaintDue = true;
    const delay = Math.min(MOST_PAINT_MS, Math.max(LEAST_PAINT_MS, 10 * this.#paintMs));
    setTimeout(() => {
      this.#isPaintDue = false;
      if (this.#writing) this.#paint();
    }, delay);
  }

  #paint() {
    const began = performance.now();
    const { answer, view } = this.#writing;
    const { record } = answer;
    view.show(record, answer.progress(this.#models.find(({ name }) => name === record.model)?.state));
    this.#paintMs = performance.now() - began;
  }
}

function invitation(model) {
  if (!model) return "There is no model to chat with.";
  if (model.state === "ready") return "Ask something, and watch it go round the ring.";
  if (model.state === "unloaded") return "This model is unloaded. A question loads it again.";
  if (["failed", "too large", "waiting"].includes(model.state)) return `This model can't run now.\n\n${model.why}`;
  if (model.state === "loading") return `${percent(model.loaded)} loaded\n\nAsk now, and the answer starts when the model is ready.`;
  return "Ask now, and the answer starts when the model is ready.";
}
