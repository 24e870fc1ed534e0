// The list of nodes, in the order of the ring that is shown.

import { colourOf } from "./colours.js";
import { badge, byId, html, meter, prose, update } from "./dom.js";
import { bytes, layers, milliseconds, percent } from "./format.js";

const ALONE = "To add a machine, run `ringlet serve --key KEY` on it, with the key that `ringlet key` prints on this one.";

export function showNodes({ nodes }, deployment) {
  const stages = deployment?.stages ?? [];
  const rank = (node) => {
    const index = stages.findIndex((stage) => stage.members.some((member) => member.node_id === node.id));
    return index >= 0 ? index : stages.length + (node.state !== "alive");
  };
  const ordered = [...nodes].sort((one, other) => rank(one) - rank(other));
  const hint = nodes.length === 1 && html("li", { class: "hint quiet" }, prose(ALONE));
  update(byId("nodes"), ordered.map((node) => row(node, deployment)), hint);
}

function row(node, deployment) {
  // Each member of a group has the stage's layers, on a device of its own.
  const stages = (deployment?.stages ?? []).flatMap((stage) =>
    stage.members.filter((member) => member.node_id === node.id).map((member) => ({ ...stage, device: member.device })),
  );
  const isHead = stages[0]?.start === 0 && stages[0].node_id === node.id;
  const leftOut = deployment?.left_out.find((each) => each.node_id === node.id);
  return html(
    "li",
    { "data-key": node.id, class: `node ${node.state}`, style: colourOf(node.id) },
    html(
      "header",
      {},
      html("strong", { class: "clipped", title: `${node.name}, version ${node.version}` }, node.name),
      node.state === "alive" ? isHead && html("span", { class: "tag" }, "head") : badge(node.state),
      html("span", { class: "address quiet clipped", title: node.addresses.join(", ") }, node.addresses[0]),
    ),
    node.state === "alive" && node.devices.map((each) => device(each, stages.find((stage) => stage.device === each.name))),
    leftOut && html("p", { class: "quiet" }, `Not in this ring: ${leftOut.reason}`),
  );
}

function device({ name, kernels, memory_used: used, memory_budget: budget }, stage) {
  const facts = [
    stage && layers(stage),
    name === "cpu" ? `cpu, ${kernels}` : name,
    stage?.token_ms && `${milliseconds(stage.token_ms)} a token`,
  ];
  const work = stage && (stage.loaded < 1 ? ["Loaded", stage.loaded] : ["Busy", stage.busy]);
  return html(
    "div",
    { class: "device" },
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    gauge("Memory", budget && used / budget, `${bytes(used)} of ${bytes(budget)}`),
    work && gauge(...work, percent(work[1])),
  );
}

const gauge = (label, share, text) =>
  html("div", { class: "gauge" }, html("span", { class: "quiet" }, label), html("span", {}, text), meter(label, share));
