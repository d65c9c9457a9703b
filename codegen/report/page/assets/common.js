// Building elements, and formats. Names reach the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(node.style, value);
    else if (value !== undefined) node.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const element = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function setContent(node, ...children) {
  node.replaceChildren();
  filled(node, {}, children);
}

/** Keeps a name in a right-to-left script from reordering what is around it. */
const isolated = (name) => element("bdi", {}, name);

/** The same, with a chance to break the line after each part of a path. */
const breakable = (name) =>
  element(
    "bdi",
    {},
    name.split(/(?<=[/_])/).map((part) => [part, element("wbr")]),
  );

const quiet = (...text) => element("span", { class: "quiet" }, ...text);

/** Text in which backquotes mark commands and flags. */
const withCode = (text) =>
  text
    .split(/`((?:--|waferc |advice=)[^`]*)`/)
    .map((part, i) => (i % 2 ? element("code", {}, part) : part));

const WHOLE_NUMBERS = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const count = (number) => WHOLE_NUMBERS.format(number);

/** Never 0% for something. */
function percent(share) {
  if (share >= 0.1 || share === 0) return `${Math.round(100 * share)}%`;
  return `${(100 * share).toLocaleString("en-US", { maximumSignificantDigits: 2 })}%`;
}

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

const TIME_PARTS = {
  compute: ["arithmetic", "#2f6fde"],
  collectives: ["own exchanges", "#0a9b86"],
  flows: ["flows", "#f2a03d"],
  io: ["host I/O", "#9457d6"],
};

/** `parts` maps each key of `values` to a label and a colour. */
function stackedBar(values, parts, total) {
  const whole = Math.max(
    total,
    Object.keys(parts).reduce((sum, key) => sum + values[key], 0),
  );
  const piece = ([key, [label, background]]) =>
    element("span", {
      title: `${label}: ${count(values[key])}`,
      style: { background, width: `${(100 * values[key]) / whole}%` },
    });
  return element("div", { class: "bar" }, Object.entries(parts).map(piece));
}

function colourKey(parts, values) {
  const entry = ([key, [label, background]]) =>
    element(
      "span",
      {},
      element("i", { style: { background } }),
      label,
      values && ` ${count(values[key])}`,
    );
  const shown = Object.entries(parts).filter(([key]) => !values || values[key]);
  return element("span", { class: "key" }, shown.map(entry));
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines.length;
  setContent(
    tip,
    lines.map((line) => element("div", {}, line)),
  );
  tip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${clamp(event.clientY + 14, 0, innerHeight - tip.offsetHeight - 8)}px`;
}

const hideTip = () => (byId("tip").hidden = true);

/** Tells drags from clicks. `move` gets the pixels moved, and `click` the event that pressed. */
function onDrag(node, move, click) {
  const CLICK_PIXELS = 4;
  let pressed = null;
  let last = null;
  node.addEventListener("pointerdown", (event) => {
    if (event.button === 0) [pressed, last] = [event, null];
  });
  node.addEventListener("pointermove", (event) => {
    if (!pressed || !event.buttons) return;
    const from = last ?? pressed;
    const [dx, dy] = [event.clientX - from.clientX, event.clientY - from.clientY];
    if (!last && Math.hypot(dx, dy) < CLICK_PIXELS) return;
    node.setPointerCapture(event.pointerId);
    last = event;
    move(dx, dy);
  });
  node.addEventListener("pointerup", () => {
    if (pressed && !last) click(pressed);
    pressed = null;
  });
}

const wheelFactor = (event) =>
  Math.exp(-clamp(event.deltaY * (event.deltaMode ? 30 : 1), -200, 200) / 400);
