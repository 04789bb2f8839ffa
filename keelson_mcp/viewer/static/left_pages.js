// The pages that were left, kept whole: with their scroll positions, drafts and unanswered actions.

const MAX_PAGES = 20;
const kept = new Map();

/** A kept page is of no use once its rib declares something else. */
const declaration = ({ regions, rib }) => JSON.stringify([regions, rib.blocks, rib.error, rib.auth?.ok]);

/** Call this while the page is still shown, since an element that is removed forgets its scrolling. */
export function keep(address, drawn) {
  const boxes = [document.scrollingElement, ...drawn.element.querySelectorAll(".panel")];
  const positions = boxes.map((box) => [box, box.scrollLeft, box.scrollTop]);
  const isWaiting = Boolean(drawn.element.querySelector(".act [aria-disabled]"));
  // A frame comes back blank. Without its key, the next redraw replaces it.
  for (const frame of drawn.element.querySelectorAll("iframe")) frame.key = null;
  const restoreScroll = () => positions.forEach(([box, left, top]) => box.scrollTo(left, top));
  kept.delete(address);
  kept.set(address, { drawn, isWaiting, restoreScroll });
  if (kept.size > MAX_PAGES) kept.delete(kept.keys().next().value);
}

/** Back and Forward return to a page as it was left. So does a link, if an action there had not answered. */
export function reopen(address, page, isReturn) {
  const found = kept.get(address);
  kept.delete(address);
  return (isReturn || found?.isWaiting) && found && declaration(found.drawn.page) === declaration(page) ? found : null;
}
