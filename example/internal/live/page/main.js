import { ResourceTable, badge, element, setBadge } from "./table.js";
import { refreshStatus } from "./status.js";

const api = "/apis/fleet.example.com/v1alpha1";

// kubectl keeps a copy of the whole object in this annotation.
const lastApplied = "kubectl.kubernetes.io/last-applied-configuration";
const pairs = (map = {}) =>
  Object.entries(map)
    .filter(([key]) => key !== lastApplied)
    .map(([key, value]) => element("span", "pair", `${key}=${value}`));

function docked({ status }) {
  const condition = status?.conditions?.find((c) => c.type === "Docked");
  if (!condition) return badge("plain", "Unknown");
  const tone = condition.status === "True" ? "good" : condition.reason === "AtSea" ? "plain" : "bad";
  const node = badge(tone, condition.reason);
  node.title = condition.message;
  return node;
}

const name = { title: "Name", cell: (o) => o.metadata.name, className: "name" };
const metadata = [
  { title: "Labels", cell: (o) => pairs(o.metadata.labels) },
  { title: "Annotations", cell: (o) => pairs(o.metadata.annotations) },
  { title: "Revision", cell: (o) => o.metadata.resourceVersion, className: "number" },
];

const resources = {
  [`${api}/ships`]: new ResourceTable("ships", [
    name,
    { title: "Namespace", cell: (o) => o.metadata.namespace },
    { title: "Harbor", cell: (o) => o.spec.harbor ?? "–" },
    { title: "Crew", cell: (o) => o.spec.crew ?? 0, className: "number" },
    { title: "Docked", cell: docked },
    ...metadata,
  ]),
  [`${api}/harbors`]: new ResourceTable("harbors", [
    name,
    { title: "Country", cell: (o) => o.spec.country ?? "–" },
    { title: "State", cell: (o) => (o.spec.closed ? badge("bad", "Closed") : badge("good", "Open")) },
    ...metadata,
  ]),
};

let signedOut = false;
let connection = "Connecting";

function showConnection(state = connection) {
  connection = state;
  const live = state === "Live";
  const node = document.getElementById("connection");
  if (signedOut && !live) setBadge(node, "bad", "Signed out");
  else setBadge(node, live ? "good" : "wait", state);
  document.getElementById("signed-out").hidden = live || !signedOut;
  Object.values(resources).forEach((table) => table.setConnected(live));
}

function connect(lastEventId) {
  const query = new URLSearchParams(Object.keys(resources).map((path) => ["resource", path]));
  if (lastEventId) query.set("lastEventId", lastEventId);
  const source = new EventSource(`/crowsnest/stream?${query}`);
  source.onopen = () => showConnection("Live");
  source.onmessage = (message) => {
    lastEventId = message.lastEventId;
    const event = JSON.parse(message.data);
    resources[event.resource].apply(event);
  };
  source.onerror = () => {
    showConnection("Reconnecting");
    // The browser reconnects by itself, unless it got an HTTP error, such as a stopping server's 429.
    if (source.readyState === EventSource.CLOSED) setTimeout(connect, 2000, lastEventId);
  };
}

// signIn trades the key in the link for a cookie that scripts cannot read.
async function signIn() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  history.replaceState(null, "", location.pathname);
  // A failure shows as being signed out.
  await fetch("session", { method: "POST", headers: { Authorization: `Bearer ${key}` } }).catch(() => {});
}

async function pollStatus() {
  // An EventSource does not tell why it failed, but this request does.
  signedOut = (await refreshStatus()) === 401;
  showConnection();
  setTimeout(pollStatus, 2000);
}

// Pasting the link into a tab that shows the page already does not load it again.
addEventListener("hashchange", () => location.reload());
await signIn();
connect();
pollStatus();
