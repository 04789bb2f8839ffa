// A graph with no cycle, drawn in layers from left to right.

import { h, svg } from "./dom.js";
import { address } from "./routes.js";

const [WIDTH, HEIGHT, ACROSS, DOWN, MARGIN] = [168, 52, 52, 18, 20];

/** Place each node one layer after its last predecessor, near their average height. */
function layout(nodes, edges) {
  const incoming = Map.groupBy(edges, ([, to]) => to);
  const before = (id) => (incoming.get(id) ?? []).map(([from]) => from);
  const depths = new Map();
  function depth(id) {
    if (!depths.has(id)) depths.set(id, Math.max(-1, ...before(id).map(depth)) + 1);
    return depths.get(id);
  }
  const layers = Object.values(Object.groupBy(nodes, ({ id }) => depth(id)));
  const tallest = Math.max(...layers.map((layer) => layer.length));
  const places = new Map();
  const pull = ({ id }) => before(id).reduce((sum, from) => sum + places.get(from).y, 0) / (before(id).length || 1);
  layers.forEach((layer, column) =>
    layer
      .sort((a, b) => pull(a) - pull(b))
      .forEach(({ id }, row) => {
        const y = MARGIN + (row + (tallest - layer.length) / 2) * (HEIGHT + DOWN);
        places.set(id, { x: MARGIN + column * (WIDTH + ACROSS), y });
      }),
  );
  const width = 2 * MARGIN + layers.length * (WIDTH + ACROSS) - ACROSS;
  return { places, before, width, height: 2 * MARGIN + tallest * (HEIGHT + DOWN) - DOWN };
}

/** In each layer that it skips, an edge passes through the nearest gap between nodes. */
function edge(from, to, columns) {
  let [x, y] = [from.x + WIDTH, from.y + HEIGHT / 2];
  const steps = [`M${x} ${y}`];
  const bend = (end) => steps.push(`C${x + ACROSS / 2} ${y} ${x + ACROSS / 2} ${end} ${x + ACROSS} ${end}`);
  for (; x + ACROSS < to.x; x += ACROSS + WIDTH) {
    const gaps = columns.get(x + ACROSS).flatMap((place) => [place.y - DOWN / 2, place.y + HEIGHT + DOWN / 2]);
    const nearest = gaps.reduce((best, gap) => (Math.abs(gap - y) < Math.abs(best - y) ? gap : best));
    bend(nearest);
    steps.push(`h${WIDTH}`);
    y = nearest;
  }
  bend(to.y + HEIGHT / 2);
  return svg("path", { d: `${steps.join("")}m-6 -4l6 4l-6 4` });
}

export function graph({ nodes, edges = [], chosen }, scope) {
  const { places, before, width, height } = layout(nodes, edges);
  const box = ({ id, label = id, state, tone, link }) => {
    const { x, y } = places.get(id);
    const style = { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
    const title = before(id).length ? `${label}, after ${before(id).join(", ")}` : label;
    const href = link && address(scope.rib.id, link);
    const attributes = { key: id, style, title, href, "data-tone": tone, "aria-current": id === chosen && "true" };
    return h(link ? "a.node" : "div.node", attributes, h("strong", {}, label), state && h("small", {}, state));
  };
  const columns = Map.groupBy(places.values(), ({ x }) => x);
  const lines = edges.map(([from, to]) => edge(places.get(from), places.get(to), columns));
  return h("div.panel.graph", { tabindex: 0 }, svg("svg", { width, height, "aria-hidden": "true" }, lines), nodes.map(box));
}
