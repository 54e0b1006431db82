// Builds and updates the page. Strings only ever become text nodes, never markup.

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "oninput"];

/** An element, such as h("a.name", { href }, "text"). Children may be nested, false or null. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = ["svg", "path"].includes(tag)
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (HANDLERS.includes(name)) element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Give an element these children, changing only what differs, so focus and selection last. */
export function patch(parent, children) {
  children.forEach((next, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(next);
    else if (current.nodeName !== next.nodeName) current.replaceWith(next);
    else if (next.nodeType !== Node.TEXT_NODE) update(current, next);
    else if (current.data !== next.data) current.data = next.data;
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function update(current, next) {
  for (const name of current.getAttributeNames()) {
    if (!next.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (current.getAttribute(name) === value) continue;
    // The content security policy forbids the attribute, and allows the property.
    if (name === "style") current.style.cssText = value;
    else current.setAttribute(name, value);
  }
  for (const name of HANDLERS) current[name] = next[name];
  const { value } = next;
  patch(current, [...next.childNodes]);
  if (next.oninput && current.value !== value) current.value = value;
}

/** Redraw. A row that moves leaves its elements to another, so a focused link is found again. */
export function keepingFocus(draw) {
  const focused = () => document.activeElement.getAttribute("href");
  const href = focused();
  draw();
  if (!href || focused() === href) return;
  document.activeElement.blur();
  document.querySelector(`main a[href="${CSS.escape(href)}"]`)?.focus({ preventScroll: true });
}
