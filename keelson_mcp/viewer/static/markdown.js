// The common part of Markdown, built as elements. HTML in it stays text, and an image is only a link.

import { h } from "./dom.js";

const MAX_DEPTH = 8;
// Every repeat is bounded, so that no text can make the search quadratic.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,999}?)\*\*/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_][^*_\n]{0,999})\k<mark>(?!\w)/,
    /!?\[(?<label>[^[\]\n]{1,500})\]\((?<href>https?:\/\/(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /(?<bare>https?:\/\/[^\s<>()"]{0,2000}[^\s<>()".,;:!?'])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const FENCE = /^ {0,3}(`{3,}|~{3,})/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^(-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^> ?/;
const ITEM = /^ ?(?:[-*+]|(\d{1,9})[.)]) /;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;

const link = (href, text) => h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);

function span({ escaped, code, label, href, bare, ...styled }, depth) {
  if (escaped) return escaped;
  if (code) return h("code", {}, code);
  if (href || bare) return link(href ?? bare, label ?? bare);
  const tag = ["strong", "del", "em"].find((name) => styled[name]);
  return h(tag, {}, inline(styled[tag], depth + 1));
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return text;
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    parts.push(text.slice(end, match.index), span(match.groups, depth));
    end = match.index + match[0].length;
  }
  return [parts, text.slice(end)];
}

function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return h("tr", {}, cells.map((text) => h(tag, {}, inline(text.trim()))));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return h("p", {}, lines.join("\n"));
  let at = 0;
  function take(belongs) {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  }
  const startsTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  const isProse = (line) => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((mark) => mark.test(line));

  function list(start) {
    const items = [];
    for (let item; (item = lines[at]?.match(ITEM)) && !item[1] === !start; ) {
      const first = lines[at++].slice(item[0].length);
      const indent = new RegExp(`^ {1,${item[0].length}}`);
      const rest = take((line) => !line.trim() || line.startsWith("  ")).map((line) => line.replace(indent, ""));
      items.push(h("li", {}, blocks([first, ...rest], depth + 1)));
    }
    return h(start ? "ol" : "ul", { start }, items);
  }

  function block() {
    if (ITEM.test(lines[at])) return list(lines[at].match(ITEM)[1]);
    if (QUOTE.test(lines[at])) {
      const quoted = take((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
      return h("blockquote", {}, blocks(quoted, depth + 1));
    }
    if (startsTable()) {
      const head = tableRow(lines[at], "th");
      at += 2;
      return h("table", {}, head, take((line) => line.includes("|")).map((line) => tableRow(line, "td")));
    }
    const first = lines[at++];
    const [fence, heading] = [first.match(FENCE), first.match(HEADING)];
    if (fence) {
      const code = take((line) => !line.trimStart().startsWith(fence[1]));
      at++;
      return h("pre", {}, code.join("\n"));
    }
    if (heading) return h(`h${Math.min(6, heading[1].length + 2)}`, {}, inline(heading[2]));
    if (RULE.test(first)) return h("hr");
    if (!first.trim()) return null;
    return h("p", {}, inline([first, ...take((line) => isProse(line) && !startsTable())].join("\n")));
  }

  const made = [];
  while (at < lines.length) made.push(block());
  return made;
}

export const markdown = (text) => h("div.prose", {}, blocks(text.split(/\r?\n/), 0));
