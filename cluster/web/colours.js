// A node keeps its colour for as long as the page is open.

const COLOURS = 8; // --node-0 and so on, in base.css
const given = new Map();

/** A style that sets --colour. */
export function colourOf(nodeId) {
  if (!given.has(nodeId)) given.set(nodeId, given.size % COLOURS);
  return `--colour: var(--node-${given.get(nodeId)})`;
}
