// JSON in which a large integer, such as an id, keeps every digit.

export const parse = (text) =>
  JSON.parse(text, (_, value, context) => {
    const rounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
    return rounded ? JSON.rawJSON(context.source) : value;
  });

export const toText = (value, indent) => (typeof value === "string" ? value : JSON.stringify(value, null, indent));
