import { ResourceTable, badge, element, keyed, setBadge, setNotice } from "./table.js";
import { checkSession } from "./session.js";
import { clearStatus, fetchStatus, isBehind, showStatus } from "./status.js";

const api = "/apis/fleet.example.com/v1alpha1";

// kubectl keeps a copy of the whole object in this annotation.
const lastApplied = "kubectl.kubernetes.io/last-applied-configuration";
const pairs = (map = {}) =>
  Object.entries(map)
    .filter(([key]) => key !== lastApplied)
    .map(([key, value]) => keyed(key, element("span", "pair", `${key}=${value}`)));

function docked({ status }) {
  const condition = status?.conditions?.find((c) => c.type === "Docked");
  if (!condition) return badge("plain", "Unknown");
  const tone = condition.status === "True" ? "good" : condition.reason === "AtSea" ? "plain" : "bad";
  const node = badge(tone, condition.reason);
  node.title = condition.message;
  return node;
}

function nameOf({ metadata: { name, deletionTimestamp, finalizers = [] } }) {
  if (!deletionTimestamp) return name;
  const holders = finalizers.length ? element("small", "", ` held by ${finalizers.join(", ")}`) : "";
  return [name, " ", badge("wait", "Deleting"), holders];
}

const name = { title: "Name", cell: nameOf, className: "name" };
const metadata = [
  { title: "Labels", cell: (o) => pairs(o.metadata.labels), className: "wide" },
  { title: "Annotations", cell: (o) => pairs(o.metadata.annotations), className: "wide" },
  { title: "Revision", cell: (o) => o.metadata.resourceVersion, className: "number" },
];

const resources = {
  [`${api}/ships`]: new ResourceTable("ships", [
    name,
    { title: "Namespace", cell: (o) => o.metadata.namespace },
    { title: "Harbor", cell: (o) => o.spec.harbor ?? "–" },
    { title: "Crew", cell: (o) => o.spec.crew ?? 0, className: "number short" },
    { title: "Docked", cell: docked, className: "condition" },
    ...metadata,
  ]),
  [`${api}/harbors`]: new ResourceTable("harbors", [
    name,
    { title: "Country", cell: (o) => o.spec.country ?? "–" },
    { title: "State", cell: (o) => (o.spec.closed ? badge("bad", "Closed") : badge("good", "Open")) },
    ...metadata,
  ]),
};

const tables = Object.values(resources);

// session is the last answer of checkSession, stream is "new", "open" or "broken", and status is
// the last one from fetchStatus.
const state = { session: {}, stream: "new", status: undefined };

// describe returns the header's tone and words, and a notice if they need one.
function describe({ session, stream, status }) {
  const openLink = "Open the link that the server printed when it last started.";
  if (session.signedOut && session.keyRefused) return ["bad", "Key refused", `The server refused the key in this link. ${openLink}`];
  if (session.signedOut) return ["bad", "Signed out", `This browser is not signed in. ${openLink}`];
  if (stream === "broken") return ["wait", "Reconnecting"];
  if (stream === "new" || status === undefined) return ["wait", "Connecting"];
  if (status === null) return ["wait", "No answer"];
  if (isBehind(status)) return ["wait", "Behind etcd"];
  return ["good", "Live"];
}

function update(changes) {
  const [tone, words, notice = ""] = describe(Object.assign(state, changes));
  setBadge(document.getElementById("connection"), tone, words);
  setNotice(document.getElementById("notice"), notice);
  tables.forEach((table) => table.setCurrent(tone === "good"));
}

// position is where the stream resumes. It means something only to the server that it came from.
let position = {};
let closeStream = () => {};

// startAfresh forgets all that came from the server before, and what is still on its way.
function startAfresh(server) {
  position = { server };
  closeStream();
  tables.forEach((table) => table.clear());
  clearStatus();
}

async function refreshStatus() {
  const askedAt = position;
  const { status, signedOut } = await fetchStatus();
  if (position !== askedAt) return;
  if (signedOut) {
    // An open stream outlives the cookie that opened it.
    update({ session: { signedOut } });
    startAfresh();
  } else {
    showStatus(status);
    update({ status });
  }
}

// readStream returns when the stream breaks.
function readStream() {
  const query = new URLSearchParams(Object.keys(resources).map((path) => ["resource", path]));
  if (position.lastEventId) query.set("lastEventId", position.lastEventId);
  const source = new EventSource(`/crowsnest/stream?${query}`);
  source.onopen = () => {
    update({ stream: "open", status: undefined });
    refreshStatus();
  };
  source.onmessage = (message) => {
    position.lastEventId = message.lastEventId;
    const event = JSON.parse(message.data);
    resources[event.resource].apply(event);
  };
  return new Promise((resolve) => {
    source.onerror = closeStream = () => {
      // Left to itself, the browser would resume on whichever server has the address by then.
      source.close();
      update({ stream: "broken" });
      resolve();
    };
  });
}

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function follow() {
  for (; ; await pause(1000)) {
    const session = await checkSession();
    if (session.signedOut || (session.server && session.server !== position.server)) startAfresh(session.server);
    update({ session });
    if (session.server) await readStream();
  }
}

async function pollStatus() {
  for (; ; await pause(2000)) {
    if (position.server) await refreshStatus();
  }
}

follow();
pollStatus();
