import { patch } from "./patch.js";

// Text reaches the document only as text nodes, so nothing in an object can become markup.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// keyed names a node among its siblings, so that it stays when others come and go.
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

export const badge = (tone, text) => element("span", `badge ${tone}`, text);

// Screen readers announce a status whenever it is written, even with the same words.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setBadge(node, tone, text) {
  if (node.className !== `badge ${tone}`) node.className = `badge ${tone}`;
  setText(node, text);
}

// setNotice hides a node that has nothing to say.
export function setNotice(node, text) {
  setText(node, text);
  node.hidden = !text;
}

// Panel is a section of the page with a table. A column is {title, cell(item), className}.
export class Panel {
  constructor(id, columns) {
    const section = document.getElementById(id);
    this.columns = columns;
    this.body = section.querySelector("tbody");
    this.summary = section.querySelector(".summary");
    this.badge = section.querySelector(".title .badge");
    this.error = section.querySelector(".error");
    section.querySelector("thead").append(element("tr", "", ...columns.map((c) => element("th", c.className, c.title))));
  }

  row(key, item) {
    const cells = this.columns.map((c) => {
      const cell = element("td", c.className, ...[c.cell(item)].flat());
      // On a narrow screen, each cell shows its own heading.
      cell.dataset.title = c.title;
      // There, one column holds ten digits.
      if (cell.matches(".number") && /\d{11}/.test(cell.textContent)) cell.classList.add("long");
      return cell;
    });
    return keyed(key, element("tr", "", ...cells));
  }
}

// ResourceTable shows one resource, given its events from the stream.
export class ResourceTable extends Panel {
  #rows = new Map();
  // After a reset, the keys that the new snapshot has not confirmed yet. Their rows stay until
  // it is complete, so that the table does not flicker.
  #unconfirmed = new Set();
  #synced = false;
  #current = false;
  #error = "";
  #errorTimer;

  // setCurrent says whether a change in etcd would reach the table.
  setCurrent(current) {
    this.#current = current;
    this.#showState();
  }

  clear() {
    this.#rows.clear();
    this.body.replaceChildren();
    this.#error = "";
    this.#reset();
    this.#showState();
  }

  #reset() {
    this.#synced = false;
    this.#unconfirmed = new Set(this.#rows.keys());
  }

  apply({ type, object }) {
    this.#error = "";
    switch (type) {
      case "ADDED":
      case "MODIFIED":
        this.#put(object);
        break;
      case "DELETED":
        this.#remove(keyOf(object));
        break;
      case "RESET":
        this.#reset();
        break;
      case "SYNCED":
        this.#unconfirmed.forEach((key) => this.#remove(key));
        this.#synced = true;
        break;
      case "ERROR":
        this.#fail(object.message);
        break;
    }
    this.#showState();
  }

  // The server repeats an error every few seconds for as long as it lasts.
  #fail(message) {
    this.#error = message;
    clearTimeout(this.#errorTimer);
    this.#errorTimer = setTimeout(() => {
      this.#error = "";
      this.#showState();
    }, 10_000);
  }

  #put(object) {
    const key = keyOf(object);
    const fresh = this.row(key, object);
    if (this.#rows.has(key)) patch(this.#rows.get(key), fresh);
    else this.#rows.set(key, this.body.insertBefore(fresh, this.#firstAfter(key)));
    if (this.#synced) highlight(this.#rows.get(key));
    this.#unconfirmed.delete(key);
  }

  #remove(key) {
    this.#rows.get(key)?.remove();
    this.#rows.delete(key);
    this.#unconfirmed.delete(key);
  }

  // Snapshots come in order, so the search starts from the end.
  #firstAfter(key) {
    let found = null;
    for (let row = this.body.lastChild; row && row.dataset.key > key; row = row.previousSibling) found = row;
    return found;
  }

  #showState() {
    const size = this.#rows.size;
    // Only a snapshot can show that there are no objects.
    const known = this.#synced || size > 0;
    setText(this.summary, known ? `${size} ${size === 1 ? "object" : "objects"}` : "");
    setNotice(this.error, this.#error);
    if (this.#error) setBadge(this.badge, "bad", "Retrying");
    else if (!this.#current) setBadge(this.badge, "wait", known ? "Stale" : "Waiting");
    else if (this.#synced) setBadge(this.badge, "good", "Synced");
    else setBadge(this.badge, "wait", "Syncing");
  }
}

const highlight = (row) => row.animate({ backgroundColor: ["var(--changed)", "transparent"] }, { duration: 1500, easing: "ease-out" });

const keyOf = ({ metadata }) => (metadata.namespace ? `${metadata.namespace}/${metadata.name}` : metadata.name);
