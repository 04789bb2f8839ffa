// Signs in a tab that was opened from a link, since it starts with an empty `sessionStorage`.
// Tabs may be signed in to different projects, so only the one that was used last hands its token over.

import { isSignedIn, TOKEN } from "./api.js";

const tabs = new BroadcastChannel("keelson-tabs");
let wasUsedLast = false;
let onToken;

function used() {
  if (wasUsedLast || !isSignedIn()) return;
  wasUsedLast = true;
  tabs.postMessage({ type: "used" });
}

/** `then` is called if another tab answers. */
export function askForToken(then) {
  onToken = then;
  tabs.postMessage({ type: "ask" });
}

tabs.onmessage = ({ data }) => {
  if (data.type === "used") wasUsedLast = false;
  if (data.type === "ask" && wasUsedLast) tabs.postMessage({ type: "token", token: sessionStorage.getItem(TOKEN) });
  if (data.type === "token" && onToken && !isSignedIn()) {
    sessionStorage.setItem(TOKEN, data.token);
    onToken();
  }
};
for (const type of ["pointerdown", "keydown"]) addEventListener(type, used);
