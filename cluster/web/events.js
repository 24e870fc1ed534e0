// The list of what has happened.

import { byId, html, update } from "./dom.js";
import { moment } from "./format.js";

const TONES = { joined: "good", ready: "good", recovered: "good", lost: "bad", failed: "bad", waiting: "bad", loading: "busy" };

function row({ time, kind, text }) {
  const date = new Date(time * 1000);
  return html(
    "li",
    { class: TONES[kind] },
    html("span", { title: text }, text),
    html("time", { class: "quiet", datetime: date.toISOString(), title: date.toLocaleString() }, moment(date)),
  );
}

export const showEvents = (events) => update(byId("event-list"), events.map(row).reverse());
