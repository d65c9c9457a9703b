// The IR after each stage. A stage is unpacked only when it is chosen.

const LINES_AT_ONCE = 400;

/** These stages build a new module and number its values afresh, which is no change. */
const RENUMBERS = /-(plan|replicate)$/;

/** Both texts in one list, in linear time. A line that only moved counts as kept. */
function compared(earlier, later, renumbered) {
  const key = (line) => (renumbered ? line?.replace(/%[\w.$-]+/g, "%") : line)?.trim();
  const surplus = new Map();
  const tally = (line, more) => surplus.set(key(line), (surplus.get(key(line)) ?? 0) + more);
  for (const line of later) tally(line, 1);
  for (const line of earlier) tally(line, -1);
  const lines = [];
  for (let i = 0, j = 0; i < earlier.length || j < later.length; ) {
    const differ = key(earlier[i]) !== key(later[j]);
    if (differ && surplus.get(key(earlier[i])) < 0) {
      tally(earlier[i], 1);
      lines.push({ text: earlier[i++], change: "removed" });
    } else if (differ && surplus.get(key(later[j])) > 0) {
      tally(later[j], -1);
      lines.push({ text: later[j++], change: "added" });
    } else {
      lines.push({ text: later[j++] });
      i++;
    }
  }
  return lines;
}

class Stages {
  constructor(stages) {
    this.stages = stages;
    const columns = [
      textColumn("Stage", (stage) => stage.name, "wraps"),
      numberColumn("Lines", (stage) => stage.lines),
    ];
    this.table = new Table(columns, stages, { choose: (stage) => this.choose(stage) });
    const oninput = () => this.list(LINES_AT_ONCE);
    this.search = element("input", {
      type: "search",
      placeholder: "Find in the IR",
      "aria-label": "Find in the IR",
      oninput,
    });
    this.onlyChanges = element("input", { type: "checkbox", oninput });
    this.note = quiet();
    this.text = element("div", { id: "ir", class: "scroll" });
    const tools = element(
      "div",
      { class: "tools" },
      this.search,
      element("label", {}, this.onlyChanges, " Only changes"),
      this.note,
    );
    byId("stages").append(
      element(
        "div",
        { class: "stage-view" },
        scrolling(this.table),
        element("div", {}, tools, this.text),
      ),
    );
  }

  async linesOf(stage) {
    return (stage.unpacked ??= (await (await unpack(stage.text)).text()).split("\n"));
  }

  async choose(stage) {
    this.chosen = stage;
    this.table.mark(stage);
    const before = this.stages[this.stages.indexOf(stage) - 1];
    const [lines, earlier] = await Promise.all([
      this.linesOf(stage),
      before && this.linesOf(before),
    ]);
    if (this.chosen !== stage) return;
    this.lines = compared(earlier ?? lines, lines, RENUMBERS.test(stage.name));
    this.list(LINES_AT_ONCE);
    this.text.scrollTo(0, 0);
  }

  list(most) {
    const wanted = this.search.value.toLowerCase();
    const lines = this.lines.filter(
      ({ text, change }) =>
        (change || !this.onlyChanges.checked) && text.toLowerCase().includes(wanted),
    );
    const total = (change) => count(this.lines.filter((line) => line.change === change).length);
    const cut = this.chosen.cut ? ` Shortened here; ${this.chosen.name}.mlir has it all.` : "";
    const news =
      this.chosen === this.stages[0]
        ? ""
        : `${total("added")} lines added and ${total("removed")} removed since the stage before.`;
    setContent(this.note, news + cut);
    const line = ({ text, change }) => element("div", { class: change }, text || " ");
    const more = element(
      "button",
      { onclick: () => this.list(4 * most) },
      `Show more of ${count(lines.length)} lines`,
    );
    setContent(
      this.text,
      element("pre", {}, lines.slice(0, most).map(line)),
      lines.length > most && more,
    );
  }
}
