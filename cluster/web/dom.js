// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

import { distinct } from "./format.js";

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child instanceof Node || (child && typeof child === "string"));

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    // The content security policy refuses a style attribute, but not the object model.
    if (name === "style") element.style.cssText = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

/** Children may be nested in arrays. Any that is neither a node nor a string is left out. */
export const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const mathml = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/1998/Math/MathML", tag), attributes, children);

/** Gives `parent` these children by changing those it has, so that focus, selection and animations go on. */
export function update(parent, ...children) {
  const old = [...parent.childNodes];
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((node, index) => (old[index] ? morph(old[index], node) : parent.append(node)));
  old.slice(wanted.length).forEach((node) => node.remove());
}

function morph(old, node) {
  if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) {
    old.replaceWith(node);
  } else if (old instanceof Text) {
    if (node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else old.data = node.data;
  } else if (!old.isEqualNode(node)) {
    for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) {
      if (name === "style") old.style.cssText = value;
      else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    update(old, [...node.childNodes]);
  }
}

/** Offers these models, and selects `chosen` if it is among them. */
export function offer(select, values, chosen) {
  update(select, values.map((value) => html("option", { value }, distinct(value, values))));
  const value = values.includes(chosen) ? chosen : (values[0] ?? "");
  if (select.value !== value) select.value = value; // setting it disturbs a list that is open
}

/** A message of Ringlet's own, in which backticks mark a command. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));

const TONES = {
  live: "good", alive: "good", ready: "good",
  lost: "bad", offline: "bad", waiting: "bad", failed: "bad", "too large": "bad",
  unloaded: "", idle: "",
};

export const tone = (state) => TONES[state] ?? "busy";

export const badge = (state) => html("span", { class: `badge ${tone(state)}` }, state);

export const meter = (label, share) =>
  html(
    "span",
    { class: "meter", role: "meter", "aria-label": label, "aria-valuenow": Math.round(100 * Math.min(1, share)) },
    html("span", { style: `width: ${(100 * Math.min(1, share)).toFixed(1)}%` }),
  );
