"use strict";
// The center renders and escapes everything. This script only asks again and patches the page.

const MIN_PAUSE = 1000, MAX_PAUSE = 15000, SESSION_PAUSE = 3000, TYPING_PAUSE = 150;
const TIMEOUT = 10000;
const liveParts = [...document.querySelectorAll("[data-live]")];
const filter = document.getElementById("filter");
let pointed = "", timer, request;

// Returns an element's children by keys that stay the same when others come and go.
function childrenByKey(parent) {
  const children = new Map(), counts = new Map();
  let key = "";
  for (const child of parent.childNodes) {
    const isElement = child.nodeType === Node.ELEMENT_NODE;
    const name = isElement ? `${child.nodeName} ${child.dataset.key ?? child.id}` : `after ${key}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    key = `${counts.get(name)} ${name}`;
    children.set(key, child);
  }
  return children;
}

// Makes `shown` equal to `fresh` in place, so that focus, selection and scrolling stay as they are.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) return patchText(shown, fresh.data);
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const before = childrenByKey(shown), after = childrenByKey(fresh);
  for (const [key, child] of before) if (!after.has(key)) child.remove();
  let next = shown.firstChild;
  for (const [key, child] of after) {
    const kept = before.get(key);
    if (kept) patch(kept, child);
    if (kept === next) next = next.nextSibling;
    else shown.insertBefore(kept ?? child, next);
  }
}

function patchText(shown, text) {
  const old = shown.data, shorter = Math.min(old.length, text.length);
  let head = 0, tail = 0;
  while (head < shorter && old[head] === text[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  shown.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

// Writes the line of the node that is pointed at. If it has no cell now, the center's line stays.
function describe(page) {
  const cell = page.querySelector(`#grid [data-key="${CSS.escape(pointed)}"]`);
  if (cell) page.getElementById("detail").textContent = cell.title;
}

async function refresh(signal) {
  const address = new URL(liveParts.length ? location.href : "session", location.href);
  if (pointed) address.searchParams.set("pointed", pointed);
  const response = await fetch(address, { signal, redirect: "manual" });
  // The login has ended. Reloading leads to the login form, and from there back to this page.
  if (response.type === "opaqueredirect") return location.reload();
  if (!liveParts.length) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.status === 404 && page.getElementById("error")) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  if (pointed) describe(page);
  keepingFocusInPlace(() => liveParts.forEach((part) => patch(part, page.getElementById(part.id))));
}

// Scrolls by as much as the change moves the focused control.
// The top of the page stays in view, unless someone is filtering.
function keepingFocusInPlace(change) {
  const focused = document.activeElement, { top } = focused.getBoundingClientRect();
  const isInView = (scrollY > 0 || filter?.contains(focused)) && top >= 0 && top < innerHeight;
  change();
  if (isInView && focused.isConnected) scrollBy(0, focused.getBoundingClientRect().top - top);
}

async function keepFresh() {
  if (document.hidden) return;
  const began = performance.now(), ours = (request = new AbortController());
  const deadline = setTimeout(() => ours.abort(), TIMEOUT);
  const isFresh = await refresh(ours.signal).then(() => true, () => false);
  clearTimeout(deadline);
  if (request !== ours) return;
  document.getElementById("stale").hidden = isFresh || !liveParts.length;
  // A slow answer means many nodes, who need the center more than this page does.
  const pause = Math.min(4 * (performance.now() - began), MAX_PAUSE);
  refreshIn(Math.max(pause, liveParts.length ? MIN_PAUSE : SESSION_PAUSE));
}

// Drops the request under way, whose answer may be for an earlier filter.
function refreshIn(pause) {
  request?.abort();
  request = null;
  clearTimeout(timer);
  timer = setTimeout(keepFresh, pause);
}

function applyFilter(event) {
  event.preventDefault();
  const address = new URL(location.href), fields = new FormData(filter);
  for (const { name } of filter.elements) {
    if (fields.get(name)) address.searchParams.set(name, fields.get(name));
    else address.searchParams.delete(name);
  }
  address.searchParams.delete("page");
  history.replaceState(null, "", address);
  refreshIn(TYPING_PAUSE);
}

function point({ target }) {
  if (!target.matches("#grid .cell")) return;
  pointed = target.dataset.key;
  describe(document);
}

if (filter) {
  for (const type of ["input", "submit"]) filter.addEventListener(type, applyFilter);
  // A "pointerover" also comes when a refresh moves another cell under a pointer that is at rest.
  for (const type of ["pointermove", "pointerdown"]) document.addEventListener(type, point);
}
if (document.querySelector("#logout") && !document.querySelector("#error")) {
  document.addEventListener("visibilitychange", () => refreshIn(0));
  refreshIn(MIN_PAUSE);
}
