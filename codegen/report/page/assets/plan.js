// The floor plan. Shapes are in PEs, under one transform; labels and arrows are in pixels.
// Looks are set by attributes, not by the style sheet, so that a copy of the SVG stands alone.

const SELECTED = "#1657d0";
const OUTGOING = "#00806b";
const MOST_LANE_PIXELS = 8;
const THINNEST_PIXELS = 3;
const RING_PIXELS = 18;

/** A stroke whose width is in pixels, whatever the zoom. */
const thin = (pixels = 1) => ({ "vector-effect": "non-scaling-stroke", "stroke-width": pixels });

const GRID_FROM_PIXELS = 7;
const MOST_PIXELS_PER_PE = 160;

const boxOf = ({ x, y, width, height }) => ({ x, y, width, height });

const spinePath = (flow) => "M" + flow.spine.map(([x, y]) => `${x + 0.5} ${y + 0.5}`).join("L");

function lanesPath(flow) {
  const lines = (lanes, draw) => Array.from({ length: lanes }, (_, i) => draw(i)).join("");
  return [
    ...flow.along_x.map(([x, y, length, lanes]) =>
      lines(lanes, (i) => `M${x + 0.5} ${y + i + 0.5}h${length}`),
    ),
    ...flow.along_y.map(([x, y, length, lanes]) =>
      lines(lanes, (i) => `M${x + i + 0.5} ${y + 0.5}v${length}`),
    ),
  ].join("");
}

class Plan {
  constructor(report, choose) {
    this.report = report;
    this.colors = report.colors;
    this.node = byId("plan");
    this.overlayName = "kind";
    this.routes = "spines";
    const layers = ["fabric", "heat", "kernels", "grid", "veil", "flows", "marks"];
    this.layers = Object.fromEntries(layers.map((name) => [name, shape("g", { class: name })]));
    this.world = shape("g", { id: "world" }, Object.values(this.layers));
    this.arrows = shape("g");
    this.labels = shape("g", { class: "labels", "pointer-events": "none" });
    this.node.append(this.hatching(), this.world, this.arrows, this.labels);
    this.drawFabric();
    this.listen(choose);
  }

  get overlay() {
    return this.phase.overlays[this.overlayName];
  }

  hatching() {
    this.hatch = shape(
      "pattern",
      { id: "hatch", width: 6, height: 6, patternUnits: "userSpaceOnUse" },
      shape("rect", { width: 6, height: 6, fill: "#d5d9e0" }),
      shape("rect", { width: 1.5, height: 6, fill: "#6b7480" }),
    );
    return shape("defs", {}, this.hatch);
  }

  drawFabric() {
    const { width, height, unusable, channels } = this.report.target;
    const ports = channels.map((y) => `M-1 ${y}h1v1h-1zM${width} ${y}h1v1h-1z`).join("");
    setContent(
      this.layers.fabric,
      shape("rect", { width, height, fill: this.colors.fabric, stroke: "#b6bfcb", ...thin() }),
      shape("path", {
        d: ports,
        fill: this.colors.host,
        "fill-opacity": 0.3,
        stroke: this.colors.host,
        ...thin(),
      }),
      unusable.map((region) =>
        shape("rect", { class: "unusable", ...region, fill: "url(#hatch)" }),
      ),
    );
  }

