// Fills in the page, and keeps the plan, the table, the details and the timeline on one kernel.

const STEP_COLOURS = {
  multiply_adds: "#2f6fde",
  other_arithmetic: "#8fb4f2",
  repeats: "#d8483f",
  start_up: "#a583dd",
  communication: "#f2a03d",
  waiting: "#8793a3",
  idle: "#d5dae2",
};

const linkButton = (onclick) => [" ", element("button", { class: "link", onclick }, "Show")];

function showHeader(report, showWorst) {
  setContent(byId("setting"), report.setting);
  setContent(byId("disclaimer"), report.disclaimer);
  const figure = ({ label, value, note, overlay }) =>
    element(
      "div",
      {},
      element("dt", {}, label),
      element("dd", { class: "value" }, value, overlay && showWorst && linkButton(() => showWorst(overlay))),
      element("dd", { class: "quiet" }, note),
    );
  setContent(byId("figures"), report.figures.map(figure));
}

function showVerdict(report, kernels, choose, showWorst) {
  const busiest = kernels.find((kernel) => kernel.name === report.busiest);
  const streams = report.streams_because;
  const suggestion = ({ action, text }) =>
    element("li", {}, element("strong", {}, `${action}. `), withCode(text));
  setContent(
    byId("verdict"),
    element("h2", {}, report.headline),
    report.why.map((line) => element("p", {}, line, busiest && linkButton(() => choose(busiest)))),
    report.memory && element("p", { id: "memory" }, report.memory, linkButton(() => showWorst("memory"))),
    streams &&
      element(
        "p",
        {},
        `The weights stream from the host, because ${streams}. All layers take one rectangle in turn.`,
      ),
    report.step_parts.length > 0 && stepParts(report),
    report.bound && element("p", {}, `The lower bound is ${report.bound}.`),
    report.advice_note && [
      element("h3", {}, "Advice"),
      report.advice.length > 0 && element("ol", {}, report.advice.map(suggestion)),
      element("p", { class: "quiet" }, withCode(report.advice_note)),
    ],
  );
}

function stepParts({ step_parts: parts }) {
  const colour = ({ key }) => ({ background: STEP_COLOURS[key] });
  const piece = (part) =>
    element("span", {
      title: `${part.label}: ${part.cycles} cycles`,
      style: { ...colour(part), width: `${100 * part.share}%` },
    });
  const entry = (part) =>
    element("span", {}, element("i", { style: colour(part) }), `${part.label} ${percent(part.share)}`);
  return element(
    "div",
    { id: "step-parts" },
    element("h3", {}, "Where a step's cycles go", quiet(" as a mean over all usable PEs")),
    element("div", { class: "bar" }, parts.map(piece)),
    element("span", { class: "key" }, parts.filter((part) => part.share).map(entry)),
  );
}

function kernelTable(report, kernels, actions) {
  const share = (title, name) => ({
    ...numberColumn(title, (kernel) => kernel.shares[name], percent),
    hint: report.phases[0]?.overlays[name]?.meaning,
  });
  const cycles = {
    ...numberColumn("Cycles", (kernel) => kernel.cycles),
    hint: "Cycles of work in a step (estimate)",
  };
  const bar = (kernel) => stackedBar(kernel.cycles_by_part, TIME_PARTS, report.step_cycles);
  const timed = [
    cycles,
    { ...cycles, title: "Of a step", style: undefined, show: bar },
    share("Util.", "utilization"),
  ];
  const columns = [
    {
      ...textColumn("Kernel", (kernel) => kernel.name, "wraps"),
      show: (kernel) => [
        element("span", { title: kernel.name }, breakable(kernel.names[0])),
        element("div", { class: "note quiet" }),
      ],
    },
    textColumn("Kind", (kernel) => kernel.kind),
    ...(report.phases.length > 1 ? [numberColumn("Phase", (kernel) => kernel.phase)] : []),
    numberColumn("PEs", (kernel) => kernel.width * kernel.height),
    ...(report.step_cycles ? timed : []),
    share("Mem.", "memory"),
  ];
  return new Table(columns, kernels, {
    ...actions,
    sortBy: report.step_cycles ? cycles : undefined,
  });
}

function showHostOps({ host_ops: ops }) {
  const columns = ["name", "op", "reason"].map((key, i) =>
    textColumn(["Layer", "Op", "Why"][i], (op) => op[key], "wraps"),
  );
  byId("host-ops").hidden = !ops.length;
  const heading = element(
    "h2",
    {},
    "Run on the host",
    quiet(" between phases; no figure includes their time"),
  );
  setContent(byId("host-ops"), heading, scrolling(new Table(columns, ops)));
}

function showTarget({ target }) {
  const columns = [
    textColumn("Constant", (row) => row[0], "code"),
    numberColumn("Value", (row) => row[1]),
    textColumn("Origin", (row) => row[2]),
    textColumn("Meaning", (row) => row[3], "wraps"),
  ];
  const summary = element("summary", {}, "What the estimates assume of ", isolated(target.name));
  setContent(
    byId("target"),
    element("details", {}, summary, new Table(columns, target.constants).node),
  );
}

