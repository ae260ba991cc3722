// A selection, the focus and a scroll position all belong to nodes, and are lost with them. So an
// update builds fresh nodes, and patches those of the document to look the same.

// Siblings with a data-key are told apart by it, and others by their order.
const idOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// patch makes a node equal to a fresh one, from which it may take children.
export function patch(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) return patchText(node, fresh.data);
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, [...fresh.childNodes]);
}

// patchChildren never moves a child, which would take it out of the document.
export function patchChildren(parent, children) {
  const old = [...parent.childNodes];
  for (const fresh of children) {
    const index = old.findIndex((node) => idOf(node) === idOf(fresh));
    if (index < 0) {
      parent.insertBefore(fresh, old[0] ?? null);
    } else {
      old.splice(0, index).forEach((node) => node.remove());
      patch(old.shift(), fresh);
    }
  }
  old.forEach((node) => node.remove());
}

// patchText leaves alone what both texts begin and end with.
function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  const shorter = Math.min(old.length, text.length);
  let head = 0;
  let tail = 0;
  while (head < shorter && old[head] === text[head]) head++;
  while (head + tail < shorter && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}
