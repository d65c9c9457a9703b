// What each kernel's first PE did on the cycle engine, one row for each kernel.

const SPAN_KINDS = {
  compute: TIME_PARTS.compute,
  exchange: TIME_PARTS.collectives,
  recv: ["receiving, or waiting to", "#cfd6e0"],
  send: ["sending, or waiting to", "#f2a03d"],
  wait: ["waiting for a transfer", "#8793a3"],
  end: ["turning a loop", "#a583dd"],
};
const EXCHANGES = ["all_gather", "all_reduce", "reduce_scatter", "broadcast", "reduce", "spread"];
const ROW_PIXELS = 20;
const AXIS_PIXELS = 22;
const NAME_PIXELS = 220;

class Timeline {
  constructor({ rows, words, left_out: leftOut }, chooseByName) {
    this.rows = rows;
    this.words = words;
    this.end = 1;
    for (const { spans } of rows)
      for (const [start, length] of spans) this.end = Math.max(this.end, start + length);
    [this.first, this.cycles] = [0, this.end];
    this.canvas = element("canvas", {
      style: { height: `${AXIS_PIXELS + rows.length * ROW_PIXELS}px` },
    });
    const button = (text, label, onclick) =>
      element("button", { onclick, "aria-label": label }, text);
    const note =
      "Simulated on the cycle engine, for each kernel's first PE. Drag to pan; Ctrl+wheel zooms.";
    filled(byId("timeline"), {}, [
      element(
        "p",
        { class: "quiet" },
        note,
        leftOut > 0 && ` The last ${count(leftOut)} instructions are left out.`,
      ),
      element(
        "div",
        { class: "tools" },
        colourKey(SPAN_KINDS),
        element(
          "span",
          { class: "choices pushed" },
          button("−", "Show more cycles", () => this.zoom(0.5, 0.5)),
          button("+", "Show fewer cycles", () => this.zoom(2, 0.5)),
          button("All", "Show all cycles", () => this.zoom(0, 0)),
        ),
      ),
      this.canvas,
    ]);
    this.listen(chooseByName);
  }

  listen(chooseByName) {
    const { canvas } = this;
    const pan = (dx) =>
      this.show(this.first - (dx / this.trackPixels()) * this.cycles, this.cycles);
    onDrag(canvas, pan, (event) => {
      // The kernel's details are above the timeline, and their height changes with the choice.
      const top = canvas.getBoundingClientRect().top;
      chooseByName(this.rowAt(event)?.name);
      scrollBy(0, canvas.getBoundingClientRect().top - top);
    });
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(wheelFactor(event), this.shareAt(event));
    });
    canvas.addEventListener("pointermove", (event) => showTip(event, this.tipAt(event)));
    canvas.addEventListener("pointerleave", hideTip);
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  trackPixels() {
    return Math.max(this.canvas.clientWidth - NAME_PIXELS, 1);
  }

  rowAt(event) {
    return this.rows[Math.floor((event.offsetY - AXIS_PIXELS) / ROW_PIXELS)];
  }

  shareAt(event) {
    return (event.offsetX - NAME_PIXELS) / this.trackPixels();
  }

  tipAt(event) {
    const [row, cycle] = [this.rowAt(event), this.first + this.shareAt(event) * this.cycles];
    const span =
      cycle >= this.first &&
      row?.spans.find(([start, length]) => start <= cycle && cycle < start + length);
    if (!span) return row ? [row.name] : [];
    const [start, length, step, name, layer] = span;
    const what = [this.words[name], this.words[layer]].filter(Boolean).join(" in ");
    return [
      row.name,
      `${what}, step ${step}`,
      `${count(length)} cycles from cycle ${count(start)}`,
    ];
  }

  zoom(factor, share) {
    const cycles = clamp(this.cycles / factor, Math.min(10, this.end), this.end);
    this.show(this.first + share * (this.cycles - cycles), cycles);
  }

  show(first, cycles) {
    [this.first, this.cycles] = [clamp(first, 0, this.end - cycles), cycles];
    this.draw();
  }

  select(name) {
    this.selected = name;
    this.draw();
  }

  /** An op named reduce or broadcast has a layer, and the collective of that name has none. */
  kindOf(name, layer) {
    if (!layer && EXCHANGES.includes(name)) return "exchange";
    return ["recv", "send", "wait", "end"].includes(name) ? name : "compute";
  }

  drawAxis(pen, toX) {
    const rough = (this.cycles * 110) / this.trackPixels();
    const power = 10 ** Math.max(Math.floor(Math.log10(rough)), 0);
    const pitch = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    pen.fillStyle = "#5b6675";
    pen.fillText("cycle", 4, 13);
    for (
      let cycle = Math.ceil(this.first / pitch) * pitch;
      cycle <= this.first + this.cycles;
      cycle += pitch
    ) {
      pen.fillRect(toX(cycle), 4, 1, AXIS_PIXELS - 6);
      pen.fillText(count(cycle), toX(cycle) + 4, 13);
    }
  }

  drawRow(pen, { name, spans }, y, toX) {
    const width = this.canvas.clientWidth;
    pen.fillStyle = name === this.selected ? "#e4edfd" : "white";
    pen.fillRect(0, y, width, ROW_PIXELS);
    pen.fillStyle = "#16202e";
    pen.fillText(endsThatFit(name, 11, NAME_PIXELS - 12), 4, y + 14);
    for (const [start, length, , word, layer] of spans) {
      const [left, right] = [
        Math.max(toX(start), NAME_PIXELS),
        Math.min(toX(start + length), width),
      ];
      if (right <= left) continue;
      const [text, kind] = [this.words[word], this.kindOf(this.words[word], this.words[layer])];
      pen.fillStyle = SPAN_KINDS[kind][1];
      pen.fillRect(left, y + 2, right - left - (right - left > 4 ? 1 : 0), ROW_PIXELS - 4);
      pen.fillStyle = kind === "compute" ? "white" : "#16202e";
      if (right - left > 7 * text.length + 8) pen.fillText(text, left + 4, y + 14);
    }
  }

  draw() {
    const { canvas } = this;
    [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map(
      (size) => size * devicePixelRatio,
    );
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    const pixels = this.trackPixels();
    const toX = (cycle) => NAME_PIXELS + ((cycle - this.first) / this.cycles) * pixels;
    this.drawAxis(pen, toX);
    this.rows.forEach((row, i) => this.drawRow(pen, row, AXIS_PIXELS + i * ROW_PIXELS, toX));
  }
}
