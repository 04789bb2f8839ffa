// One surface: its filter, and its regions, each kept up to date until the page is left.

import { actionButtons, placedActions } from "./actions.js";
import * as api from "./api.js";
import { notice } from "./cells.js";
import { h, patch } from "./dom.js";
import { fields, plain } from "./forms.js";
import { parse, toText } from "./json.js";
import { address, BUILT_IN, current } from "./routes.js";
import { draw } from "./views.js";

const END_SLACK_PX = 24;

export function drawPage(page, ribs, signal) {
  const { rib, parent } = page;
  const scope = { rib, ribs, draw, refresh: () => regions.forEach((region) => region.load?.()) };
  const regions = page.regions.map(({ kind, name }) =>
    kind === "block" ? blockRegion(name, page, scope, signal) : snapshotRegion(name, scope, signal),
  );
  const crumb = parent && [h("a", { href: `#/${parent.id}` }, parent.title), h("span", {}, " / ")];
  const filtered = () => regions.forEach((region) => region.filtered?.());
  return h(
    "article",
    {},
    h("header", {}, h("h1", {}, crumb, page.title), !parent && filter(page, filtered)),
    rib.error && notice(rib.error),
    rib.auth?.ok === false && notice(`Its credentials do not work. ${rib.auth.detail ?? ""}`, "warn"),
    regions.map((region) => region.element),
  );
}

function filter({ id, rib, schema }, filtered) {
  if (!Object.keys(schema.properties).length) return null;
  const form = fields(schema, { initial: current().params, brief: true });
  function apply(event) {
    event.preventDefault();
    const params = form.read();
    if (!event.currentTarget.checkValidity()) return;
    history.replaceState(null, "", address(rib.id, { surface: id, params }));
    filtered();
  }
  const attributes = { role: "search", onsubmit: apply, onchange: apply };
  return h("form.filter", attributes, form.elements, h("button", {}, "Show"));
}

/** Redraw. An element that was scrolled to its end stays at its end. */
function redraw(body, ...content) {
  const atEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < END_SLACK_PX;
  const held = new Set([...body.querySelectorAll(".log")].filter((log) => !atEnd(log)));
  const writing = body.querySelector("form:focus-within");
  const top = writing?.getBoundingClientRect().top;
  patch(body, content);
  for (const log of body.querySelectorAll(".log")) if (!held.has(log)) log.scrollTop = log.scrollHeight;
  if (writing?.isConnected) scrollBy(0, writing.getBoundingClientRect().top - top);
}

const staleness = (frame) =>
  frame.error && notice(frame.data == null ? frame.error : `This is out of date. ${frame.error}`, "warn");

function snapshotRegion(key, scope, signal) {
  const element = h("section.region", {}, h("p.empty.loading", {}, "Loading…"));
  api.watch(key, signal, (frame) => {
    const unpublished = !frame.error && h("p.empty", {}, "Nothing has been published yet.");
    redraw(element, staleness(frame), frame.data == null ? unpublished : draw(frame.data, scope));
  });
  return { element };
}

/** A list is JSON in the page's address, and a repeated parameter to the host. */
const pairs = (params, schema) =>
  Object.entries(params).flatMap(([name, text]) => {
    const values = plain(schema.properties[name], schema).type === "array" ? [parse(text)].flat() : [text];
    return values.map((value) => [name, toText(value)]);
  });

function blockRegion(name, page, outer, signal) {
  const block = outer.rib.blocks[name];
  const scope = { ...outer, block: name };
  const element = h("section.region", { "aria-label": block.title });
  const { properties = {}, required = [] } = block.read?.schema ?? {};
  const params = () => Object.fromEntries(Object.entries(current().params).filter(([key]) => key in properties));
  let data, problem, stale, asked, loading, again;

  function show() {
    // The built-in pages position all their own actions, even when a list is empty.
    const placed = placedActions(data, scope);
    const loose = scope.rib.id === BUILT_IN ? [] : Object.keys(block.actions).filter((own) => !placed.has(own));
    const controls = actionButtons(loose.map((own) => ({ name: own })), scope);
    const reread = block.read && !block.follows && h("button.quiet", { onclick: load }, "Read again");
    const title = block.title !== page.title && h("h2", {}, block.title);
    const header = (title || controls) && h("header", {}, title, controls, reread);
    redraw(element, header, problem, stale, data !== undefined && draw(data, scope));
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
        show();
      }
    } finally {
      loading = false;
    }
  }

  if (block.read) patch(element, h("p.empty.loading", {}, "Loading…"));
  else show();
  load();
  if (block.follows) {
    api.watch(block.follows, signal, (frame) => {
      stale = staleness(frame);
      load();
    });
  }
  return { element, load, filtered: () => api.query(params()) !== asked && load() };
}
