// All text reaches the page through textContent and append: nothing parses markup.
// A refresh changes only what differs, so that a selection and the focus outlast it.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const count = (number) => Math.round(number).toLocaleString("en");
export const against = (used, limit) => count(used) + (limit === null ? "" : ` of ${count(limit)}`);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Text that is selected stays as it is, until the user has copied it.
export function write(node, text, nodesOf = (text) => [text]) {
  if (node.textContent !== text && !isSelected(node)) node.replaceChildren(...nodesOf(text));
}

// Gives `parent` one child for each item, in order. `show` fills in a child, new or old.
export function reconcile(parent, items, { key, make, show, keeps = () => false }) {
  const wanted = new Set(items.map(key));
  for (const child of [...parent.children]) {
    if (!wanted.has(child.dataset.key) && !keeps(child)) child.remove();
  }
  const children = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  let next = parent.firstElementChild;
  for (const item of items) {
    const child = children.get(key(item)) ?? make(item);
    child.dataset.key = key(item);
    while (next && !wanted.has(next.dataset.key)) next = next.nextElementSibling;
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
    show(child, item);
  }
}
