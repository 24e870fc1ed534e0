// The list of nodes, in the order of the ring that is shown.

import { colourOf } from "./colours.js";
import { badge, byId, html, meter, prose, update } from "./dom.js";
import { bytes, dotted, layers, milliseconds, percent } from "./format.js";

const ALONE = "To add a machine, run `ringlet serve --key KEY` on it, with the key that `ringlet key` prints on this one.";

/** What each device does for a deployment, in ring order. Each member of a group has all of its stage's layers. */
const partsOf = (deployment) =>
  (deployment?.stages ?? []).flatMap((stage) => stage.members.map((member, index) => ({ ...stage, ...member, share: stage.shares[index] })));

/** `replicas` are all the deployments of the model that is shown. */
export function showNodes(nodes, deployment, replicas) {
  const parts = [deployment, ...replicas].flatMap(partsOf);
  const rank = (node) => {
    const index = parts.findIndex((part) => part.node_id === node.id);
    return index >= 0 ? index : parts.length + (node.state === "alive" ? 0 : 1);
  };
  const ordered = nodes.toSorted((one, other) => rank(one) - rank(other));
  const hint = nodes.length === 1 && html("li", { class: "hint quiet" }, prose(ALONE));
  update(byId("nodes"), ordered.map((node) => row(node, deployment, replicas)), hint);
}

function row(node, deployment, replicas) {
  const isOwn = (part) => part.node_id === node.id;
  const served = replicas.find((each) => partsOf(each).some(isOwn));
  const parts = partsOf(served).filter(isOwn);
  const leftOut = !served && deployment?.left_out.find(isOwn);
  const isAlive = node.state === "alive";
  const tags = [served?.stages[0].node_id === node.id && "head", served && replicas.length > 1 && `replica ${served.replica}`];
  return html(
    "li",
    { "data-key": node.id, class: `node ${node.state}`, style: colourOf(node.id) },
    html(
      "header",
      {},
      html("strong", { class: "clipped", title: `${node.name}, version ${node.version}` }, node.name),
      isAlive ? tags.filter(Boolean).map((tag) => html("span", { class: "tag" }, tag)) : badge(node.state),
      isAlive && node.draining && badge("draining"),
      html("span", { class: "address quiet clipped", title: node.addresses.join(", ") }, node.addresses[0]),
    ),
    isAlive && node.devices.map((each) => device(each, parts.find((part) => part.device === each.name))),
    leftOut && html("p", { class: "quiet" }, `Not in this ring: ${leftOut.reason}`),
  );
}

function device({ name, backend, kernels, memory_used: used, memory_budget: budget }, part) {
  const engine = [...new Set([backend, kernels])].filter(Boolean).join(" ");
  const isMember = part?.members.length > 1;
  const facts = dotted(part && layers(part), engine ? `${name}, ${engine}` : name, part?.token_ms && `${milliseconds(part.token_ms)}/token`);
  const work = part && (part.loaded < 1 ? ["Loaded", part.loaded] : ["Busy", part.busy]);
  return html(
    "div",
    { class: "device" },
    html("p", { class: "quiet" }, facts),
    gauge("Memory", budget && used / budget, `${bytes(used)} of ${bytes(budget)}`),
    work && gauge(...work, percent(work[1])),
    isMember && html("p", { class: "quiet" }, `Holds ${percent(part.share)} of each layer, in a group of ${part.members.length}`),
  );
}

const gauge = (label, share, text) =>
  html("div", { class: "gauge" }, html("span", { class: "quiet" }, label), html("span", {}, text), meter(label, share));
