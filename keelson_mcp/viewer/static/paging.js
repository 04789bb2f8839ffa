// The line under a list that is part of a longer one.

import { h } from "./dom.js";
import { address, current } from "./routes.js";

const number = (value) => value.toLocaleString();

function extent({ start, total }, count) {
  if (total == null) return `Showing ${number(count)} of a longer list`;
  const range = start == null || !count ? number(count) : `${number(start + 1)}–${number(start + count)}`;
  return `Showing ${range} of ${number(total)}`;
}

export function paging(given, count, scope) {
  const href = (params) => address(scope.rib.id, { surface: scope.surface, params: { ...current().params, ...params } });
  const link = (text, params) => params && h("a", { key: text, href: href(params) }, text);
  return h("p.paging", {}, h("span", {}, extent(given, count)), link("Previous", given.previous), link("Next", given.next));
}
