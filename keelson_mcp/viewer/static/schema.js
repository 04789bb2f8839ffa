// Reads a JSON Schema, which may be a server's, and so malformed or recursive.

const MAX_DEPTH = 8;
const MAX_OUTLINED = 200;

/** Resolve a `$ref`, and unwrap a nullable type or a lone `allOf`. */
export function plain(schema, root, depth = 0) {
  if (schema !== Object(schema) || depth > MAX_DEPTH) return {};
  const { $ref, anyOf, oneOf, allOf, ...own } = schema;
  const options = [anyOf ?? oneOf ?? []].flat().filter((option) => option?.type !== "null");
  const referred = String($ref).split("/").slice(1).reduce((at, step) => at?.[step], $ref && root);
  const inner = referred ?? [options, allOf].find((list) => list?.length === 1)?.[0];
  const types = [own.type].flat().filter((type) => type && type !== "null");
  return {
    ...plain(inner, root, depth + 1),
    ...own,
    ...(options.length > 1 && { anyOf: options }),
    ...(types.length === 1 && { type: types[0] }),
  };
}

export const isRequired = (schema, name) => Array.isArray(schema.required) && schema.required.includes(name);

/** The names of the parameters that paging sets. */
export const cursors = (schema) =>
  Object.keys(schema.properties ?? {}).filter((name) => plain(schema.properties[name], schema).format === "cursor");

/** The shape of the JSON that fits a schema, for a person to follow. `?` marks an optional member. */
export function outline(whole, root) {
  let left = MAX_OUTLINED;

  function members(schema, indent, depth) {
    const lines = Object.entries(schema.properties).map(([name, declared]) => {
      const { description } = plain(declared, root);
      const comment = description ? `${indent}  // ${String(description).split("\n")[0]}\n` : "";
      const mark = isRequired(schema, name) ? "" : "?";
      return `${comment}${indent}  ${JSON.stringify(name)}${mark}: ${shape(declared, `${indent}  `, depth + 1)}`;
    });
    return `{\n${lines.join(",\n")}\n${indent}}`;
  }

  function shape(declared, indent, depth) {
    if (depth > MAX_DEPTH || left-- <= 0) return "…";
    const schema = plain(declared, root);
    const values = "const" in schema ? [schema.const] : schema.enum;
    if (Array.isArray(values)) return values.map((value) => JSON.stringify(value)).join(" | ");
    if (Object.keys(schema.properties ?? {}).length) return members(schema, indent, depth);
    if (schema.anyOf) return schema.anyOf.map((option) => shape(option, indent, depth + 1)).join(" | ");
    if (schema.type === "array") return `[${shape(schema.items, indent, depth + 1)}, …]`;
    return [schema.type ?? "any"].flat().join(" | ");
  }

  return shape(whole, "", 0);
}
