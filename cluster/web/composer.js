// The box in which a question is written, with its pictures.

import { isSlip, rest } from "./clicks.js";
import { byId, html, prose, update } from "./dom.js";
import { readPicture, thumbnail } from "./pictures.js";
import { directionOf } from "./tree.js";

const MAX_PICTURES = 8;

export class Composer {
  #pictures = [];
  #isAnswering = false;
  #whyNoPictures = "";

  constructor({ onSend, onStop }) {
    const send = () => {
      const question = byId("prompt").value;
      if (question.trim() || this.#pictures.length) onSend({ question, pictures: this.#pictures });
    };
    byId("send").addEventListener("click", (event) => {
      event.preventDefault();
      if (isSlip(event)) return;
      rest(byId("send"));
      if (this.#isAnswering) onStop();
      else send();
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#isAnswering) send();
    });
    byId("prompt").addEventListener("input", fitPrompt);
    this.#takePictures();
  }

  get isEmpty() {
    return !byId("prompt").value && !this.#pictures.length;
  }

  fill({ question, pictures }) {
    byId("prompt").value = question;
    fitPrompt();
    this.#setPictures(pictures);
  }

  setAnswering(isAnswering) {
    this.#isAnswering = isAnswering;
    byId("send").textContent = isAnswering ? "Stop" : "Send";
  }

  /** `reason` is empty if the chosen model can see. */
  refusePictures(reason) {
    if (reason !== this.#whyNoPictures && byId("chat-error").textContent === this.#whyNoPictures) this.complain("");
    this.#whyNoPictures = reason;
    byId("attach").title = reason || "Add a picture";
    byId("attach").classList.toggle("faint", Boolean(reason));
  }

  complain(text) {
    update(byId("chat-error"), text && prose(text));
  }

  #takePictures() {
    const card = byId("chat");
    byId("attach").addEventListener("click", () => {
      if (this.#whyNoPictures) this.complain(this.#whyNoPictures);
      else byId("picture-files").click();
    });
    byId("picture-files").addEventListener("change", ({ target }) => {
      this.#add([...target.files]);
      target.value = "";
    });
    byId("prompt").addEventListener("paste", (event) => {
      // Office programs copy a picture of the text beside the text.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#add([...files]);
    });
    card.addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      card.classList.add("dropping");
    });
    card.addEventListener("dragleave", () => card.classList.remove("dropping"));
    card.addEventListener("drop", (event) => {
      card.classList.remove("dropping");
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#add([...event.dataTransfer.files]);
    });
  }

  async #add(files) {
    this.complain(this.#whyNoPictures);
    if (this.#whyNoPictures) return;
    for (const file of files) {
      const picture = await readPicture(file).catch(() => null);
      if (!picture) this.complain(`The file ${file.name} is not a picture that this browser can read.`);
      else if (this.#pictures.length >= MAX_PICTURES) this.complain(`A message takes up to ${MAX_PICTURES} pictures.`);
      else this.#setPictures([...this.#pictures, picture]);
    }
  }

  #setPictures(pictures) {
    this.#pictures = pictures;
    const item = (picture, index) => {
      const remove = html("button", { type: "button", "aria-label": `Remove picture ${index + 1}` }, "×");
      remove.addEventListener("click", (event) => {
        if (isSlip(event)) return;
        this.#setPictures(pictures.toSpliced(index, 1));
        byId("prompt").focus();
      });
      return html("li", {}, thumbnail(picture, index), remove);
    };
    byId("attached").replaceChildren(...pictures.map(item));
  }
}

function fitPrompt() {
  const box = byId("prompt");
  box.dir = directionOf(box.value);
  box.style.height = "auto";
  if (box.value) box.style.height = `${box.scrollHeight}px`;
}
