// Builds elements from the tree that `/cluster/render` gives. Only the tags and attributes named here can come of it.

import { html, mathml } from "./dom.js";

const words = (text) => new Set(text.split(/\s+/));

const INLINE = words("em strong s br hr li thead tbody tr");
const DIRECTED = words("p h1 h2 h3 h4 h5 h6 ul blockquote"); // each takes the direction of its own text
const MATHS = words(`math mrow mi mn mo ms mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover
  mmultiscripts mprescripts mtable mtr mtd mstyle mpadded mphantom menclose`);
const MATHS_ATTRIBUTES = words(`display displaystyle scriptlevel mathvariant stretchy fence separator form accent accentunder
  largeop movablelimits lspace rspace minsize maxsize linethickness width columnalign notation`);
const LINK = /^(https?:\/\/|mailto:)/i;
const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;

/** The direction of most of the words. `dir="auto"` goes by the first letter, which may be a Latin name's. */
export function directionOf(text) {
  const found = text.slice(0, 2000).match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const rightToLeft = found.filter((word) => RIGHT_TO_LEFT.test(word)).length;
  if (2 * rightToLeft === found.length) return "auto";
  return 2 * rightToLeft > found.length ? "rtl" : "ltr";
}

function proseOf(node) {
  if (typeof node === "string") return node;
  return ["code", "math"].includes(node.tag) ? "" : node.children.map(proseOf).join(" ");
}

function formula(node) {
  if (typeof node === "string") return node;
  const attributes = Object.entries(node.attributes).filter(([name]) => MATHS_ATTRIBUTES.has(name));
  return mathml(MATHS.has(node.tag) ? node.tag : "mrow", Object.fromEntries(attributes), node.children.map(formula));
}

const codeBlock = (language, code) =>
  html(
    "div",
    { class: "code", dir: "ltr" },
    html("header", {}, html("span", {}, language), html("button", { type: "button", class: "plain", "data-action": "copy-code", "aria-label": "Copy the code" }, "Copy")),
    html("pre", { tabindex: 0 }, code),
  );

export function build(node) {
  if (typeof node === "string") return node;
  const { tag, attributes } = node;
  if (tag === "math") return html("span", { class: attributes.display === "block" ? "formula block" : "formula", dir: "ltr" }, formula(node));
  const children = node.children.map(build);
  if (INLINE.has(tag)) return html(tag, {}, children);
  if (DIRECTED.has(tag)) return html(tag, { dir: directionOf(proseOf(node)) }, children);
  switch (tag) {
    case "ol":
      return html(tag, { dir: directionOf(proseOf(node)), start: attributes.start }, children);
    case "table":
      return html(tag, { dir: directionOf(proseOf(node)), tabindex: 0 }, children);
    case "th":
    case "td":
      return html(tag, { "data-align": attributes.align }, children);
    case "pre":
      return codeBlock(attributes.language, children);
    case "code":
      return html(tag, { dir: "ltr" }, children);
    case "a":
      if (!LINK.test(attributes.href)) return children;
      return html(tag, { href: attributes.href, title: attributes.href, target: "_blank", rel: "noopener noreferrer" }, children);
    default:
      return html("span", { "data-kind": attributes.kind }, children);
  }
}
