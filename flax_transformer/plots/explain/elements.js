// The page's numbers, and the small parts that every section is made of.
const [facts, packed] = JSON.parse(document.getElementById("facts").textContent);
const { labels, names } = facts;

// An element. Strings among its children become text, never markup.
function el(selector, properties, ...children) {
  const [name, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  element.append(...children.flat(2).filter((child) => child || child === 0));
  return element;
}
const text = (selector, ...children) => el(selector, {}, ...children);
const token = (label) => text("bdi.token", label);
const button = (selector, chosen, onclick, ...children) =>
  el(`button.${selector}`, { onclick, ariaPressed: String(chosen) }, ...children);

// The focus goes along, so that Tab continues from where the reader now is.
function jumpTo(selector, block = "nearest") {
  const target = Object.assign(document.querySelector(selector), { tabIndex: -1 });
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block });
}

function svg(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => element.setAttribute(key, value));
  return element;
}

function table(header, rows) {
  const head = text("tr", header.map((cell) => text("th", cell)));
  const row = (cells) => text("tr", cells.map((cell) => (cell?.tagName === "TD" ? cell : text("td", cell))));
  return text("div.scroll", text("table", head, rows.map(row)));
}

function select(title, options, chosen, choose) {
  const items = options.map((option, i) => el("option", { selected: i === chosen }, option));
  const onchange = (event) => choose(event.target.selectedIndex);
  return text("label", title, el("select", { onchange, ariaLabel: title }, items));
}

const fixed = (value, digits = 3) => value.toFixed(digits).replace("-", "−");
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-30);
const argmax = (values) => values.indexOf(Math.max(...values));
const colour = (share) => `rgb(${share < 0 ? "224 123 0" : "37 99 235"} / ${0.75 * Math.abs(share)})`;
const bar = (share) => el("td.bar", { style: `--share: ${100 * share}%` }, percent(share));

// A stored tensor as nested arrays. It is unpacked only when a view needs it.
function unpack(tensor) {
  if (tensor.values) return tensor.values;
  const characters = atob(packed[tensor.index]);
  const { buffer } = new Uint8Array(characters.length).map((_, i) => characters.charCodeAt(i));
  let values = [...(facts.halved ? new Float16Array(buffer) : new Float32Array(buffer))];
  for (const size of tensor.shape.slice(1).reverse()) {
    const flat = values;
    values = Array.from({ length: flat.length / size }, (_, i) => flat.slice(i * size, (i + 1) * size));
  }
  return (tensor.values = values);
}
