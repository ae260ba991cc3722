import { patchChildren } from "./patch.js";
import { Panel, badge, setBadge, setText } from "./table.js";

function bytes(n) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; n >= 1024 && unit < units.length - 1; unit++) n /= 1024;
  return `${unit ? n.toFixed(1) : n} ${units[unit]}`;
}

const tones = { Ready: "good", Uncached: "plain", Unknown: "plain" };

const number = (title, cell) => ({ title, cell, className: "number" });

const panel = new Panel("cache", [
  { title: "Resource", cell: (r) => r.resource, className: "name" },
  { title: "State", cell: (r) => [badge(tones[r.state] ?? "wait", r.state), r.cause ? ` ${r.cause}` : ""], className: "wide" },
  number("Objects", (r) => `${r.storedObjects ?? "–"}${r.unreadable ? ` (${r.unreadable} unreadable)` : ""}`),
  number("Watchers", (r) => (r.laggingWatchers ? `${r.watchers} (${r.laggingWatchers} lagging)` : r.watchers)),
  number("History", (r) => `${r.historyEvents} events`),
  number("Rebuilds", (r) => r.rebuilds),
  number("Entries", (r) => bytes(r.memory.entries)),
  number("Encodings", (r) => bytes(r.memory.frames + r.memory.shared)),
  number("Revision", (r) => r.revision),
]);

let shown = [];

function show(resources, summary, tone, words) {
  patchChildren(panel.body, resources.map((r) => panel.row(`${r.group}/${r.resource}/${r.version}`, r)));
  shown = resources;
  setText(panel.summary, summary);
  setBadge(panel.badge, tone, words);
}

export const clearStatus = () => show([], "", "wait", "Waiting");

export const isBehind = ({ resources }) => resources.some((r) => !["Ready", "Uncached"].includes(r.state));

// showStatus takes the status view, or null if it gave no answer.
export function showStatus(status) {
  if (!status) return show(shown.map((r) => ({ ...r, state: "Unknown", cause: "" })), "", "wait", "Unavailable");
  const { budget, entries, decoded, ...budgeted } = status.memory;
  const used = Object.values(budgeted).reduce((sum, n) => sum + n, 0);
  const verdict = isBehind(status) ? ["wait", "Behind"] : ["good", "Current"];
  show(status.resources, `${bytes(used)} of a ${bytes(budget)} budget`, ...verdict);
}

// fetchStatus returns {status}, which is null if there was no answer; or {signedOut}.
export async function fetchStatus() {
  try {
    const response = await fetch("/debug/crowsnest", { signal: AbortSignal.timeout(10_000) });
    if (response.status === 401) return { signedOut: true };
    return { status: response.ok ? await response.json() : null };
  } catch {
    return { status: null };
  }
}
