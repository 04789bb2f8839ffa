// A line chart over evenly spaced labels.

import { h, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [960, 230, 56, 36, 12, 28];
const MAX_LABELS = 8;
const MAX_DOTS = 60;

/** Round axis values whose range includes zero and every point. */
function ticks(values) {
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const rough = (high - low || 1) / 4;
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  const first = Math.floor(low / step);
  const count = Math.max(2, Math.ceil(high / step) - first + 1);
  return Array.from({ length: count }, (_, at) => (first + at) * step);
}

export function chart({ labels, series, title }) {
  const marks = ticks(Object.values(series).flat().filter((value) => value != null));
  const x = (at) => LEFT + (WIDTH - LEFT - RIGHT) * (labels.length > 1 ? at / (labels.length - 1) : 0.5);
  const y = (value) => TOP + ((HEIGHT - TOP - BOTTOM) * (marks.at(-1) - value)) / (marks.at(-1) - marks[0]);
  const short = new Intl.NumberFormat([], { notation: "compact", maximumSignificantDigits: 3 });
  const grid = marks.map((mark) => [
    svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(mark), y2: y(mark) }),
    svg("text", { x: LEFT - 10, y: y(mark) + 4, "text-anchor": "end" }, short.format(mark)),
  ]);
  const stride = Math.ceil(labels.length / MAX_LABELS);
  const axis = labels.map(
    (label, at) => at % stride === 0 && svg("text", { x: x(at), y: HEIGHT - 6, "text-anchor": "middle" }, label),
  );
  const colour = (index) => ({ color: `var(--series-${index})` });
  const lines = Object.entries(series).map(([name, values], index) => {
    const steps = values.map((value, at) => (value == null ? "" : `${values[at - 1] == null ? "M" : "L"}${x(at)} ${y(value)}h0`));
    const dot = (value, at) =>
      value != null && svg("circle", { cx: x(at), cy: y(value), r: 3 }, svg("title", {}, `${name}, ${labels[at]}: ${value}`));
    return svg("g", { style: colour(index) }, svg("path", { d: steps.join("") }), values.length <= MAX_DOTS && values.map(dot));
  });
  const legend = Object.keys(series).map((name, index) => h("span", {}, h("i", { style: colour(index) }), name));
  const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title ?? "Chart" };
  return h("figure.panel.chart", {}, svg("svg", attributes, grid, axis, lines), h("figcaption", {}, legend));
}
