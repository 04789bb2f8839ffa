// Builds a form's fields from a JSON Schema. A value with no simple control is typed as JSON.

import { h } from "./dom.js";
import { parse, toText } from "./json.js";
import { isRequired, outline, plain } from "./schema.js";

const MAX_NESTING = 3;
const MINUTE_MS = 60_000;

/** A default is chosen at first. While it is, an optional value is left out. */
function choice(options, { required, fallback }, initial) {
  const texts = options.map((option) => toText(option));
  const chosen = texts.includes(initial) ? initial : fallback;
  const isSettled = texts.includes(required ? chosen : fallback);
  const blank = !isSettled && h("option", { value: "" }, fallback ?? (required ? "Choose…" : ""));
  const listed = texts.map((text, index) => h("option", { value: index, selected: text === chosen }, text || '""'));
  const control = h("select", { required }, blank, listed);
  const isLeftOut = () => control.value === "" || (!required && texts[control.value] === fallback);
  return [control, () => (isLeftOut() ? undefined : options[control.value])];
}

/** Shows the reader's time zone, and gives UTC. */
function dateTime(required, initial) {
  const date = new Date(initial);
  const local = new Date(date - date.getTimezoneOffset() * MINUTE_MS).toJSON()?.slice(0, 16);
  const control = h("input", { type: "datetime-local", required, value: local, max: "9999-01-01T00:00" });
  return [control, () => new Date(control.value).toJSON() ?? undefined];
}

/** Ctrl+Enter sends. Enter alone does only where one line is expected, and the value has no more. */
function textarea(attributes, { tall, oneLine }, initial) {
  function onkeydown(event) {
    const sends = event.ctrlKey || event.metaKey || (oneLine && !event.shiftKey && !event.target.value.includes("\n"));
    if (event.key !== "Enter" || event.isComposing || !sends) return;
    event.preventDefault();
    if (!event.repeat) event.target.form.requestSubmit();
  }
  return h(tall ? "textarea.tall" : "textarea", { ...attributes, rows: 1, onkeydown }, initial);
}

/** A blank field is left out, so this adds a way to send "". */
function orEmpty(element, value) {
  const { required } = element;
  const box = h("input", { type: "checkbox", onchange: () => (element.required = required && !box.checked) });
  function read() {
    box.onchange(); // Resetting a form clears the box with no event.
    return value() ?? (box.checked ? "" : undefined);
  }
  return [element, read, h("label.check", {}, box, "Empty string")];
}

/** The control, a function that reads it, and anything to show beside it. */
function control(schema, required, initial, { root, brief, foreign }) {
  const fallback = schema.default == null ? null : toText(schema.default);
  const options = schema.type === "boolean" ? [true, false] : schema.enum;
  if (Array.isArray(options)) return choice(options, { required, fallback }, initial);
  if (brief && schema.format === "date-time") return dateTime(required, initial);

  const isNumber = schema.type === "integer" || schema.type === "number";
  // A filter becomes a query, which is text: the host decides what an untyped value is.
  const isText = schema.type === "string" || (brief && !schema.type);
  const placeholder = fallback ?? (isText || isNumber ? null : "JSON");
  const attributes = { required, placeholder, spellcheck: String(schema.format === "multiline") };
  const secret = schema.format === "password";
  const tall = !isText || schema.format === "multiline";
  const element =
    brief || isNumber || secret
      ? h("input", { ...attributes, value: initial, type: secret && "password", "data-number": isNumber })
      : textarea(attributes, { tall, oneLine: !tall && !foreign }, initial);
  element.oninput = () => element.setCustomValidity("");
  function value() {
    if (element.value === "") return undefined;
    if (isText) return element.value;
    try {
      return parse(element.value);
    } catch {
      element.setCustomValidity(isNumber ? "Write a number, such as 12 or 0.5." : 'Write JSON, such as "text" or [1, 2].');
    }
  }
  if (brief || isNumber) return [element, value];
  if (!isText) return [element, value, h("pre.outline", {}, outline(schema, root))];
  return (foreign || fallback) && !schema.minLength ? orEmpty(element, value) : [element, value];
}

/** Whether a field for each property can say all that the schema allows. */
const isRecord = ({ properties, additionalProperties, patternProperties, anyOf }) =>
  Object.keys(properties ?? {}).length > 0 && !additionalProperties && !patternProperties && !anyOf;

function field(name, schema, isNeeded, initial, context) {
  const { brief, depth, optional } = context;
  const required = isNeeded && !optional;
  const hint = schema.description && toText(schema.description);
  const small = !brief && hint && h("small", {}, hint);
  const caption = h("span", { "data-required": isNeeded }, name.replaceAll("_", " "));
  if (isRecord(schema) && !brief && initial === undefined && depth < MAX_NESTING) {
    const inner = fields(schema, { ...context, depth: depth + 1, optional: !required });
    const read = () => (required || Object.keys(inner.read()).length ? inner.read() : undefined);
    return { name, elements: [h("fieldset", {}, h("legend", {}, caption), small, inner.elements)], read };
  }
  const [element, read, extra] = control(schema, required, initial, context);
  const label = h("label", { title: brief && hint }, caption, element, small);
  return { name, elements: [extra ? h("div.field", {}, label, extra) : label], read };
}

/**
 * `omit` names arguments that are settled, and `schemas` those whose own fields are to be shown. Such a
 * schema is `foreign`: it was not written for a form, so any of its strings may be empty or have many lines.
 * `read()` gives the values, and marks a field that cannot be read as invalid. Blank ones are left out.
 */
export function fields(schema, { initial = {}, omit = {}, schemas = {}, ...rest } = {}) {
  const context = { root: schema, depth: 0, ...rest };
  const parts = Object.entries(schema.properties ?? {})
    .filter(([name]) => !Object.hasOwn(omit, name))
    .map(([name, declared]) => {
      if (schemas[name]?.properties) return { name, ...fields(schemas[name], { foreign: true }) };
      const given = Object.hasOwn(initial, name) ? initial[name] : Object.hasOwn(schemas, name) ? "{}" : undefined;
      return field(name, plain(declared, context.root), isRequired(schema, name), given, context);
    });
  return {
    elements: parts.flatMap((part) => part.elements),
    read: () => Object.fromEntries(parts.map((part) => [part.name, part.read()]).filter(([, value]) => value !== undefined)),
  };
}
