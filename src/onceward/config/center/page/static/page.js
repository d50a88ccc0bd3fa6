"use strict";

const SHORTEST_PAUSE = 1000;
const filter = document.getElementById("filter");
const shown = new Map(
  [...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]),
);

function applyFilter() {
  const wanted = filter.value.trim().toLowerCase();
  const cells = [...document.querySelectorAll("#grid .cell")];
  const found = new Set(cells.filter((cell) => cell.title.toLowerCase().includes(wanted)));
  cells.forEach((cell) => cell.classList.toggle("dimmed", !found.has(cell)));
  if (wanted) describe(found.size === 1 ? [...found][0].title : `${found.size} nodes match.`);
}

function describe(text) {
  document.getElementById("detail").textContent = text;
}

// The center renders and escapes everything. This only swaps the parts that have changed.
async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
  if (response.redirected) return location.assign(response.url);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const [id, before] of shown) {
    const part = page.getElementById(id);
    if (part.innerHTML === before) continue;
    shown.set(id, part.innerHTML);
    document.getElementById(id).replaceWith(part);
    if (id === "grid") applyFilter();
  }
}

async function keepFresh() {
  const began = performance.now();
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  // A slow answer means many nodes, who need the center more than this page does.
  setTimeout(keepFresh, Math.min(Math.max(SHORTEST_PAUSE, 4 * (performance.now() - began)), 5000));
}

if (filter) {
  filter.addEventListener("input", applyFilter);
  document.addEventListener("pointerover", ({ target }) => {
    if (target.matches("#grid .cell")) describe(target.title);
  });
}
if (shown.size) setTimeout(keepFresh, SHORTEST_PAUSE);
