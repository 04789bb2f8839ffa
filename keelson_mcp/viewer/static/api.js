// All requests to the host. Each carries the operator's token.

import { parse, toText } from "./json.js";

export const TOKEN = "keelson-token";
const RETRY_MS = [250, 1000, 3000];

/** Announces `signed-out`, and `connection` with a detail of "live", "lost" or "". */
export const host = new EventTarget();

const openSocket = (path) =>
  new WebSocket(location.origin.replace("http", "ws") + path, ["keelson", `bearer.${sessionStorage.getItem(TOKEN)}`]);

let tabSocket;

/** The host keeps the server processes that this tab started for as long as this socket is open. */
function holdTab() {
  if (!tabSocket || tabSocket.readyState === WebSocket.CLOSED) tabSocket = openSocket("/api/session/ws");
}

async function request(path, body) {
  const token = sessionStorage.getItem(TOKEN);
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
  }).catch(() => {
    throw new Error("The host does not answer. Run `keelson-mcp ui` to start it.");
  });
  if (response.status === 401) host.dispatchEvent(new Event("signed-out"));
  else if (token && response.ok) holdTab();
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const answer = isJson ? parse(await response.text()) : { error: `The host answered ${response.status}.` };
  if (!response.ok) throw new Error([answer.error, answer.remedy].filter(Boolean).join(" "));
  return answer;
}

export const isSignedIn = () => TOKEN in sessionStorage;

export async function signIn(ticket) {
  sessionStorage.setItem(TOKEN, (await request("/api/session", { ticket })).token);
}

export const query = (params) =>
  new URLSearchParams(
    Object.entries(params).flatMap(([name, value]) => (value == null ? [] : [[name, toText(value)]])),
  ).toString();

export const ribs = async () => (await request("/api/ribs")).ribs;
export const read = async (block, pairs) => (await request(`/api/b/${block}?${new URLSearchParams(pairs)}`)).data;
export const act = async (block, action, values) => (await request(`/api/b/${block}/${action}`, values)).data;

/** Receive a key's frames until `signal` aborts. A hidden tab disconnects, so that composers can pause. */
export function watch(key, signal, hear) {
  const announce = (detail) => host.dispatchEvent(new CustomEvent("connection", { detail }));
  let socket, timer;
  let failures = 0;

  function release() {
    clearTimeout(timer);
    if (!socket) return;
    socket.onmessage = socket.onclose = null;
    // Browsers report an error for a socket that is closed while it opens.
    socket.onopen = ({ target }) => target.close();
    if (socket.readyState === WebSocket.OPEN) socket.close();
  }

  function connect() {
    release();
    if (document.hidden) return;
    socket = openSocket(`/api/snapshots/${encodeURIComponent(key)}/ws`);
    socket.onopen = () => announce("live");
    socket.onmessage = ({ data }) => {
      failures = 0;
      hear(parse(data));
    };
    socket.onclose = () => {
      announce("lost");
      timer = setTimeout(connect, RETRY_MS[failures++] ?? RETRY_MS.at(-1));
    };
  }

  document.addEventListener("visibilitychange", connect, { signal });
  signal.addEventListener("abort", () => {
    release();
    announce("");
  });
  connect();
}
