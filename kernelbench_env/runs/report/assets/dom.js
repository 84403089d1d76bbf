// Elements and figures. Every string enters the page as a text node, so nothing a model wrote is ever markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const count = orDash((value) => value.toLocaleString("en-US"));
const percent = orDash((value) => `${(100 * value).toFixed(1)}%`);
const decimal = orDash((value) => value.toFixed(3));
const inPoints = (share) => (100 * share).toFixed(1);
const signed = (format) => orDash((value) => `${value > 0 ? "+" : value < 0 ? "−" : ""}${format(Math.abs(value))}`);
const times = orDash((value) => `${value < 0.1 ? value.toPrecision(2) : value.toFixed(2)}×`);
const milliseconds = orDash((value) => `${Number(value.toPrecision(3))} ms`);
const seconds = orDash((value) => `${Number(value.toPrecision(3))} s`);
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

const tint = (color) => `color: var(--${color})`;
const pill = (status) => el("span", { class: "status", style: tint(status) }, status);
const empty = (text) => el("div", { class: "empty" }, text);
const card = (title, hint, ...body) =>
  el("section", { class: "card" }, title && el("h2", {}, title), hint && el("p", { class: "hint" }, hint), body);
const tile = (label, ...body) => el("div", { class: "card tile" }, el("small", {}, label), body);
const pageTitle = (title, intro) => el("div", {}, el("h1", {}, title), el("div", { class: "muted" }, intro));
const folded = (title, text) => el("details", { class: "card" }, el("summary", {}, title), el("pre", {}, text));

// Drawing anew would drop the keyboard's place. It returns to the control of the same `data-key`, or to one beside it.
function keepingFocus(redraw) {
  const key = document.activeElement?.dataset.key;
  redraw();
  const control = key && document.querySelector(`[data-key="${key}"]`);
  if (control) (control.disabled ? control.parentElement.querySelector(":enabled") : control)?.focus({ preventScroll: true });
}

function choice(label, options, chosen, choose) {
  const items = options.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  return el("select", { "aria-label": label, "data-key": label, onchange: (event) => choose(event.target.value) }, items);
}
