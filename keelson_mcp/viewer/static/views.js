// The one renderer: a view, as `contract/views.py` defines it, becomes elements.

import { actionButtons, actionPanel } from "./actions.js";
import { cell, linked, notice } from "./cells.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { graph } from "./graph.js";
import { toText } from "./json.js";
import { log } from "./log.js";
import { markdown } from "./markdown.js";
import { paging } from "./paging.js";

/** About how many characters fit across a table in a window of 1280 px. */
const TABLE_CHARACTERS = 90;

const isNumeric = (value) => typeof value === "number" || /^-?[\d.,]+ ?(%|[a-zA-Z]{1,3})?$/.test(value);

/** An item keeps its elements, and so the focus, when a refresh moves it. */
const keyOf = ({ link, actions }) => JSON.stringify([link, actions]);

function table({ columns, rows: given }, scope) {
  const rows = given.map((row) => (Array.isArray(row) ? { cells: row } : row));
  const numeric = columns.map((_, at) => {
    const values = rows.map(({ cells }) => cells[at]).filter((value) => value != null);
    return values.length > 0 && values.every(isNumeric);
  });
  const hasActions = rows.some((row) => row.actions);
  // Only text that exceeds its share of the width may break inside a word, so that short cells stay whole.
  const share = Math.floor(TABLE_CHARACTERS / (columns.length + hasActions));
  const layout = (value, at) => ({ "data-number": numeric[at], "data-long": toText(value?.text ?? value).length > share });
  const head = columns.map((name, at) => h("th", { scope: "col", ...layout(name, at) }, name));
  const line = (row) =>
    h(
      "tr",
      { key: keyOf(row) },
      row.cells.map((value, at) =>
        h("td", layout(value, at), linked(at === 0 && row.link, scope, cell(value, scope))),
      ),
      hasActions && h("td", {}, actionButtons(row.actions, scope)),
    );
  const header = h("thead", {}, h("tr", {}, head, hasActions && h("th", { "aria-label": "Actions" })));
  return h("div.panel", { style: { "--share": `${share}ch` } }, h("table", {}, header, h("tbody", {}, rows.map(line))));
}

const stat = ({ label, value, note, tone }, scope) =>
  h(
    "div.panel",
    { "data-tone": tone },
    h("span", {}, label),
    h("strong", {}, cell(value, scope) ?? "–"),
    note && h("small", {}, note),
  );

function bars({ items, total }) {
  const full = total ?? (Math.max(...items.map(({ value }) => value)) || 1);
  const bar = ({ label, value, note, tone }) => [
    h("span", {}, label),
    h("div", {}, h("i", { "data-tone": tone, style: { width: `${Math.min(100, (100 * value) / full)}%` } })),
    h("span", { "data-number": true }, note ?? toText(value)),
  ];
  return h("div.panel.bars", {}, items.map(bar));
}

function card(item, scope) {
  const facts = Object.entries(item.fields ?? {}).map(([name, value]) => [
    h("dt", {}, name),
    h("dd", {}, cell(value, scope)),
  ]);
  return h(
    "div.panel.card",
    { key: keyOf(item) },
    h("header", {}, h("h4", {}, linked(item.link, scope, item.title)), cell(item.badge, scope)),
    item.body && markdown(item.body),
    facts.length > 0 && h("dl", {}, facts),
    actionButtons(item.actions, scope),
  );
}

const row = (item, scope) =>
  h(
    "li",
    { key: keyOf(item), "data-nested": item.depth > 0, style: { "--depth": item.depth ?? 0 } },
    h(
      "header",
      {},
      h("strong", {}, linked(item.link, scope, item.title)),
      cell(item.badge, scope),
      h("small", {}, cell(item.note, scope)),
      actionButtons(item.actions, scope),
    ),
    item.body && markdown(item.body),
  );

function frame({ html, height = 360, title }) {
  const element = h("iframe.panel", {
    key: `${height} ${html}`,
    sealed: true,
    sandbox: "allow-scripts",
    src: "/frame",
    title: title ?? "A rib's page",
    height,
  });
  element.addEventListener("load", () => element.contentWindow.postMessage(html, "*"), { once: true });
  return element;
}

const code = ({ text }) => h("pre.panel.code", { tabindex: 0 }, text);

function media({ mime_type: type, data, title }) {
  const src = `data:${type};base64,${data}`;
  return type.startsWith("audio/") ? h("audio", { src, controls: true }) : h("img.panel", { src, alt: title ?? type });
}

const KINDS = new Map(
  Object.entries({
    actions: actionPanel,
    bars,
    board: ({ sections }, scope, isFiltered) => sections.map((section) => draw(section, scope, isFiltered)),
    cards: ({ items }, scope) => h("div.cards", {}, items.map((item) => card(item, scope))),
    chart,
    code_block: code,
    graph,
    html: frame,
    log,
    markdown: ({ text }) => markdown(text),
    media_file: media,
    rows: ({ items }, scope) => h("ul.panel.rows", {}, items.map((item) => row(item, scope))),
    stats: ({ items }, scope) => h("div.stats", {}, items.map((item) => stat(item, scope))),
    table,
  }),
);

/** A value that is not a view is shown as it is. */
export function draw(view, scope, isFiltered = false) {
  const kind = KINDS.get(view?.kind);
  if (!kind) return h("pre.panel.raw", { tabindex: 0 }, toText(view, 2));
  try {
    const count = (view.rows ?? view.items ?? view.nodes ?? view.labels)?.length;
    const none = isFiltered ? (view.no_match ?? "Nothing matches the filter.") : (view.empty ?? "Nothing yet.");
    const content = count === 0 ? view.kind !== "actions" && h("p.empty", {}, none) : kind(view, scope, isFiltered);
    const title = view.title && h("h3", {}, view.title);
    const more = view.paging && paging(view.paging, count, scope);
    const key = `${view.kind} ${view.key}`;
    const attributes = { key, "data-kind": view.kind, "data-follow": view.follow, "data-pinned": view.pinned };
    return h("div.view", attributes, title, content, more);
  } catch (error) {
    return notice(`This ${view.kind} cannot be drawn: ${error.message}`);
  }
}
