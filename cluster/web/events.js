// The list of what has happened.

import { byId, html, update } from "./dom.js";

const TONES = { joined: "good", ready: "good", recovered: "good", lost: "bad", failed: "bad", waiting: "bad", loading: "busy" };

function row({ time, kind, text }) {
  const date = new Date(time * 1000);
  const today = date.toDateString() === new Date().toDateString();
  const shown = today ? date.toLocaleTimeString([], { hourCycle: "h23" }) : date.toLocaleDateString([], { month: "short", day: "numeric" });
  return html(
    "li",
    { class: TONES[kind] },
    html("span", {}, text),
    html("time", { class: "quiet", datetime: date.toISOString(), title: date.toLocaleString() }, shown),
  );
}

export const showEvents = (events) => update(byId("event-list"), events.map(row).reverse());
