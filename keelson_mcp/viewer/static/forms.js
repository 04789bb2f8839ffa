// Builds a form's fields from a JSON Schema. A value with no simple control is typed as JSON.

import { h } from "./dom.js";
import { parse, toText } from "./json.js";

const MAX_DEPTH = 8;

/** Resolve a `$ref`, and unwrap a nullable type. */
export function plain(schema, root, depth = 0) {
  if (schema !== Object(schema) || depth > MAX_DEPTH) return {};
  const { $ref, anyOf, ...own } = schema;
  const options = Array.isArray(anyOf) ? anyOf.filter((option) => option?.type !== "null") : [];
  const referred = String($ref).split("/").slice(1).reduce((at, step) => at?.[step], $ref && root);
  const inner = referred ?? (options.length === 1 ? options[0] : null);
  const types = [own.type].flat().filter((type) => type && type !== "null");
  return { ...plain(inner, root, depth + 1), ...own, ...(types.length === 1 && { type: types[0] }) };
}

function choice(options, { required, fallback }, initial) {
  const blank = !(required && initial) && h("option", { value: "" }, fallback ?? (required ? "Choose…" : ""));
  const listed = options.map((option, index) =>
    h("option", { value: index, selected: toText(option) === initial }, toText(option)),
  );
  const control = h("select", { required }, blank, listed);
  return [control, () => (control.value === "" ? undefined : options[control.value])];
}

/** Enter sends, and Shift+Enter breaks the line. In a multi-line field, Ctrl+Enter sends. */
function textarea(attributes, multiline, initial) {
  function onkeydown(event) {
    const sends = multiline ? event.ctrlKey || event.metaKey : !event.shiftKey;
    if (event.key !== "Enter" || event.isComposing || !sends) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  return h(multiline ? "textarea.tall" : "textarea", { ...attributes, rows: 1, onkeydown }, initial);
}

function control(schema, required, initial, brief) {
  const fallback = schema.default == null ? null : toText(schema.default);
  const options = schema.type === "boolean" ? [true, false] : schema.enum;
  if (Array.isArray(options)) return choice(options, { required, fallback }, initial);

  const isNumber = schema.type === "integer" || schema.type === "number";
  // A filter becomes a query, which is text: the host decides what an untyped value is.
  const isText = schema.type === "string" || (brief && !schema.type);
  const placeholder = fallback ?? (isText || isNumber ? null : "JSON");
  const attributes = { required, placeholder, spellcheck: String(schema.format === "multiline") };
  const secret = schema.format === "password";
  const element =
    brief || isNumber || secret
      ? h("input", { ...attributes, value: initial, type: secret && "password", "data-number": isNumber })
      : textarea(attributes, !isText || schema.format === "multiline", initial);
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
  return [element, value];
}

/**
 * `omit` names arguments that are settled, and `schemas` those whose own fields are to be shown.
 * `read()` gives the values, and marks a field that cannot be read as invalid. Empty ones are left out.
 */
export function fields(schema, { initial = {}, omit = {}, schemas = {}, brief = false } = {}) {
  const parts = Object.entries(schema.properties ?? {})
    .filter(([name]) => !Object.hasOwn(omit, name))
    .map(([name, declared]) => {
      if (schemas[name]?.properties) return { name, ...fields(schemas[name]) };
      const own = plain(declared, schema);
      const required = schema.required?.includes(name);
      const given = Object.hasOwn(initial, name) ? initial[name] : name in schemas ? "{}" : undefined;
      const [element, read] = control(own, required, given, brief);
      const hint = own.description && toText(own.description);
      const caption = h("span", { "data-required": required }, name.replaceAll("_", " "));
      const label = h("label", { title: brief && hint }, caption, element, !brief && hint && h("small", {}, hint));
      return { name, elements: [label], read };
    });
  return {
    elements: parts.flatMap((part) => part.elements),
    read: () => Object.fromEntries(parts.map((part) => [part.name, part.read()]).filter(([, value]) => value !== undefined)),
  };
}
