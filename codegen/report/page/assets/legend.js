// What goes under the floor plan: its legend, and a map of the whole fabric.

function drawMinimap(plan, viewWidth, viewHeight) {
  const { width, height } = plan.report.target;
  const [x, y] = [
    clamp(-plan.left / plan.scale, 0, width),
    clamp(-plan.top / plan.scale, 0, height),
  ];
  const view = {
    x,
    y,
    width: clamp((viewWidth - plan.left) / plan.scale, 0, width) - x,
    height: clamp((viewHeight - plan.top) / plan.scale, 0, height) - y,
  };
  const kernels = plan.phase.kernels.map(
    (k) => `M${k.x} ${k.y}h${k.width}v${k.height}h${-k.width}z`,
  );
  byId("minimap").setAttribute(
    "viewBox",
    `${-0.05 * width} ${-0.05 * height} ${1.1 * width} ${1.1 * height}`,
  );
  setContent(
    byId("minimap"),
    shape("rect", { width, height, fill: plan.colors.fabric, stroke: "#b6bfcb", ...thin() }),
    shape("path", { d: kernels.join(""), fill: "#8793a3" }),
    shape("rect", { ...view, fill: "none", stroke: SELECTED, ...thin(1.5) }),
  );
}

/** Each entry is a mark of some width, and the text that follows it. */
function legendEntries(plan) {
  const { swatches, ramp, low, high, meaning } = plan.overlay;
  const swatch = (fill, text) => [
    shape("rect", { y: -10, width: 12, height: 12, rx: 2, fill }),
    12,
    text,
  ];
  const line = (stroke, text) => [
    shape("path", { d: "M0 -4h16", stroke, "stroke-width": 2 }),
    16,
    text,
  ];
  const entries = swatches.map(([kind, fill]) => swatch(fill, kind));
  if (swatches.length && plan.phase.kernels.length > 1)
    entries.push([null, -5, "(paler is earlier)"]);
  const worst = plan.worst();
  if (worst.kernel) entries.push(line(plan.colors.alarm, `${worst.is} kernel`));
  if (ramp.length) {
    const stops = ramp.map((colour, i) =>
      shape("stop", { offset: i / (ramp.length - 1), "stop-color": colour }),
    );
    const strip = shape(
      "g",
      {},
      shape("linearGradient", { id: "ramp" }, stops),
      shape("rect", { x: -8, y: -10, width: 110, height: 12, rx: 2, fill: "url(#ramp)" }),
    );
    entries.push([null, -5, `${meaning}:`], [null, -5, low], [strip, 102, high]);
  }
  if (plan.overlayName === "links") {
    entries.push([
      shape("circle", { cx: 6, cy: -4, r: 5, fill: "none", stroke: plan.colors.ink, ...thin(2) }),
      12,
      "busiest",
    ]);
  } else if (plan.routes !== "none") {
    entries.push(line(plan.colors.route, "flow"), line(plan.colors.host, "host I/O"));
  }
  if (plan.selected && plan.routes !== "none")
    entries.push(line(SELECTED, "in"), line(OUTGOING, "out"));
  if (plan.report.target.unusable.length) entries.push(swatch("#9aa2ad", "unusable (hatched)"));
  return entries;
}

function drawLegend(plan) {
  const legend = byId("legend");
  const room = legend.getBoundingClientRect().width;
  let [x, y] = [0, 14];
  const placed = ([mark, markWidth, text]) => {
    const width = markWidth + 5 + textWidth(text, 12);
    // A ramp stays on one line with both its ends.
    const needed =
      text === plan.overlay.low ? 130 + textWidth(text + plan.overlay.high, 12) : width;
    if (x && x + needed > room) [x, y] = [0, y + 18];
    const transform = `translate(${x} ${y})`;
    x += width + 12;
    return shape(
      "g",
      { transform },
      mark,
      shape("text", { x: markWidth + 5, fill: plan.colors.ink }, text),
    );
  };
  setContent(legend, legendEntries(plan).map(placed));
}
