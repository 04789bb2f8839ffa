// A log, drawn as a terminal would leave it: in colour, with a line that was redrawn shown once.

import { cell } from "./cells.js";
import { h } from "./dom.js";

/** A control sequence, a title or a link, another escape, a control character, or text. */
const TOKEN =
  /\x1b\[(?<parameters>[0-?]*)[ -/]*(?<command>[@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]?|[\x07\x08\r\n]|(?<text>[^\x1b\x07\x08\r\n]+)/g;
const RESET = "\x1bc";
const PLAIN = {};
const STYLES = {
  1: { "font-weight": "bold" },
  2: { opacity: 0.7 },
  3: { "font-style": "italic" },
  4: { "text-decoration": "underline" },
  22: { "font-weight": "", opacity: "" },
  23: { "font-style": "" },
  24: { "text-decoration": "" },
  39: { color: "" },
  49: { background: "" },
};

/** The program did not know the page's theme, so an exact colour is drawn toward the text's own. */
const exact = (rgb) => `color-mix(in srgb, rgb(${rgb.join(" ")}) 65%, var(--ink))`;

function indexed(index) {
  if (index < 16) return index === 8 ? "var(--faint)" : `var(--ansi-${index % 8})`;
  if (index >= 232) return "var(--faint)";
  return exact([36, 6, 1].map((step) => (Math.floor((index - 16) / step) % 6) * 51));
}

/** The style after a "select graphic rendition" sequence, such as `1;31`, `38;5;208` or `38:2::1:2:3`. */
function restyled(style, parameters) {
  const codes = parameters.split(";");
  while (codes.length) {
    const [code, ...own] = codes.shift().split(":").map(Number);
    const [group, digit] = [Math.floor(code / 10), code % 10];
    let colour;
    if (code === 38 || code === 48) {
      const [mode, ...values] = own.length ? own : codes.splice(0, Number(codes[0]) === 5 ? 2 : 4).map(Number);
      colour = mode === 5 ? indexed(values[0]) : exact(values.slice(-3));
    } else if ([3, 4, 9, 10].includes(group) && digit < 8) colour = indexed(digit + (group > 4 ? 8 : 0));
    const painted = group === 4 || group === 10 ? { background: `color-mix(in srgb, ${colour} 22%, transparent)` } : { color: colour };
    style = code === 0 ? PLAIN : { ...style, ...(colour ? painted : STYLES[code]) };
  }
  return style;
}

/** Lines of `[text, style]`. Columns are not tracked: text written at a line's start replaces the line. */
function screen(printed) {
  const lines = [[]];
  let [row, top, atStart, style] = [0, 0, true, PLAIN];
  function moveTo(wanted) {
    row = Math.max(top, Math.min(wanted, lines.length - 1));
    atStart = true;
  }
  for (const { 0: token, groups } of printed.matchAll(TOKEN)) {
    const { text, command, parameters } = groups;
    const count = Number(parameters) || 1;
    if (text) {
      if (atStart) lines[row] = [];
      lines[row].push([text, style]);
      atStart = false;
    } else if (token === "\n") {
      if (row === lines.length - 1) lines.push([]);
      moveTo(row + 1);
    } else if (token === "\r" || (command === "G" && count === 1)) moveTo(row);
    else if (token === "\b" && !atStart) {
      const [last, lastStyle] = lines[row].pop() ?? [""];
      if (last.length > 1) lines[row].push([last.slice(0, -1), lastStyle]);
    } else if (token === RESET) {
      if (lines.at(-1).length) lines.push([]);
      [top, style] = [lines.length - 1, PLAIN];
      moveTo(top);
    } else if (command === "m") style = restyled(style, parameters);
    else if (command === "A" || command === "F") moveTo(row - count);
    else if (command === "B" || command === "E") moveTo(row + count);
    else if (command === "K" && (atStart || Number(parameters))) lines[row] = [];
    else if (command === "J" && !Number(parameters)) lines.length = row + 1;
  }
  return lines;
}

/** Neighbouring plain text is one node, so a log without colours is cheap to draw and to update. */
function elements(lines) {
  const parts = [""];
  for (const [row, line] of lines.entries()) {
    if (row) parts[parts.length - 1] += "\n";
    for (const [text, style] of line) {
      if (Object.values(style).some(Boolean)) parts.push(h("span", { style }, text), "");
      else parts[parts.length - 1] += text;
    }
  }
  return parts;
}

export const log = ({ text, links, from_start: fromStart }, scope) => [
  links && h("p.paging", {}, links.map((link) => cell(link, scope))),
  h("pre.panel.log", { tabindex: 0, "data-from-start": fromStart }, elements(screen(text))),
];
