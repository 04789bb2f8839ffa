// A block's actions as controls. An action runs only after its declared consequence has been shown.

import * as api from "./api.js";
import { notice } from "./cells.js";
import { h } from "./dom.js";
import { fields } from "./forms.js";
import { toText } from "./json.js";
import { address, current } from "./routes.js";

const TOAST_MS = 4000;

/** Resolve a view's reference to an action. A rib's view can offer only that rib's actions. */
function resolve(item, { rib, block: here }) {
  const [name, place] = item.name.split("/").reverse();
  const has = (block) => Object.hasOwn(rib.blocks[block]?.actions ?? {}, name);
  const block = (place ? [place] : [here, ...Object.keys(rib.blocks)]).find(has);
  return block && { ...rib.blocks[block].actions[name], arguments: {}, ...item, block, name };
}

/** The names of the current block's actions that a view already offers. */
export function placedActions(view, scope) {
  const within = (part) => [
    ...(part?.kind === "actions" ? part.items : (part?.actions ?? [])),
    ...[part?.sections, part?.rows, part?.items].filter(Array.isArray).flat().flatMap(within),
  ];
  const found = view?.kind ? within(view).map((item) => resolve(item, scope)) : [];
  return new Set(found.filter((action) => action?.block === scope.block).map(({ name }) => name));
}

function toast(text) {
  const note = h("p", {}, text);
  document.querySelector("#toast").replaceChildren(note);
  setTimeout(() => note.remove(), TOAST_MS);
}

const isLink = (data) =>
  typeof data?.surface === "string" && Object.keys(data).every((key) => key === "surface" || key === "params");

/** The second click of a double click would run the action again, or one that has just come under it. */
function ignoreRepeat(click) {
  if (click.detail > 1) click.preventDefault();
}

/** A result is drawn under the form, and a link is followed. If there is neither, `finished` runs. */
function form(action, scope, { cancel, finished }) {
  const inputs = fields(action.schema, { initial: current().params, omit: action.arguments, schemas: action.schemas });
  const outcome = h("div.outcome", { "aria-live": "polite" });
  const submit = h("button.primary", { onclick: ignoreRepeat }, action.title);

  async function onsubmit(event) {
    event.preventDefault();
    const values = { ...inputs.read(), ...action.arguments };
    if (submit.ariaDisabled || !element.reportValidity()) return;
    submit.ariaDisabled = "true"; // Unlike `disabled`, this keeps the focus.
    outcome.replaceChildren();
    try {
      const data = await api.act(`${scope.rib.id}.${action.block}`, action.name, values);
      if (isLink(data)) {
        if (element.isConnected) location.hash = address(scope.rib.id, data);
        finished(element);
      } else if (data == null || data === "Done.") {
        toast(`${action.title}: done.`);
        finished(element);
      } else {
        outcome.replaceChildren(scope.draw(data, scope));
        if (cancel) cancel.textContent = "Close";
      }
    } catch (error) {
      outcome.replaceChildren(notice(error.message));
    }
    submit.ariaDisabled = null;
    scope.refresh();
  }

  const footer = h("footer", {}, h("p.consequence", {}, action.consequence), cancel, submit);
  const key = JSON.stringify([action.block, action.name, action.arguments, action.schemas]);
  const element = h("form.action", { onsubmit }, inputs.elements, footer);
  return h("div.act", { key, sealed: true }, element, outcome);
}

/** A copy of the card or row that holds the button. The list may shift, but this stays as it was pressed. */
function subject(button) {
  const item = button.closest(".card, .rows > li, tr");
  if (!item) return null;
  const copy = h("div.subject", {}, [...item.children].map((part) => part.cloneNode(true)));
  for (const buttons of copy.querySelectorAll(".buttons")) buttons.remove();
  for (const link of copy.querySelectorAll("a")) link.replaceWith(...link.childNodes);
  if (!item.matches("tr")) return copy;
  const columns = item.closest("table").rows[0].cells;
  const fact = (cell, at) => cell.textContent && [h("dt", {}, columns[at].textContent), h("dd", {}, [...cell.childNodes])];
  return h("div.subject", {}, h("dl", {}, [...copy.children].map(fact)));
}

function confirm(action, scope, button) {
  const close = () => dialog.close();
  const settled = Object.entries(action.arguments).map(([name, value]) => [
    h("dt", {}, name.replaceAll("_", " ")),
    h("dd", {}, h("code", {}, toText(value))),
  ]);
  const cancel = h("button", { type: "button", onclick: close }, "Cancel");
  const dialog = h(
    "dialog",
    { "aria-label": action.title, onclose: () => dialog.remove() },
    h("h2", {}, action.title),
    subject(button),
    settled.length > 0 && h("dl", {}, settled),
    form(action, scope, { cancel, finished: close }),
  );
  document.querySelector("main").append(dialog);
  dialog.showModal();
  dialog.querySelector("form :is(input, select, textarea, button)").focus(); // A long subject would take it.
}

function button(item, scope) {
  const action = resolve(item, scope);
  if (!action) return notice(`The rib ${scope.rib.id} declares no action ${item.name}.`);
  const onclick = ({ currentTarget }) => confirm(action, scope, currentTarget);
  return h("button", { key: JSON.stringify(item), onclick }, action.title);
}

export const actionButtons = (items, scope) =>
  items?.length > 0 && h("div.buttons", {}, items.map((item) => button(item, scope)));

/** Actions that still need arguments become open forms. The rest become buttons. */
export function actionPanel({ items }, scope) {
  const isOpen = (item) => resolve(item, scope)?.schema.required?.some((name) => !(name in (item.arguments ?? {})));
  const forms = items.filter(isOpen).map((item) => form(resolve(item, scope), scope, { finished: (it) => it.reset() }));
  return [forms, actionButtons(items.filter((item) => !isOpen(item)), scope)];
}
