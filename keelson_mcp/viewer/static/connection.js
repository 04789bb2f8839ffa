// Shows whether the page is live. While the host is gone, the page says that it is out of date.

import * as api from "./api.js";
import { h } from "./dom.js";

const [main, status] = ["main", "#connection"].map((name) => document.querySelector(name));
const offline = () => main.querySelector(":scope > .offline");

function markOutOfDate() {
  if (status.dataset.tone !== "warn" || offline()) return;
  const since = new Date().toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  const text = `The host does not answer, so this page is from before ${since}. To start it, run `;
  main.prepend(h("p.notice.offline", { "data-tone": "warn", role: "alert" }, text, h("code", {}, "keelson-mcp ui"), "."));
}

/** A socket cannot tell a stopped host from one that rejects the token. The request that `probe` makes can. */
export function showConnection(probe) {
  api.host.addEventListener("connection", ({ detail }) => {
    status.dataset.tone = { live: "ok", lost: "warn" }[detail] ?? "";
    status.textContent = { live: "Live", lost: "Reconnecting" }[detail] ?? "";
    if (detail === "lost") probe().catch(markOutOfDate);
    else offline()?.remove();
  });
}