  listen(choose) {
    const { node } = this;
    onDrag(
      node,
      (dx, dy) => this.pan(dx, dy),
      (event) => choose(this.kernelAt(...this.peAt(event))),
    );
    node.addEventListener("dblclick", (event) => {
      const kernel = this.kernelAt(...this.peAt(event));
      if (kernel) this.fitKernel(kernel);
    });
    node.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoom(wheelFactor(event), ...this.pixelAt(event));
    });
    node.addEventListener("pointermove", (event) =>
      showTip(event, event.buttons ? [] : this.tipAt(...this.peAt(event))),
    );
    node.addEventListener("pointerleave", hideTip);
    const keys = {
      ArrowLeft: () => this.pan(60, 0),
      ArrowRight: () => this.pan(-60, 0),
      ArrowUp: () => this.pan(0, 60),
      ArrowDown: () => this.pan(0, -60),
      "+": () => this.zoom(1.5),
      "=": () => this.zoom(1.5),
      "-": () => this.zoom(1 / 1.5),
      Escape: () => choose(null),
    };
    node.addEventListener("keydown", (event) => {
      if (!keys[event.key] || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      keys[event.key]();
    });
    new ResizeObserver(() => {
      if (this.fitted) this.fit(this.fitted);
      else if (this.phase) this.drawView();
      if (this.phase) drawLegend(this);
    }).observe(byId("stage"));
  }

  size() {
    const { width, height } = this.node.getBoundingClientRect();
    return [width, height];
  }

  pixelAt(event) {
    const { left, top } = this.node.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  peAt(event) {
    const [x, y] = this.pixelAt(event);
    return [Math.floor((x - this.left) / this.scale), Math.floor((y - this.top) / this.scale)];
  }

  toPixel(x, y) {
    return [this.left + x * this.scale, this.top + y * this.scale];
  }

  kernelAt(x, y) {
    return this.phase.kernels.find((box) => holds(box, x, y)) ?? null;
  }

  tipAt(x, y) {
    const { target, step_cycles: step } = this.report;
    if (y < 0 || y >= target.height || x < -1 || x > target.width) return [];
    if (x < 0 || x === target.width)
      return target.channels.includes(y) ? [`I/O channel at row ${y}`] : [];
    const kernel = this.kernelAt(x, y);
    const unusable = target.unusable.some((box) => holds(box, x, y));
    const lines = kernel ? kernelSummary(kernel, step) : [unusable ? "Unusable" : "No kernel"];
    const level = this.phase.levels[y * target.width + x];
    const load = level
      ? `, busiest link about ${count((level / 255) * this.phase.links.most)} cycles a step`
      : "";
    return [...lines, `PE (${x}, ${y})${load}`];
  }

  showPhase(phase) {
    this.phase = phase;
    this.selected = this.pointed = null;
    this.paint();
    this.fit(phase.used);
  }

  showOverlay(name) {
    this.overlayName = name;
    this.paint();
    this.drawView();
  }

  showRoutes(routes) {
    this.routes = routes;
    this.drawFlows();
    drawLegend(this);
    this.drawView();
  }

  select(kernel) {
    this.selected = kernel;
    this.drawMarks();
    this.showRoutes(this.routes);
  }

  /** Outlines a kernel, or shows all the lanes of a flow, while the pointer is on its row. */
  point(thing) {
    this.pointed = thing;
    this.drawMarks();
  }

  scaleToFit([west, north, east, south]) {
    const [width, height] = this.size();
    const MARGIN = 16;
    // The column to either side is for the host's channels.
    const scale = Math.min(
      (width - MARGIN) / (east - west + 2),
      (height - MARGIN) / (south - north),
    );
    return Math.min(Math.max(scale, 0.01), MOST_PIXELS_PER_PE);
  }

  fit(box) {
    const [west, north, east, south] = (this.fitted = box);
    const [width, height] = this.size();
    this.scale = this.scaleToFit(box);
    this.left = width / 2 - ((west + east) / 2) * this.scale;
    this.top = height / 2 - ((north + south) / 2) * this.scale;
    this.drawView();
  }

  wholeFabric() {
    return [0, 0, this.report.target.width, this.report.target.height];
  }

  fitKernel({ x, y, width, height }) {
    const margin = Math.max(width, height, 8) / 4;
    this.fit([x - margin, y - margin, x + width + margin, y + height + margin]);
  }

  /** Moves the view only if the kernel is out of it, or too small to see. */
  reveal(kernel) {
    const [x, y] = this.toPixel(kernel.x + kernel.width / 2, kernel.y + kernel.height / 2);
    const [width, height] = this.size();
    const tiny = Math.max(kernel.width, kernel.height) * this.scale < 6;
    if (tiny || x < 0 || y < 0 || x > width || y > height) this.fitKernel(kernel);
  }

  zoom(factor, x = this.size()[0] / 2, y = this.size()[1] / 2) {
    const scale = clamp(
      this.scale * factor,
      this.scaleToFit(this.wholeFabric()) / 2,
      MOST_PIXELS_PER_PE,
    );
    const growth = scale / this.scale;
    this.scale = scale;
    this.pan((x - this.left) * (1 - growth), (y - this.top) * (1 - growth));
  }

  pan(dx, dy) {
    this.fitted = null;
    this.left += dx;
    this.top += dy;
    this.drawView();
  }

  heatImage() {
    const { width, height } = this.report.target;
    const canvas = element("canvas", { width, height });
    const image = new ImageData(width, height);
    const palette = this.report.heat.map((hex) =>
      [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)).concat(255),
    );
    this.phase.levels.forEach((level, pe) => level && image.data.set(palette[level], 4 * pe));
    canvas.getContext("2d").putImageData(image, 0, 0);
    return shape("image", {
      width,
      height,
      href: canvas.toDataURL(),
      style: { imageRendering: "pixelated" },
    });
  }

  paint() {
    const border = { stroke: this.overlayName === "links" ? this.colors.ink : "white", ...thin() };
    const rectangle = (kernel) => {
      const [fill] = this.overlay.paints[kernel.index];
      return shape(
        "rect",
        { class: "kernel", ...boxOf(kernel), fill, ...border },
        shape("desc", {}, kernel.name),
      );
    };
    setContent(this.layers.kernels, this.phase.kernels.map(rectangle));
    setContent(
      this.layers.heat,
      this.overlayName === "links" && (this.phase.heat ??= this.heatImage()),
    );
    this.drawFlows();
    this.drawMarks();
    drawLegend(this);
  }

  touchesSelection(flow) {
    return [flow.sender, flow.receiver].includes(this.selected?.index);
  }

  colourOf(flow) {
    if (this.touchesSelection(flow))
      return flow.sender === this.selected.index ? OUTGOING : SELECTED;
    const inner = [flow.sender, flow.receiver].every((index) => this.phase.byIndex.has(index));
    return inner ? this.colors.route : this.colors.host;
  }

  /** Routes would hide the links' colours, so there only the selection's and the busiest's show. */
  shownFlows() {
    if (this.routes === "none") return [];
    return this.phase.flows.filter(
      (flow) =>
        this.overlayName !== "links" ||
        this.touchesSelection(flow) ||
        this.phase.links.users.some((user) => sameEnds(flow, user)),
    );
  }

  opacityOf(flow) {
    if (!this.selected) return 0.7;
    return this.touchesSelection(flow) ? 1 : 0.25;
  }

  lanes(flow, opacity) {
    const look = { stroke: this.colourOf(flow), "stroke-linecap": "square" };
    return shape("path", { class: "lanes", d: lanesPath(flow), fill: "none", opacity, ...look });
  }

  drawFlows() {
    const spine = (flow) =>
      shape("path", {
        class: "spine",
        d: spinePath(flow),
        fill: "none",
        stroke: this.colourOf(flow),
        opacity: this.opacityOf(flow),
        ...thin(this.touchesSelection(flow) ? 2.4 : 1.3),
      });
    const flows = this.shownFlows();
    const lanes =
      this.routes === "lanes" && flows.map((flow) => this.lanes(flow, 0.4 * this.opacityOf(flow)));
    setContent(this.layers.flows, lanes, flows.map(spine));
  }

  /** The kernel that the overlay singles out, and why. */
  worst() {
    const { kernels } = this.phase;
    if (kernels.length < 2) return {};
    if (this.overlayName === "memory") return { kernel: highest(kernels, "memory"), is: "fullest" };
    const marked = ["kind", "busy"].includes(this.overlayName);
    const kernel = marked && kernels.find(({ name }) => name === this.report.busiest);
    return { kernel, is: "busiest" };
  }

  drawMarks() {
    const { selected, pointed } = this;
    const flow = pointed?.spine && pointed;
    const kernel = this.phase.kernels.includes(pointed) && pointed;
    const worst = this.worst();
    const outline = (box, name, stroke) =>
      [
        { stroke: "white", ...thin(6) },
        { class: name, stroke, ...thin(3) },
      ].map((look) => shape("rect", { ...boxOf(box), fill: "none", ...look }));
    const veil = ({ x, y, width, height }, fabric) =>
      shape("path", {
        d: `M0 0h${fabric.width}v${fabric.height}H0zM${x} ${y}v${height}h${width}v${-height}z`,
        fill: "white",
        opacity: 0.45,
        "pointer-events": "none",
      });
    // In the other overlays a colour stands for a figure, so none may fade.
    const fades = selected && this.overlayName === "kind";
    setContent(this.layers.veil, fades && veil(selected, this.report.target));
    setContent(
      this.layers.marks,
      flow && this.lanes(flow, 0.9),
      worst.kernel && outline(worst.kernel, worst.is, this.colors.alarm),
      kernel && outline(kernel, "pointed", this.colors.ink),
      selected && outline(selected, "selected", SELECTED),
    );
  }

  /** Around a kernel that is too small for its outline to catch the eye. */
  ring(kernel, stroke) {
    if (!kernel || Math.max(kernel.width, kernel.height) * this.scale > RING_PIXELS) return null;
    const [cx, cy] = this.toPixel(kernel.x + kernel.width / 2, kernel.y + kernel.height / 2);
    return shape("circle", { cx, cy, r: RING_PIXELS, fill: "none", stroke, "stroke-width": 2.5 });
  }

  arrow(flow) {
    const [[fromX, fromY], [toX, toY]] = flow.spine.slice(-2);
    const angle = (Math.atan2(toY - fromY, toX - fromX) * 180) / Math.PI;
    const transform = `translate(${this.toPixel(toX + 0.5, toY + 0.5)}) rotate(${angle}) scale(${this.touchesSelection(flow) ? 1.5 : 1})`;
    return shape("path", {
      d: "M1 0l-7 3v-6z",
      transform,
      fill: this.colourOf(flow),
      opacity: this.opacityOf(flow),
    });
  }

  /** A kernel so thin that its own border would hide it. */
  sliver(kernel) {
    const [x, y] = this.toPixel(kernel.x, kernel.y);
    const sides = [kernel.width * this.scale, kernel.height * this.scale];
    const [width, height] = sides.map((side) => Math.max(side, THINNEST_PIXELS));
    const look = { fill: this.overlay.paints[kernel.index][0], stroke: this.colors.ink };
    const thinner = Math.min(...sides) < THINNEST_PIXELS;
    return thinner && shape("rect", { x, y, width, height, ...look, "stroke-width": 0.5 });
  }

  busiestLink() {
    const [x, y] = this.phase.links.busiest;
    const [cx, cy] = this.toPixel(x + 0.5, y + 0.5);
    return shape("circle", {
      class: "busiest",
      cx,
      cy,
      r: 9,
      fill: "none",
      stroke: this.colors.ink,
      "stroke-width": 3,
    });
  }

  gridLines(width, height) {
    const { target } = this.report;
    const span = (offset, pixels, pes) =>
      [-offset, pixels - offset].map((pixel, end) =>
        clamp(Math.floor(pixel / this.scale) + end, 0, pes),
      );
    const [[west, east], [north, south]] = [
      span(this.left, width, target.width),
      span(this.top, height, target.height),
    ];
    let d = "";
    for (let x = west; x <= east; x++) d += `M${x} ${north}V${south}`;
    for (let y = north; y <= south; y++) d += `M${west} ${y}H${east}`;
    return shape("path", {
      d,
      stroke: this.colors.ink,
      opacity: 0.1,
      "pointer-events": "none",
      ...thin(),
    });
  }

  drawView() {
    if (!this.scale) return;
    const [width, height] = this.size();
    this.world.setAttribute(
      "transform",
      `translate(${this.left} ${this.top}) scale(${this.scale})`,
    );
    // Lanes inherit this width, so that neighbours merge into a ribbon from afar and part up close.
    this.world.setAttribute("stroke-width", Math.min(0.4, MOST_LANE_PIXELS / this.scale));
    this.hatch.setAttribute("patternTransform", `scale(${1 / this.scale}) rotate(45)`);
    setContent(this.layers.grid, this.scale >= GRID_FROM_PIXELS && this.gridLines(width, height));
    setContent(
      this.arrows,
      this.phase.kernels.map((kernel) => this.sliver(kernel)),
      this.shownFlows()
        .filter((flow) => flow.spine.length > 1)
        .map((flow) => this.arrow(flow)),
      this.overlayName === "links" && this.phase.links.most > 0 && this.busiestLink(),
      this.ring(this.worst().kernel, this.colors.alarm),
      this.ring(this.selected, SELECTED),
    );
    setContent(
      this.labels,
      this.phase.kernels.map((kernel) => kernelLabel(this, kernel, width, height)),
    );
    drawMinimap(this, width, height);
  }
}

const sameEnds = (a, b) => a.sender === b.sender && a.receiver === b.receiver;

const highest = (kernels, share) =>
  kernels.reduce((best, kernel) => (kernel.shares[share] > best.shares[share] ? kernel : best));

const holds = (box, x, y) =>
  x >= box.x && x < box.x + box.width && y >= box.y && y < box.y + box.height;

function kernelSummary(kernel, stepCycles) {
  const { busy, utilization, memory } = kernel.shares;
  const time = `${count(kernel.cycles)} cycles (estimate): busy ${percent(busy)}, utilization ${percent(utilization)}`;
  return [
    kernel.name,
    `${kernel.kind}, ${kernel.width}x${kernel.height} PEs at (${kernel.x}, ${kernel.y})`,
    ...(stepCycles ? [time] : []),
    `${count(kernel.bytes_per_pe)} bytes on each PE (${percent(memory)})`,
  ];
}
