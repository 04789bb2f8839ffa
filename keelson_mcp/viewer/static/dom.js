// Builds elements and updates existing ones. A string only ever becomes a text node.

/** h("a.quiet", {href}, "text"). `on…`, `key` and `sealed` are properties, and `style` is an object. */
export const h = (tag, ...rest) => build((name) => document.createElement(name), tag, ...rest);
export const svg = (tag, ...rest) =>
  build((name) => document.createElementNS("http://www.w3.org/2000/svg", name), tag, ...rest);

function build(create, tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = create(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (key === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else if (key.startsWith("on") || key === "key" || key === "sealed") element[key] = value;
    else element.setAttribute(key, value === true ? "" : value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

/**
 * Give `parent` these children, keeping each node that is still wanted, so that focus, selection and
 * scrolling outlast a refresh. Nodes match by tag, class and `key`. A `sealed` one is left untouched.
 */
export function patch(parent, ...children) {
  const focused = document.activeElement;
  reconcile(parent, present(children));
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const identity = (node) => `${node.nodeName} ${node.getAttribute?.("class")} ${node.key}`;

function reconcile(parent, wanted) {
  const spare = Map.groupBy([...parent.childNodes].reverse(), identity);
  const pairs = wanted.map((fresh) => [spare.get(identity(fresh))?.pop(), fresh]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const [old, fresh] of pairs) {
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? fresh, next);
    if (old && !old.sealed) update(old, fresh);
  }
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    // Appending keeps a selection in text that grows.
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // The CSP forbids setting the attribute.
    else old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  reconcile(old, [...fresh.childNodes]);
}
