// Which pages there are, and their addresses: #/<rib>.<surface>?<parameters of its reads>.

import { query } from "./api.js";

export const BUILT_IN = "host";

export function address(rib, { surface, params = {} }) {
  const search = query(params);
  return `#/${surface.includes(".") ? surface : `${rib}.${surface}`}${search && `?${search}`}`;
}

export function current() {
  const [, id, search] = location.hash.match(/^#\/([^?]*)\??(.*)/) ?? [];
  return { id, params: Object.fromEntries(new URLSearchParams(search)) };
}

/** The parameters of all the reads on a page, as one schema. */
function parameters(rib, regions) {
  const schemas = regions.flatMap(({ kind, name }) => (kind === "block" && rib.blocks[name].read?.schema) || []);
  const merged = (key) => Object.assign({}, ...schemas.map((schema) => schema[key]));
  const required = schemas.flatMap((schema) => schema.required ?? []);
  return { properties: merged("properties"), $defs: merged("$defs"), required };
}

function surfaces(rib) {
  if (Object.keys(rib.surfaces).length) return rib.surfaces;
  const regions = Object.keys(rib.blocks).map((name) => ({ kind: "block", name }));
  return regions.length || rib.error ? { home: { title: rib.title, regions } } : {};
}

/** A surface `runs-one` that needs a parameter is a detail of `runs`, and is reached by links alone. */
export function pages(rib) {
  const all = Object.entries(surfaces(rib)).map(([name, { title, regions }]) => ({
    id: `${rib.id}.${name}`,
    schema: parameters(rib, regions),
    rib,
    title,
    regions,
  }));
  for (const page of all.filter(({ schema }) => schema.required.length)) {
    page.parent = all.find(({ id }) => page.id.startsWith(`${id}-`));
  }
  return all;
}
