// The picture of one deployment. Each layer is a block in its node's colour, clockwise from the head at the top.

import { colourOf } from "./colours.js";
import { byId, svg, update } from "./dom.js";
import { clip, count, layers, milliseconds, percent, short, stem } from "./format.js";
import { loadedShare } from "./models.js";

// Radii and widths are in the units of the SVG's view box, angles in degrees clockwise from the top.
const RADIUS = { busy: 120, layers: 148, labels: 183 };
const LAYER_WIDTH = 32;
const LINK_DEGREES = 20;
const LETTER_WIDTH = 9;
const MAX_LABELLED_LINKS = 10;

const lengthOf = (degrees, radius) => (degrees * Math.PI * radius) / 180;

function arc(radius, from, to) {
  const point = (degrees) => [Math.sin, (angle) => -Math.cos(angle)].map((f) => (radius * f((degrees * Math.PI) / 180)).toFixed(2));
  return `M${point(from)} A${radius},${radius} 0 ${+(Math.abs(to - from) > 180)} ${+(to > from)} ${point(to)}`;
}

/** Text along the outside of the ring. In the lower half it runs the other way, to stay upright. */
function label(id, kind, middle, text) {
  const turn = middle > 100 && middle < 260 ? -85 : 85;
  return [
    svg("path", { id, d: arc(RADIUS.labels + (turn > 0 ? -5 : 5), middle - turn, middle + turn) }),
    svg("text", { class: kind }, svg("textPath", { href: `#${id}`, startOffset: "50%" }, text)),
  ];
}

function stageArc(stage, index, from, to) {
  const blocks = stage.end - stage.start;
  const step = (to - from) / blocks;
  const space = Math.min(0.6, step / 8);
  const block = (_, layer) =>
    svg("path", {
      class: layer + 1 <= stage.loaded * blocks + 1e-6 ? "layer" : "layer pending",
      "stroke-width": LAYER_WIDTH,
      d: arc(RADIUS.layers, from + layer * step + space, from + (layer + 1) * step - space),
    });
  const letters = Math.min(28, Math.floor(lengthOf(to - from - 10, RADIUS.labels) / LETTER_WIDTH));
  const track = { d: arc(RADIUS.busy, from + 1.5, to - 1.5), pathLength: 1 };
  return svg(
    "g",
    { class: "stage", style: colourOf(stage.node_id) },
    svg("title", {}, `${stage.node}, ${stage.device}: ${layers(stage)}, ${percent(stage.busy)} busy`),
    Array.from({ length: blocks }, block),
    svg("path", { class: "track", ...track }),
    svg("path", { class: "share", ...track, style: `stroke-dashoffset: ${(1 - stage.busy).toFixed(3)}` }),
    letters > 1 && label(`stage-${index}`, "name", (from + to) / 2, clip(stage.node, letters)),
  );
}

function linkArrow(index, middle, degrees, roundTrip) {
  const scale = Math.min(1, degrees / 10);
  return svg(
    "g",
    { class: "link" },
    svg("path", { class: "arrow", d: "M-9,0H9M3,-6L9,0L3,6", transform: `rotate(${middle}) translate(0,${-RADIUS.layers}) scale(${scale})` }),
    roundTrip != null && [
      svg("title", {}, `Round trip: ${milliseconds(roundTrip)}`),
      label(`link-${index}`, "delay", middle % 360, milliseconds(roundTrip)),
    ],
  );
}

function arcs({ stages, layers }, nodes) {
  const gap = Math.min(LINK_DEGREES, 100 / stages.length);
  const perLayer = (360 - gap * stages.length) / layers;
  return stages.map((stage, index) => {
    const [from, to] = [stage.start, stage.end].map((layer) => gap * (index + 0.5) + layer * perLayer);
    const next = stages[(index + 1) % stages.length];
    const link = nodes.find((node) => node.id === stage.node_id)?.links.find((each) => each.node_id === next.node_id);
    const roundTrip = stages.length <= MAX_LABELLED_LINKS ? link?.round_trip_ms : null;
    return [stageArc(stage, index, from, to), linkArrow(index, to + gap / 2, gap, roundTrip)];
  });
}

/** The figure in the middle, and the words under it. */
function headline(deployment) {
  if (!deployment) return ["No model", "load one to see its ring"];
  const { state, stages, measured_tokens_per_second: speed } = deployment;
  if (state === "loading") return [percent(loadedShare(deployment)), "loaded"];
  if (state !== "ready") return [state[0].toUpperCase() + state.slice(1), ""];
  return speed ? [short(speed), "tokens a second"] : ["Ready", `on ${count(stages.length, "stage")}`];
}

export function showRing(deployment, nodes) {
  const [figure, words] = headline(deployment);
  const stages = deployment?.stages ?? [];
  const holders = stages.map((stage) => `${stage.node} holds ${layers(stage)}`);
  byId("ring").setAttribute("aria-label", [deployment?.model, `${figure} ${words}`, ...holders].filter(Boolean).join(". "));
  update(
    byId("ring"),
    svg("g", {}, stages.length ? arcs(deployment, nodes) : svg("circle", { class: "empty", r: RADIUS.layers, "stroke-width": LAYER_WIDTH, pathLength: 60 })),
    svg("circle", { class: deployment?.state === "ready" && deployment.active_requests ? "frame moving" : "frame", cy: -RADIUS.layers, r: 6 }),
    svg("text", { class: "model", y: -40 }, deployment && clip(stem(deployment.model), 24)),
    svg("text", { class: /\d/.test(figure) ? "figure" : "figure word", y: 16 }, figure),
    svg("text", { class: "words", y: 44 }, words),
  );
}
