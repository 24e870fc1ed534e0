// The form that loads any model, or shows what the planner would make of it.

import { post } from "./api.js";
import { byId, html, prose, update } from "./dom.js";
import { bytes, count, dotted, speed, withoutByteCounts } from "./format.js";

let latest = 0;
let refusal = ""; // the message under the form, if it is an error

/** Takes away an error that a row in the list of models now explains, and goes on explaining. */
export function dropExplained(deployments) {
  if (!refusal || !deployments.some(({ why, reason }) => why && reason === refusal)) return;
  refusal = "";
  update(byId("load-result"));
}

/** Says under the form how `work` is going. Several may be under way, and of those that succeed the latest speaks. */
export async function report(waiting, work) {
  const turn = ++latest;
  refusal = "";
  update(byId("load-result"), waiting && html("p", { class: "quiet" }, waiting));
  try {
    const shown = await work();
    if (turn === latest) update(byId("load-result"), shown);
  } catch (error) {
    refusal = error.message;
    update(byId("load-result"), html("p", { class: "error" }, prose(withoutByteCounts(refusal))));
    byId("load-result").scrollIntoView({ block: "nearest" });
  }
}

function request() {
  const name = byId("load-name").value.trim();
  const precision = byId("load-precision").value;
  const model = precision ? `${name.replace(/:(q4|q8|bf16|f32)$/i, "")}:${precision}` : name;
  return { model, context: byId("load-context").valueAsNumber || undefined };
}

function optionRow({ precision, context, stages, memory, available, offloaded, unloads, predicted_tokens_per_second: predicted }) {
  const verdict = stages.length
    ? dotted(
        predicted && speed(predicted),
        `${bytes(memory)} on ${count(new Set(stages.map((stage) => stage.node)).size, "node")}`,
        `context ${context.toLocaleString("en")}`,
        offloaded && "experts on disk",
        unloads.length && `unloads ${unloads.join(", ")}`,
      )
    : `needs ${bytes(memory)}, and there is ${bytes(available)}`;
  return [html("dt", {}, precision), html("dd", { class: stages.length ? "quiet" : "error" }, verdict)];
}

async function offerNames() {
  const reply = await post("cluster/search", {}).catch(() => null);
  const option = ({ model, note, source }) => html("option", { value: model }, note.split(":")[0] || `from ${source}`);
  update(byId("known-names"), reply?.models.map(option));
}

export function startLoadForm(manager) {
  const form = byId("load");
  byId("load-name").addEventListener("focus", offerNames, { once: true });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const asked = request();
    report(`Loading ${asked.model}…`, async () => {
      await manager.load(asked);
      if (request().model === asked.model) form.reset();
    });
  });
  byId("load-preview").addEventListener("click", () => {
    if (!form.reportValidity()) return;
    report("Planning…", async () => {
      const { options } = await post("cluster/load", { ...request(), dry_run: true });
      return html("dl", {}, options.map(optionRow));
    });
  });
}
