// Markdown's blocks, as DOM nodes. HTML in the source stays text, and an unfinished block shows as far as it goes.

import { html } from "./dom.js";
import { inline } from "./markdown-inline.js";

const MAX_DEPTH = 12;
const FENCE = /^( {0,3})(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})[ \t]+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:([-*+])|(\d{1,9})[.)]) {1,4}(?=\S)/;

export const markdown = (text) => blocks(text.split(/\r\n|[\n\r\u2028\u2029]/), 0);

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [html("p", {}, lines.join("\n"))];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at += 1;
    } else {
      const [node, end] = (readerAt(lines, at) ?? paragraph)(lines, at, depth);
      nodes.push(node);
      at = end;
    }
  }
  return nodes;
}

/** A reader takes the lines and its first one's index. It gives a node, and the index after its last line. */
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [html("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return line.includes("|") && isTableRule(lines[at + 1] ?? "", cells(line).length) ? table : null;
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function endOf(lines, from, goesOn) {
  while (from < lines.length && goesOn(lines[from], from)) from += 1;
  return from;
}

function paragraph(lines, at) {
  const end = endOf(lines, at + 1, (line, index) => !isBlank(line) && !readerAt(lines, index));
  return [html("p", {}, inline(lines.slice(at, end).map((line) => line.trim()).join("\n"))), end];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [html(`h${marks.length}`, {}, inline(text.trim())), at + 1];
}

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closing = new RegExp(`^ {0,3}${fence[0]}{${fence.length},} *$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const text = lines.slice(at + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  return [html("pre", { "data-language": language || null, tabindex: 0 }, html("code", {}, text)), end + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [html("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, , bullet, start] = ITEM.exec(lines[at]);
  const items = [];
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && item[2] === bullet && !RULE.test(lines[at]); ) {
    // Models indent what belongs to an item by two spaces, however wide its marker is.
    const belongs = (line, index) =>
      isBlank(line) || indentOf(line) >= item[1].length + 2 || (!isBlank(lines[index - 1]) && !readerAt(lines, index));
    const end = endOf(lines, at + 1, belongs);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, item[0].length));
    items.push(html("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [html(bullet ? "ul" : "ol", { start: start && Number(start) !== 1 ? Number(start) : null }, items), at];
}

function cells(line) {
  const inner = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isTableRule(line, columns) {
  const rules = cells(line);
  return rules.length === columns && rules.every((rule) => /^:?-+:?$/.test(rule));
}

function table(lines, at) {
  const sides = cells(lines[at + 1]).map((rule) => rule.endsWith(":") && (rule.startsWith(":") ? "center" : "right"));
  const row = (line, tag) => {
    const texts = cells(line);
    return html("tr", {}, sides.map((side, column) => html(tag, { class: side }, inline(texts[column] ?? ""))));
  };
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [html("table", {}, html("thead", {}, row(lines[at], "th")), html("tbody", {}, body)), end];
}
