// One kernel: its time and memory by part, its layers, flows, tiling and program.

const MEMORY_PARTS = {
  code: ["code", "#6b7480"],
  constants: ["constants", "#2f6fde"],
  state: ["weights and optimizer state", "#a583dd"],
  activations: ["activations", "#f2a03d"],
  skip_buffers: ["tensors of steps ahead", "#0a9b86"],
};

// Sections stay open or closed from one kernel to the next.
const openSections = new Set(["layers", "tiling", "program"]);

function section(name, title, table) {
  const ontoggle = (event) => openSections[event.target.open ? "add" : "delete"](name);
  const open = openSections.has(name) ? "" : undefined;
  const heading = element("summary", {}, title, quiet(` ${count(table.lines.size)}`));
  return (
    table.lines.size > 0 &&
    element("details", { id: name, open, ontoggle }, heading, scrolling(table))
  );
}

function cyclesColumns(rows, title) {
  const most = rows.reduce((found, row) => Math.max(found, row.cycles), 1);
  const bar = (row) => stackedBar(row, { cycles: ["cycles", "#8793a3"] }, most);
  return [
    numberColumn(title, (row) => row.cycles),
    { title: "", value: (row) => row.cycles, descends: true, show: bar },
  ];
}

function layersTable({ layers }) {
  const columns = [
    textColumn("Layer", (row) => row.name, "wraps"),
    ...cyclesColumns(layers, "Arithmetic cycles"),
  ];
  return new Table(columns, layers, { sortBy: columns[1] });
}

function indented(content, loops) {
  return loops ? indented(element("div", { class: "in-loop" }, content), loops - 1) : content;
}

function flowsTable(kernel, phase, { choose, point }) {
  const flows = phase.flows.filter((flow) => [flow.sender, flow.receiver].includes(kernel.index));
  const sends = (flow) => flow.sender === kernel.index;
  const peer = (flow) => phase.byIndex.get(sends(flow) ? flow.receiver : flow.sender);
  const columns = [
    textColumn("Way", (flow) => (sends(flow) ? "to" : "from")),
    textColumn("Kernel", (flow) => peer(flow)?.name ?? "the host", "wraps"),
    numberColumn("Lanes", (flow) => flow.lanes),
    numberColumn("Words a step", (flow) => flow.words),
  ];
  return new Table(columns, flows, { point, choose: (flow) => peer(flow) && choose(peer(flow)) });
}

function showBusiestLink(report, phase, { choose, point }) {
  const { busiest, most, users } = phase.links;
  const [x, y, side] = busiest;
  const name = (index) => phase.byIndex.get(index)?.names[0] ?? "the host";
  const flow = ({ sender, receiver }) =>
    sender === null ? "exchanges within a kernel" : `${name(sender)} → ${name(receiver)}`;
  const columns = [textColumn("Flow", flow, "wraps"), ...cyclesColumns(users, "Cycles a step")];
  const table = new Table(columns, users, {
    sortBy: columns[1],
    point: (user) => point(user && phase.flows.find((each) => sameEnds(each, user))),
    choose: ({ sender, receiver }) => {
      const kernel = phase.byIndex.get(sender) ?? phase.byIndex.get(receiver);
      if (kernel) choose(kernel);
    },
  });
  const { width } = report.target;
  const channel = side === "router" || (side === "west" ? !x : side === "east" && x === width - 1);
  const place = channel ? `the I/O channel at row ${y}` : `into (${x}, ${y}) from the ${side}`;
  setContent(
    byId("link"),
    element("h2", {}, "The busiest link", quiet(` ${place}, ${count(most)} cycles a step`)),
    scrolling(table),
  );
}

function tilingTable({ buffers }) {
  const slots = (buffer) => (buffer.slots > 1 ? `, ${buffer.slots} slots` : "");
  const columns = [
    noted(textColumn("Buffer", (buffer) => buffer.name, "wraps"), (b) => b.holds + slots(b)),
    numberColumn("Bytes/PE", (buffer) => buffer.bytes),
    textColumn(
      "Tensor",
      (buffer) => `${buffer.shape} ${buffer.dtype === "uint16" ? "16-bit" : buffer.dtype}`,
      "wraps",
    ),
    noted(textColumn("Tile and split", (buffer) => buffer.tile, "wraps"), (b) => b.splits),
    numberColumn("Address", (buffer) => buffer.address),
  ];
  return new Table(columns, buffers, { sortBy: columns[1] });
}

function programTable({ program }) {
  const rows = program.map((row, number) => ({ ...row, number }));
  const columns = [
    { ...numberColumn("#", (row) => row.number), descends: false },
    {
      ...textColumn("Instruction", (row) => row.text, "code wraps"),
      show: (row) => indented(element("div", {}, isolated(row.text)), row.repeats + row.in_loop),
    },
    textColumn("Layer", (row) => row.layer, "wraps quiet"),
    { ...numberColumn("Cycles", (row) => row.cycles), hint: "In a step, over all turns of a loop" },
  ];
  return new Table(columns, rows);
}

function breakdown(title, note, values, parts, total) {
  return [
    element("h3", {}, title, quiet(` ${note}`)),
    stackedBar(values, parts, total),
    colourKey(parts, values),
  ];
}

function showDetails(report, kernel, actions) {
  if (!kernel) {
    setContent(
      byId("details"),
      quiet(
        "Choose a kernel on the plan or in the table, to see its layers, memory, tiling and program.",
      ),
    );
    return;
  }
  const { step_cycles: step, target } = report;
  const overlap = kernel.cycles > step ? "; its parts overlap from PE to PE" : "";
  const time =
    step &&
    `${count(kernel.cycles)} cycles of work in a step of ${count(step)} (estimates${overlap})`;
  const memory = `${count(kernel.bytes_per_pe)} of ${count(target.sram_bytes)} bytes on each PE`;
  setContent(
    byId("details"),
    element("h2", {}, isolated(kernel.name)),
    element(
      "p",
      { class: "quiet" },
      kernelSummary(kernel, step)[1],
      kernel.name === report.busiest && "; the busiest kernel",
    ),
    step > 0 && breakdown("Time", time, kernel.cycles_by_part, TIME_PARTS, step),
    breakdown("Memory", memory, kernel.bytes_by_part, MEMORY_PARTS, target.sram_bytes),
    section("layers", "Source layers", layersTable(kernel)),
    section("flows", "Flows", flowsTable(kernel, report.phases[kernel.phase], actions)),
    section("tiling", "Tiling of its buffers", tilingTable(kernel)),
    section("program", "PE program", programTable(kernel)),
  );
}
