import { Panel, badge, setBadge } from "./table.js";

function bytes(n) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; n >= 1024 && unit < units.length - 1; unit++) n /= 1024;
  return `${unit ? n.toFixed(1) : n} ${units[unit]}`;
}

const number = (title, cell) => ({ title, cell, className: "number" });

const panel = new Panel("cache", [
  { title: "Resource", cell: (r) => r.resource, className: "name" },
  { title: "State", cell: (r) => [badge(r.state === "Ready" ? "good" : "wait", r.state), " ", r.cause ?? ""] },
  number("Objects", (r) => (r.unreadable ? `${r.objects} (${r.unreadable} unreadable)` : r.objects)),
  number("Watchers", (r) => (r.laggingWatchers ? `${r.watchers} (${r.laggingWatchers} lagging)` : r.watchers)),
  number("History events", (r) => r.historyEvents),
  number("Rebuilds", (r) => r.rebuilds),
  number("Entries", (r) => bytes(r.memory.entries)),
  number("Encodings", (r) => bytes(r.memory.frames)),
  number("Revision", (r) => r.revision),
]);

// refreshStatus shows the cache's status view, and returns its HTTP status, or 0 for no answer.
export async function refreshStatus() {
  let code = 0;
  try {
    const response = await fetch("/debug/crowsnest", { signal: AbortSignal.timeout(10_000) });
    code = response.status;
    if (!response.ok) throw new Error(response.statusText);
    const { resources, memory } = await response.json();
    panel.body.replaceChildren(...resources.map((r) => panel.row(r)));
    panel.summary.textContent = `${bytes(memory.history + memory.decoded + memory.frames)} of a ${bytes(memory.budget)} budget`;
    setBadge(panel.badge, "good", "Current");
  } catch {
    setBadge(panel.badge, "wait", "Unavailable");
  }
  return code;
}
