// The parts that all views share: values, links and notices.

import { h } from "./dom.js";
import { toText } from "./json.js";
import { address } from "./routes.js";

export const notice = (text, tone = "error") => h("p.notice", { "data-tone": tone, role: "alert" }, toText(text));

export const linked = (link, scope, content) => (link ? h("a", { href: address(scope.rib.id, link) }, content) : content);

function time(text) {
  const moment = new Date(text);
  if (Number.isNaN(moment.getTime())) return text;
  const isToday = moment.toDateString() === new Date().toDateString();
  const style = isToday ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" };
  return h("time", { datetime: text, title: text }, moment.toLocaleString([], style));
}

export function cell(value, scope) {
  if (value == null) return null;
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value.text !== "string") return toText(value);
  const { text, tone, style, link } = value;
  const styled = style === "code" ? h("code", {}, text) : style === "time" ? time(text) : text;
  return linked(link, scope, tone ? h("span.badge", { "data-tone": tone }, styled) : styled);
}
