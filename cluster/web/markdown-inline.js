// Markdown within a paragraph: code, emphasis and links.

import { html } from "./dom.js";

const MAX_DEPTH = 6;

// Every repeat is bounded, so that a reply full of unclosed marks can't stall the page.
const SPAN = String.raw`(?:\\.|[^\\]){0,1000}?`;
const MARKS = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@\[-`\{-~])/.source,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/.source,
    /!?\[(?<label>[^\[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/.source,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/.source,
    /(?<bare>https?:\/\/[^\s<>()]{0,2000}[\w\/=#])/.source,
    String.raw`\*\*\*(?![\s*])(?<both>${SPAN})(?<![\s*])\*\*\*`,
    String.raw`\*\*(?!\s)(?<strong>[^*]${SPAN})(?<!\s)\*\*(?!\*)`,
    String.raw`(?<!\*)\*(?![\s*])(?<em>${SPAN})(?<![\s*])\*(?!\*)`,
    // An underscore inside a word is part of a name.
    String.raw`(?<![\p{L}\d_])(?<bars>__?)(?![\s_])(?<barred>${SPAN})(?<![\s_])\k<bars>(?![\p{L}\d_])`,
    String.raw`~~(?![\s~])(?<struck>${SPAN})(?<!\s)~~`,
  ].join("|"),
  "gsu",
);

export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(MARKS)) {
    nodes.push(text.slice(at, match.index), marked(match, (inner) => inline(inner, depth + 1)));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function marked(match, parse) {
  const { escaped, code, label, target, bracketed, bare, both, strong, em, bars, barred, struck } = match.groups;
  if (escaped) return escaped;
  if (code) return html("code", {}, code.replace(/^ (.+) $/s, "$1"));
  // An image is only a link: fetching it would tell its host what the model was made to put in the address.
  if (target) return link(target, label.includes("://") ? label : parse(label || "link")) ?? match[0];
  if (bracketed ?? bare) return link(bracketed ?? bare, bracketed ?? bare) ?? match[0];
  if (both) return html("em", {}, html("strong", {}, parse(both)));
  if (struck) return html("s", {}, parse(struck));
  return html(strong || bars === "__" ? "strong" : "em", {}, parse(strong ?? em ?? barred));
}

function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return html("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}
