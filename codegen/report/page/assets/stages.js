// The IR after each stage. A stage is unpacked only when it is chosen.

const LINES_AT_ONCE = 400;

/** Values are numbered afresh after every pass, which is no change. */
const withoutValueNames = (line) => line.replace(/%[\w.$-]+/g, "%");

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
    this.onlyNew = element("input", { type: "checkbox", oninput });
    this.note = quiet();
    this.text = element("div", { id: "ir", class: "scroll" });
    const tools = element(
      "div",
      { class: "tools" },
      this.search,
      element("label", {}, this.onlyNew, " Only new lines"),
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
    const known = earlier && new Set(earlier.map(withoutValueNames));
    this.lines = lines.map((text) => ({
      text,
      isNew: Boolean(known) && !known.has(withoutValueNames(text)),
    }));
    this.list(LINES_AT_ONCE);
    this.text.scrollTo(0, 0);
  }

  list(most) {
    const wanted = this.search.value.toLowerCase();
    const lines = this.lines.filter(
      ({ text, isNew }) => (isNew || !this.onlyNew.checked) && text.toLowerCase().includes(wanted),
    );
    const fresh = this.lines.filter((line) => line.isNew).length;
    const cut = this.chosen.cut ? ` Shortened here; ${this.chosen.name}.mlir has it all.` : "";
    const news =
      this.chosen === this.stages[0] ? "" : `${count(fresh)} new since the stage before, in green.`;
    setContent(this.note, news + cut);
    const line = ({ text, isNew }) =>
      element("div", { class: isNew ? "new" : undefined }, text || " ");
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
