// The cluster's models, and loading and unloading them.

import { post } from "./api.js";
import { badge, byId, html, meter, prose, update } from "./dom.js";
import { bytes, distinct, percent } from "./format.js";

const NONE_YET = "There are none yet. `HuggingFaceTB/SmolLM2-360M-Instruct` is a small one to start with.";

/** `refresh` asks for the cluster's state again. */
export function startModels(refresh) {
  let latest = 0;

  /** A load answers only once the model is ready, so several may be under way. The latest speaks. */
  async function act(action, model) {
    const turn = ++latest;
    say(action === "load" ? `Loading ${model}…` : "", "quiet");
    refresh();
    try {
      await post(`cluster/${action}`, { model });
      if (turn === latest) say("", "");
      return true;
    } catch (error) {
      say(error.message, "error");
      return false;
    } finally {
      refresh();
    }
  }

  byId("model-list").addEventListener("click", ({ target }) => {
    if (target.dataset.action) act(target.dataset.action, target.closest("li").dataset.key);
  });
  byId("load").addEventListener("submit", async (event) => {
    event.preventDefault();
    const [typed, precision] = [byId("load-name").value, byId("load-precision").value];
    const name = precision ? `${typed.trim().replace(/:(q4|q8|bf16|f32)$/i, "")}:${precision}` : typed.trim();
    if ((await act("load", name)) && byId("load-name").value === typed) byId("load").reset();
  });
}

function say(text, kind) {
  byId("load-result").className = kind;
  update(byId("load-result"), prose(text));
}

export function showModels(models, deployments) {
  const names = models.map((model) => model.model);
  const rows = models.map((model) => row(model, names, deployments.find((each) => each.model === model.model)));
  update(byId("model-list"), rows.length ? rows : html("li", { class: "quiet" }, prose(NONE_YET)));
}

/** The share of a deployment's layers that have been fetched and loaded. */
export const loadedShare = ({ stages, layers }) =>
  stages.reduce((sum, stage) => sum + stage.loaded * (stage.end - stage.start), 0) / layers;

function row(model, names, deployment) {
  const state = deployment?.state ?? "unloaded";
  const [action, label] = deployment ? ["unload", "Unload"] : ["load", "Load"];
  const facts = [
    model.precision,
    model.reranks ? "reranking" : model.embeds ? "embeddings" : model.context && state !== "loading" && `context ${model.context.toLocaleString("en")}`,
    state === "loading" ? `${percent(loadedShare(deployment))} loaded` : model.stored_bytes && `${bytes(model.stored_bytes)} here`,
  ];
  return html(
    "li",
    { "data-key": model.model },
    html("strong", { title: model.model }, distinct(model.model, names)),
    html("button", { type: "button", "data-action": action, "aria-label": `${label} ${model.model}` }, label),
    html("p", { class: "quiet" }, badge(state), facts.filter(Boolean).join(" · ")),
    state === "loading" && meter("Loaded", loadedShare(deployment)),
    (state === "waiting" || state === "standby") && html("p", { class: "wide quiet" }, prose(deployment.reason)),
  );
}
