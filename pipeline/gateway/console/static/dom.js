// Builds elements. A string only ever becomes a text node, so no text can turn into markup.

const SVG = "http://www.w3.org/2000/svg";

/** `name` is a tag and its classes, as in "p.muted.small". A first argument that is a plain object holds attributes. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = ["svg", "path"].includes(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

/** Replaces an element's children unless they are the same already, which keeps a selection and the focus in them. */
export function show(parent, ...children) {
  const next = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = parent.childNodes;
  if (next.length === old.length && next.every((child, at) => child.isEqualNode(old[at]))) return;
  const link = parent.contains(document.activeElement) && document.activeElement.href;
  parent.replaceChildren(...next);
  if (link) [...parent.querySelectorAll("a")].find((each) => each.href === link)?.focus({ preventScroll: true });
}

export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);

export const labelled = (text, control) => h("label", h("span", text), control);

export const options = (texts) => Object.entries(texts).map(([value, text]) => h("option", { value }, text));

/** A list of names and values. A pair without a value is left out. */
export function facts(pairs, kind = "facts") {
  const known = Object.entries(pairs).filter(([, value]) => value != null);
  return h(`dl.${kind}`, known.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

export function table(kind, headings, rows) {
  const head = h("tr", headings.map((text) => h("th", { scope: "col" }, text)));
  const body = rows.map((cells) => h("tr", cells.map((cell) => h("td", cell))));
  return h(`table.${kind}`, h("thead", head), h("tbody", body));
}

/** Buttons of which one is pressed. `choose` is told the first at once, and then each that the user presses. */
export function switcher(names, choose) {
  const press = (name) => {
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", names[at] === name));
    choose(name);
  };
  const buttons = names.map((name) => h("button.quiet", { type: "button", onclick: () => press(name) }, name));
  press(names[0]);
  return buttons;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}
