import { Panel, badge, setBadge, setText } from "./table.js";

function bytes(n) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; n >= 1024 && unit < units.length - 1; unit++) n /= 1024;
  return `${unit ? n.toFixed(1) : n} ${units[unit]}`;
}

const tones = { Ready: "good", Unknown: "plain" };

const number = (title, cell) => ({ title, cell, className: "number" });

const panel = new Panel("cache", [
  { title: "Resource", cell: (r) => r.resource, className: "name" },
  { title: "State", cell: (r) => [badge(tones[r.state] ?? "wait", r.state), r.cause ? ` ${r.cause}` : ""], className: "wide" },
  number("Objects", (r) => (r.unreadable ? `${r.objects} (${r.unreadable} unreadable)` : r.objects)),
  number("Watchers", (r) => (r.laggingWatchers ? `${r.watchers} (${r.laggingWatchers} lagging)` : r.watchers)),
  number("History", (r) => `${r.historyEvents} events`),
  number("Rebuilds", (r) => r.rebuilds),
  number("Entries", (r) => bytes(r.memory.entries)),
  number("Encodings", (r) => bytes(r.memory.frames + r.memory.shared)),
  number("Revision", (r) => r.revision),
]);

let shown = [];

function show(resources, summary, tone, words) {
  // Rows that stay as they are keep the reader's selection.
  if (JSON.stringify(resources) !== JSON.stringify(shown)) panel.body.replaceChildren(...resources.map((r) => panel.row(r)));
  shown = resources;
  setText(panel.summary, summary);
  setBadge(panel.badge, tone, words);
}

export const clearStatus = () => show([], "", "wait", "Waiting");

// refreshStatus shows the cache's status view, and returns its resources, or null for no answer.
export async function refreshStatus() {
  try {
    const response = await fetch("/debug/crowsnest", { signal: AbortSignal.timeout(10_000) });
    if (!response.ok) throw new Error(response.statusText);
    const { resources, memory } = await response.json();
    const { budget, entries, ...budgeted } = memory;
    const used = Object.values(budgeted).reduce((sum, n) => sum + n, 0);
    show(resources, `${bytes(used)} of a ${bytes(budget)} budget`, "good", "Current");
    return resources;
  } catch {
    show(shown.map((r) => ({ ...r, state: "Unknown", cause: "" })), "", "wait", "Unavailable");
    return null;
  }
}
