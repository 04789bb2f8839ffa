// Redraws a region, and keeps what the reader was looking at in its place.

import { patch } from "./dom.js";

const END_SLACK_PX = 24;

const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < END_SLACK_PX;

/** How far a node's middle is from the middle of what its graph shows, across and down. */
function offCentre({ offsetLeft, offsetTop, offsetWidth, offsetHeight, parentElement: box }) {
  return [
    offsetLeft + offsetWidth / 2 - box.scrollLeft - box.clientWidth / 2,
    offsetTop + offsetHeight / 2 - box.scrollTop - box.clientHeight / 2,
  ];
}

function isInSight(node) {
  const [across, down] = offCentre(node).map(Math.abs);
  const { clientWidth, clientHeight } = node.parentElement;
  return 2 * across < clientWidth + node.offsetWidth && 2 * down < clientHeight + node.offsetHeight;
}

/**
 * A log, or a page that follows its rows, keeps its end in sight, and a graph its chosen node, unless the
 * reader has scrolled away from that. A form in use stays put.
 */
export function redraw(body, ...content) {
  const logs = () => [...body.querySelectorAll(".log:not([data-from-start])")];
  const chosen = () => [...body.querySelectorAll(".node[aria-current]")];
  const held = new Set(logs().filter((log) => !isAtEnd(log)));
  const wasChosen = new Set(chosen());
  const writing = body.querySelector("form:focus-within");
  const top = writing?.getBoundingClientRect().top;
  for (const node of wasChosen) if (!isInSight(node)) held.add(node.parentElement);
  const wasAtEnd = isAtEnd(document.scrollingElement);
  patch(body, content);
  for (const log of logs()) if (!held.has(log)) log.scrollTop = log.scrollHeight;
  for (const node of chosen()) {
    const graph = node.parentElement;
    const isNew = ![...wasChosen].some((old) => old.parentElement === graph);
    if (isNew || !(held.has(graph) || isInSight(node))) graph.scrollBy(...offCentre(node));
  }
  if (wasAtEnd && body.querySelector("[data-follow]")) scrollTo(0, document.scrollingElement.scrollHeight);
  else if (writing?.isConnected && top < innerHeight) scrollBy(0, writing.getBoundingClientRect().top - top);
}
