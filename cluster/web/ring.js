// The picture of one deployment. Each layer is a block in its node's colour, clockwise from the head at the top.

import { colourOf } from "./colours.js";
import { byId, svg, tone, update } from "./dom.js";
import { capital, clip, count, layers, milliseconds, percent, short, stem } from "./format.js";
import { loadedShare } from "./phases.js";

// Radii and widths are in the units of the SVG's view box, angles in degrees clockwise from the top.
const RADIUS = { busy: 120, layers: 148, labels: 183 };
const LAYER_WIDTH = 32;
const BAND_GAP = 1.5;
const LINK_DEGREES = 20;
const LETTER_WIDTH = 9;
const MAX_LETTERS = 56;
const MAX_NAME_LETTERS = 28;
const MAX_LABELLED_LINKS = 10;

const PHASE_WORDS = {
  recovering: "answers pause, and go on",
  failed: "a node can't load it",
  "too large": "for the memory that is free",
  standby: "until a request needs it",
};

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

/** A group's members lie side by side across the ring, the leader outermost, each as wide as its share. */
function bands({ members, shares }) {
  const isGroup = members.length > 1;
  let outside = RADIUS.layers + LAYER_WIDTH / 2;
  return members.map((member, index) => {
    const width = shares[index] * LAYER_WIDTH;
    outside -= width;
    return { member, radius: outside + width / 2, width: isGroup ? Math.max(1, width - BAND_GAP) : width };
  });
}

function holders({ members, shares }) {
  const holder = ({ node }, index) => (members.length > 1 ? `${node} (${percent(shares[index])})` : node);
  return members.map(holder).join(" + ");
}

function stageArc(stage, index, from, to, nodes) {
  const blocks = stage.end - stage.start;
  const step = (to - from) / blocks;
  const space = Math.min(0.6, step / 8);
  const band = ({ member, radius, width }) => {
    const isAlive = nodes.some((node) => node.id === member.node_id && node.state === "alive");
    const block = (_, layer) =>
      svg("path", {
        class: isAlive && layer + 1 <= stage.loaded * blocks + 1e-6 ? "layer" : "layer pending",
        "stroke-width": width.toFixed(1),
        d: arc(radius, from + layer * step + space, from + (layer + 1) * step - space),
      });
    return svg("g", { class: "member", style: colourOf(member.node_id) }, Array.from({ length: blocks }, block));
  };
  const letters = Math.min(MAX_LETTERS, Math.floor(lengthOf(to - from - 10, RADIUS.labels) / LETTER_WIDTH));
  const track = { d: arc(RADIUS.busy, from + 1.5, to - 1.5), pathLength: 1 };
  const name = clip(holders(stage), stage.members.length > 1 ? letters : Math.min(letters, MAX_NAME_LETTERS));
  return svg(
    "g",
    { class: "stage", style: colourOf(stage.node_id) },
    svg("title", {}, `${holders(stage)}, ${stage.device}: ${layers(stage)}, ${percent(stage.busy)} busy`),
    bands(stage).map(band),
    svg("path", { class: "track", ...track }),
    svg("path", { class: "share", ...track, style: `stroke-dashoffset: ${(1 - stage.busy).toFixed(3)}` }),
    letters > 1 && label(`stage-${index}`, "name", (from + to) / 2, name),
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
    return [stageArc(stage, index, from, to, nodes), linkArrow(index, to + gap / 2, gap, roundTrip)];
  });
}

/** The figure in the middle, and the words under it. */
function headline(deployment) {
  if (!deployment) return ["No model", "load one to see its ring"];
  const { phase, stages, measured_tokens_per_second: speed } = deployment;
  if (phase === "loading") return [percent(loadedShare(deployment)), "loaded"];
  if (phase !== "ready") return [capital(phase), PHASE_WORDS[phase] ?? ""];
  return speed ? [short(speed), "tokens a second"] : ["Ready", `on ${count(stages.length, "stage")}`];
}

export function showRing(deployment, nodes) {
  const [figure, words] = headline(deployment);
  const stages = deployment?.stages ?? [];
  const holdings = stages.map((stage) => `${holders(stage)} holds ${layers(stage)}`);
  byId("ring").setAttribute("aria-label", [deployment?.model, `${figure} ${words}`, ...holdings].filter(Boolean).join(". "));
  update(
    byId("ring"),
    svg("g", {}, stages.length ? arcs(deployment, nodes) : svg("circle", { class: "empty", r: RADIUS.layers, "stroke-width": LAYER_WIDTH, pathLength: 60 })),
    svg("circle", { class: deployment?.phase === "ready" && deployment.active_requests ? "frame moving" : "frame", cy: -RADIUS.layers, r: 6 }),
    svg("text", { class: "model", y: -40 }, deployment && clip(stem(deployment.model), 24)),
    svg("text", { class: /\d/.test(figure) ? "figure" : `figure word ${deployment ? tone(deployment.phase) : ""}`, y: 16 }, figure),
    svg("text", { class: "words", y: 44 }, words),
  );
}