const sayHowToGet = (id, text) => byId(id).append(element("p", { class: "quiet" }, withCode(text)));

class Page {
  constructor(report) {
    this.report = report;
    this.kernels = report.phases.flatMap((phase) => phase.kernels);
    this.plan = new Plan(report, (kernel) => this.select(kernel));
    this.actions = {
      choose: (kernel) => this.reveal(kernel),
      point: (thing) => this.plan.point(thing),
    };
    this.table = kernelTable(report, this.kernels, this.actions);
    setContent(byId("kernels"), this.table.node);
    if (report.step_cycles) setContent(byId("parts"), colourKey(TIME_PARTS));
    const showWorst = (overlay) => this.showWorst(overlay);
    showHeader(report, this.kernels.length > 0 && showWorst);
    showVerdict(report, this.kernels, this.actions.choose, showWorst);
    // The page opens on the busiest kernel's details, with nothing dimmed on the plan.
    showDetails(
      report,
      this.kernels.find((kernel) => kernel.name === report.busiest),
      this.actions,
    );
    byId("floor").hidden = !report.phases.length;
    if (report.phases.length) this.connectTools();
    if (report.timeline) {
      this.timeline = new Timeline(report.timeline, (name) =>
        this.select(this.kernels.find((k) => k.name === name) ?? null),
      );
    }
  }

  connectTools() {
    const { report, plan } = this;
    const button = ({ name, title, meaning }) =>
      element(
        "button",
        { value: name, title: meaning, onclick: () => this.showOverlay(name) },
        title,
      );
    setContent(byId("overlays"), Object.values(report.phases[0].overlays).map(button));
    setContent(
      byId("phase"),
      report.phases.map((_, number) => element("option", { value: number }, `Phase ${number}`)),
    );
    byId("phase").hidden = report.phases.length < 2;
    byId("phase").onchange = (event) => {
      plan.showPhase(report.phases[event.target.value]);
      this.select(null);
    };
    byId("routes").onchange = (event) => plan.showRoutes(event.target.value);
    byId("zoom-in").onclick = () => plan.zoom(1.6);
    byId("zoom-out").onclick = () => plan.zoom(1 / 1.6);
    byId("zoom-model").onclick = () => plan.fit(plan.phase.used);
    byId("zoom-wafer").onclick = () => plan.fit(plan.wholeFabric());
    byId("export-svg").onclick = () => exportSvg(report, plan);
    byId("export-png").onclick = () => exportPng(report, plan);
    new Search(this.table, this.actions.choose);
    plan.showPhase(report.phases[0]);
    this.showOverlay("kind");
  }

  showOverlay(name) {
    for (const button of byId("overlays").children)
      button.setAttribute("aria-pressed", button.value === name);
    this.plan.showOverlay(name);
    this.showLink();
  }

  showWorst(overlay) {
    this.showOverlay(overlay);
    this.reveal(highest(this.kernels, overlay));
  }

  showLink() {
    const { phase, overlayName } = this.plan;
    const wanted = overlayName === "links" || this.report.link_bound;
    byId("link").hidden = !(wanted && phase.links.most);
    if (this.linkPhase !== phase) showBusiestLink(this.report, phase, this.actions);
    this.linkPhase = phase;
  }

  select(kernel) {
    if (kernel && this.plan.phase !== this.report.phases[kernel.phase]) {
      byId("phase").value = kernel.phase;
      this.plan.showPhase(this.report.phases[kernel.phase]);
    }
    this.plan.point(null);
    this.plan.select(kernel);
    this.showLink();
    this.table.mark(kernel);
    this.timeline?.select(kernel?.name);
    showDetails(this.report, kernel, this.actions);
  }

  reveal(kernel) {
    this.select(kernel);
    this.plan.reveal(kernel);
  }
}

async function start() {
  const report = await (await unpack(byId("content").textContent)).json();
  for (const phase of report.phases) {
    phase.byIndex = new Map(phase.kernels.map((kernel) => [kernel.index, kernel]));
    phase.levels = new Uint8Array(await (await unpack(phase.links.levels)).arrayBuffer());
  }
  showHostOps(report);
  showTarget(report);
  new Page(report);
  if (!report.timeline) {
    sayHowToGet(
      "timeline",
      "Run `waferc simulate DIR --input IN.npz --trace trace.json`, and make this page with `--trace trace.json`.",
    );
  }
  for (const id of ["timeline", "stages"].filter((id) => report[id] && !report[id].certain))
    byId(id).firstChild.append(quiet(" names no build, so it may not be this artifact's"));
  if (report.stages) await new Stages(report.stages.list).choose(report.stages.list[0]);
  else
    sayHowToGet(
      "stages",
      "An artifact holds no IR. Compile with `--dump-ir FOLDER`, and make this page with `--ir FOLDER`.",
    );
  document.body.dataset.ready = "true";
}

start();
