// Polls the node, and hands what it says to each part of the page.

import { get } from "./api.js";
import { Busy } from "./busy.js";
import { Chat } from "./chat.js";
import { ClusterCard } from "./cluster.js";
import { colourOf } from "./colours.js";
import { byId, tone, update } from "./dom.js";
import { showEvents } from "./events.js";
import { count } from "./format.js";
import { startLoadForm } from "./load-form.js";
import { Manager } from "./manager.js";
import { showModels, startModels } from "./models.js";
import { problemsOf, showNotices } from "./notices.js";
import { deploymentOf, loadedShare, phaseOf, Phases } from "./phases.js";
import { startTheme } from "./theme.js";
import { Welcome } from "./welcome.js";

const POLL_MS = 1000;
const MODELS_MS = 10_000; // listing them walks the node's disk

const busy = new Busy();
const phases = new Phases();
const card = new ClusterCard();
const chat = new Chat((model) => card.pick(model));
const manager = new Manager({ refresh, choose: (model) => chat.choose(model) });
const welcome = new Welcome(manager);

let status = null;
let listing = null;
let listed = { of: null, at: 0 };
let isListing = false;
let changes = 0; // that this page has asked for
let wake = () => {};

function refresh() {
  changes += 1;
  wake();
}

function talker(name, model) {
  const deployment = deploymentOf(model.model, status.deployments);
  return {
    name,
    state: phaseOf(model, status.deployments),
    why: deployment?.why,
    loaded: deployment ? loadedShare(deployment) : 0,
    vision: model.vision,
  };
}

/** The models and adapters that this caller can chat with. */
function talkers() {
  const models = listing.models.filter((model) => !model.embeds && model.usable);
  const adaptersOf = (model) => status.adapters.filter((adapter) => adapter.model === model.model);
  return models.flatMap((model) => [talker(model.model, model), ...adaptersOf(model).map(({ name }) => talker(name, model))]);
}

function show() {
  const { nodes, deployments } = status;
  const self = nodes.find((node) => node.id === status.self);
  const alive = nodes.filter((node) => node.state === "alive");
  nodes.forEach((node) => colourOf(node.id));
  document.title = `Ringlet · ${self.name}`;
  update(byId("self"), `${self.name} · ${count(alive.length, "node")}`);

  if (listing) {
    showModels(listing, deployments);
    chat.show(talkers());
    welcome.show(status, listing);
    byId("chat").hidden = !chat.isOfUse && !deployments.length;
  }
  card.show(status, chat.model);
  document.querySelector("main").hidden = !listing && !deployments.length;
}

/** Beside the polling, since a node that is busy with downloads may be slow to answer this. */
async function refreshListing() {
  const of = JSON.stringify([changes, status.deployments.map((each) => [each.model, each.state])]);
  if (isListing || (of === listed.of && performance.now() - listed.at < MODELS_MS)) return;
  isListing = true;
  const reply = await get("cluster/models").catch(() => null);
  isListing = false;
  if (!reply) return;
  listing = reply;
  listed = { of, at: performance.now() };
  show();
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
  phases.name(status);
  showConnection("live");
  showNotices(problemsOf(status));
  showEvents(events);
  show();
  manager.notice(status.deployments);
  refreshListing();
}

startTheme();
startModels(manager);
startLoadForm(manager);
document.addEventListener("visibilitychange", () => wake());

for (;;) {
  if (!document.hidden) await poll().catch(reportError);
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, POLL_MS);
  });
}
