// Polls the node, and hands what it says to each part of the page.

import { get } from "./api.js";
import { Busy } from "./busy.js";
import { Chat } from "./chat.js";
import { colourOf } from "./colours.js";
import { byId, offer, tone, update } from "./dom.js";
import { showEvents } from "./events.js";
import { showFigures } from "./figures.js";
import { count } from "./format.js";
import { showModels, startModels } from "./models.js";
import { showNodes } from "./nodes.js";
import { problemsOf, showNotices } from "./notices.js";
import { showRing } from "./ring.js";
import { startTheme } from "./theme.js";

const POLL_MS = 1000;
const MODELS_MS = 10_000; // listing them walks the node's disk

const [chat, busy] = [new Chat(), new Busy()];
let status = null;
let listing = { models: [], of: null, at: 0, pending: false };
let wake = () => {};

const labelOf = ({ model, replica }) => (replica ? `${model} (replica ${replica})` : model);

function showCluster() {
  const { nodes, deployments, adapters } = status;
  const self = nodes.find((node) => node.id === status.self);
  const alive = nodes.filter((node) => node.state === "alive");
  nodes.forEach((node) => colourOf(node.id));
  document.title = `Ringlet · ${self.name}`;
  update(byId("self"), `${self.name} · ${count(alive.length, "node")}`);

  offer(byId("shown"), deployments.map(labelOf));
  byId("shown").hidden = byId("shown").length < 2;
  const shown = deployments.find((each) => labelOf(each) === byId("shown").value);
  update(byId("reason"), shown?.stages.length && `${count(shown.layers, "layer")} at ${shown.precision}, ${shown.reason}`);
  showRing(shown, nodes);
  showNodes(status, shown);
  showFigures(shown, adapters);
  showNotices(problemsOf(status));
}

function showListing() {
  const { adapters } = status;
  // A model is ready if any of its replicas is.
  const deployments = [...status.deployments.filter((each) => each.state === "ready"), ...status.deployments];
  const baseOf = (name) => adapters.find((adapter) => adapter.name === name)?.model ?? name;
  const deploymentOf = (name) => deployments.find((each) => each.model === baseOf(name));
  const talkers = listing.models.filter((model) => !model.embeds).map((model) => model.model);
  const names = [...talkers, ...adapters.map((adapter) => adapter.name)];
  showModels(listing.models, deployments);
  chat.show(names, (name) => deploymentOf(name)?.state);
}

/** Beside the polling, since a node that is busy with downloads may be slow to answer this. */
async function refreshListing() {
  const of = JSON.stringify(status.deployments.map((each) => [each.model, each.state]));
  if (listing.pending || (of === listing.of && performance.now() - listing.at < MODELS_MS)) return;
  listing.pending = true;
  const reply = await get("cluster/models").catch(() => null);
  listing.pending = false;
  if (!reply) return;
  listing = { models: reply.models, of, at: performance.now() };
  showListing();
}

function showConnection(state) {
  update(byId("connection"), state);
  byId("connection").className = `badge ${tone(state)}`;
  document.body.classList.toggle("offline", state === "offline");
}

async function poll() {
  let events;
  try {
    [status, { events }] = await Promise.all([get("cluster/status"), get("cluster/events")]);
  } catch (error) {
    showConnection("offline");
    showNotices([`${error.message} The page keeps trying, and any other node serves the same one.`]);
    return;
  }
  busy.measure(status.deployments);
  showConnection("live");
  showCluster();
  showEvents(events);
  if (listing.at) showListing();
  refreshListing();
}

startTheme();
startModels(() => {
  listing.of = null;
  wake();
});
byId("shown").addEventListener("change", showCluster);
document.addEventListener("visibilitychange", () => wake());

for (;;) {
  if (!document.hidden) await poll().catch(reportError);
  await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
}
