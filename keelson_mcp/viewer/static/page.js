// One surface: its title, its filter, and its regions, each kept up to date while the page is open.

import { actionButtons, placedActions } from "./actions.js";
import * as api from "./api.js";
import { notice } from "./cells.js";
import { h, patch } from "./dom.js";
import { fields } from "./forms.js";
import { parse, toText } from "./json.js";
import { redraw } from "./redraw.js";
import { address, BUILT_IN, current } from "./routes.js";
import { cursors, plain } from "./schema.js";
import { draw } from "./views.js";

/** `start(signal)` loads the page and keeps it live until `signal` aborts. It may be called again. */
export function drawPage(page, ribs) {
  const { rib, parent } = page;
  const heading = h("h1");
  const required = () => [...new Set(page.schema.required)].map((name) => current().params[name]);
  const needed = required();
  let title = parent ? [page.title, ...needed].join(" ") : page.title;

  function showTitle(subject) {
    if (parent && subject) title = toText(subject);
    const crumb = parent && [h("a", { href: `#/${parent.id}` }, parent.title), h("span", {}, " / ")];
    patch(heading, crumb, h("span.title", {}, title));
    if (heading.isConnected) document.title = `${title} · keelson-mcp`;
  }

  const refresh = () => regions.forEach((region) => region.load?.());
  const scope = { rib, ribs, surface: page.id, draw, refresh, showTitle };
  const regions = page.regions.map(({ kind, name }) =>
    kind === "block" ? blockRegion(name, page, scope) : snapshotRegion(name, scope),
  );
  const filtered = () => regions.forEach((region) => region.filtered?.());
  const element = h(
    "article",
    {},
    h("header", {}, heading, !parent && filter(page, filtered, refresh)),
    rib.error && notice(rib.error),
    rib.auth?.ok === false && notice(`Its credentials do not work. ${rib.auth.detail ?? ""}`, "warn"),
    regions.map((region) => region.element),
  );

  function start(signal) {
    showTitle();
    for (const region of regions) region.start(signal);
  }

  /** On a detail page, an address with the same subject, such as another node of a run, keeps all scrolling. */
  function updateInPlace() {
    if (!parent || current().id !== page.id || toText(required()) !== toText(needed)) return false;
    // Shorter content would otherwise scroll the window.
    element.style.minHeight = `${innerHeight - element.getBoundingClientRect().top}px`;
    filtered();
    return true;
  }
  return { page, element, updateInPlace, start };
}

/** A change reads the blocks whose parameters changed, and Show reads them all. Both go to the first page. */
function filter({ id, rib, schema }, filtered, refresh) {
  const omit = Object.fromEntries(cursors(schema).map((name) => [name, null]));
  const form = fields(schema, { initial: current().params, omit, brief: true });
  if (!form.elements.length) return null;
  function apply(event) {
    event.preventDefault();
    const params = form.read();
    if (!event.currentTarget.checkValidity()) return;
    history.replaceState(history.state, "", address(rib.id, { surface: id, params }));
    if (event.type === "submit") refresh();
    else filtered();
  }
  const attributes = { role: "search", onsubmit: apply, onchange: apply };
  return h("form.filter", attributes, form.elements, h("button", {}, "Show"));
}

const staleness = (frame) =>
  frame.error && notice(frame.data == null ? frame.error : `This is out of date. ${frame.error}`, "warn");

function snapshotRegion(key, scope) {
  const element = h("section.region", {}, h("p.empty.loading", {}, "Loading…"));
  function show(frame) {
    const unpublished = !frame.error && h("p.empty", {}, "Nothing has been published yet.");
    redraw(element, staleness(frame), frame.data == null ? unpublished : draw(frame.data, scope));
  }
  return { element, start: (signal) => api.watch(key, signal, show) };
}

/** A list is JSON in the page's address, and a repeated parameter to the host. */
const pairs = (params, schema) =>
  Object.entries(params).flatMap(([name, text]) => {
    const values = plain(schema.properties[name], schema).type === "array" ? [parse(text)].flat() : [text];
    return values.map((value) => [name, toText(value)]);
  });

function blockRegion(name, page, outer) {
  const block = outer.rib.blocks[name];
  const scope = { ...outer, block: name };
  const element = h("section.region", { "aria-label": block.title });
  const { properties = {}, required = [] } = block.read?.schema ?? {};
  const params = () => Object.fromEntries(Object.entries(current().params).filter(([key]) => key in properties));
  const unfiltering = [...required, ...cursors(block.read?.schema ?? {})];
  const isFiltered = () => !page.parent && Object.keys(params()).some((key) => !unfiltering.includes(key));
  let data, problem, stale, asked, loading, again, signal;

  function show() {
    // The built-in pages position all their own actions, even when a list is empty.
    const placed = placedActions(data, scope);
    const loose = scope.rib.id === BUILT_IN ? [] : Object.keys(block.actions).filter((own) => !placed.has(own));
    const controls = actionButtons(loose.map((own) => ({ name: own })), scope);
    const reread = block.read && !block.follows && h("button.quiet", { onclick: load }, "Read again");
    const title = block.title !== page.title && h("h2", {}, block.title);
    const header = (title || controls) && h("header", {}, title, controls, reread);
    redraw(element, header, problem, stale, data !== undefined && draw(data, scope, isFiltered()));
    if (data?.kind) scope.showTitle(data.subject);
  }

  async function read() {
    const given = params();
    if (api.query(given) !== asked) data = undefined;
    asked = api.query(given);
    const missing = required.filter((key) => !(key in given));
    problem = missing.length > 0 && h("p.empty", {}, `Fill in ${missing.join(" and ")} to see this.`);
    try {
      if (!problem) data = await api.read(`${scope.rib.id}.${name}`, pairs(given, block.read.schema));
    } catch (error) {
      problem = notice(error.message);
    }
  }

  /** One read at a time. However many frames arrive during it, one more follows. */
  async function load() {
    again = true;
    if (loading || !block.read) return;
    loading = true;
    try {
      while (again && !signal.aborted) {
        again = false;
        await read();
        if (!signal.aborted) show();
      }
    } finally {
      loading = false;
    }
  }

  function start(until) {
    signal = until;
    asked = undefined; // What the page showed when it was left must not outlast a read that fails.
    load();
    if (!block.follows) return;
    api.watch(block.follows, signal, (frame) => {
      stale = staleness(frame);
      load();
    });
  }

  if (block.read) patch(element, h("p.empty.loading", {}, "Loading…"));
  else show();
  return { element, start, load, filtered: () => api.query(params()) !== asked && load() };
}
