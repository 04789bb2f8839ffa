// The entry point: signing in, the list of pages, and which one is open.

import * as api from "./api.js";
import { showConnection } from "./connection.js";
import { h, patch } from "./dom.js";
import { keep, reopen } from "./left_pages.js";
import { markdown } from "./markdown.js";
import { drawPage } from "./page.js";
import { BUILT_IN, current, pages } from "./routes.js";
import { askForToken } from "./tabs.js";

const [nav, main] = ["nav", "main"].map((name) => document.querySelector(name));
const SIGN_IN = "Run `keelson-mcp ui` for a link to this page. Each link works once.";
let ribs = [];
let visit = new AbortController();
let shown;

function leave() {
  visit.abort();
  visit = new AbortController();
  return visit.signal;
}

function say(title, text) {
  main.replaceChildren(h("div.message", {}, h("h1", {}, title), markdown(text)));
}

function signOut() {
  leave();
  patch(nav);
  say("Not signed in", SIGN_IN);
}

async function learnRibs() {
  ribs = (await api.ribs()).sort((a, b) => (b.id === BUILT_IN) - (a.id === BUILT_IN));
}

function wanted() {
  const all = ribs.flatMap(pages);
  return current().id ? all.find(({ id }) => id === current().id) : all[0];
}

function drawNav() {
  const open = wanted()?.parent ?? wanted();
  const entry = ({ id, title }) => h("a", { key: id, href: `#/${id}`, "aria-current": id === open?.id && "page" }, title);
  const groups = ribs.map((rib) => {
    const listed = pages(rib).filter((page) => !page.parent);
    const heading = h("h2", { "data-tone": rib.error && "error" }, rib.title);
    return listed.length > 0 && h("div", { key: rib.id }, heading, listed.map(entry));
  });
  patch(nav, groups);
}

async function open(change) {
  if (change && shown?.element.isConnected) keep(new URL(change.oldURL).hash, shown);
  shown = null;
  const isReturn = history.state?.visited;
  const signal = leave();
  try {
    const ticket = new URLSearchParams(location.hash.slice(1)).get("ticket");
    if (ticket) {
      history.replaceState(null, "", "/");
      await api.signIn(ticket);
    }
    history.replaceState({ visited: true }, "");
    if (!api.isSignedIn()) {
      askForToken(open);
      return signOut();
    }
    await learnRibs();
  } catch (error) {
    if (!signal.aborted) say("The viewer cannot open", error.message);
    return;
  }
  if (signal.aborted) return;
  drawNav();
  const page = wanted();
  if (!page) return say("No such page", "Its rib may have been removed. `keelson-mcp rib list` shows those there are.");
  const left = reopen(location.hash, page, isReturn);
  shown = left?.drawn ?? drawPage(page, ribs);
  main.replaceChildren(shown.element);
  shown.start(signal);
  main.focus({ preventScroll: true });
  if (left) left.restoreScroll();
  else scrollTo(0, 0);
}

api.host.addEventListener("signed-out", signOut);
showConnection(() => learnRibs().then(drawNav));
history.scrollRestoration = "manual";
addEventListener("hashchange", (change) => {
  if (shown?.element.isConnected && shown.updateInPlace()) history.replaceState({ visited: true }, "");
  else open(change);
});
addEventListener("keydown", (event) => {
  const filter = main.querySelector(".filter :is(input, select)");
  if (event.key !== "/" || !filter || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  filter.focus();
});
open();
