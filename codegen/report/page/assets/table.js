// A table that sorts by any column, and whose rows may be chosen.

const NAME_ORDER = new Intl.Collator("en", { numeric: true });

/** A column has a `title`, the `value` to sort a row by, and perhaps a way to `show` it. */
const textColumn = (title, value, style) => ({
  title,
  value,
  style,
  show: (row) => (style?.includes("wraps") ? breakable : isolated)(value(row)),
});

const numberColumn = (title, value, format = count) => ({
  title,
  value,
  style: "number",
  descends: true,
  show: (row) => format(value(row), row),
});

/** The column with a line of small print under each value. */
const noted = (column, note) => ({
  ...column,
  show: (row) => [column.show(row), element("div", { class: "note quiet" }, note(row))],
});

class Table {
  constructor(columns, rows, { choose, point, sortBy } = {}) {
    this.columns = columns;
    this.lines = new Map(rows.map((row) => [row, this.line(row, choose, point)]));
    this.headings = columns.map((column) =>
      element(
        "th",
        {
          class: column.style === "number" ? "number" : undefined,
          scope: "col",
          title: column.hint,
        },
        element("button", { onclick: () => this.sort(column) }, column.title),
      ),
    );
    this.body = element("tbody", {}, [...this.lines.values()]);
    this.node = element(
      "table",
      {},
      element("thead", {}, element("tr", {}, this.headings)),
      this.body,
    );
    if (sortBy) this.sort(sortBy);
  }

  line(row, choose, point) {
    const cell = (column) => element("td", { class: column.style }, column.show(row));
    const choosing = choose && {
      tabindex: 0,
      onclick: () => choose(row),
      onkeydown: (event) => event.key === "Enter" && choose(row),
    };
    const pointing = point && {
      onpointerenter: () => point(row),
      onpointerleave: () => point(null),
    };
    return element("tr", { ...choosing, ...pointing }, this.columns.map(cell));
  }

  sort(column) {
    this.descends = column === this.sorted ? !this.descends : Boolean(column.descends);
    this.sorted = column;
    const compare = (a, b) => (typeof a === "string" ? NAME_ORDER.compare(a, b) : a - b);
    const rows = [...this.lines.keys()].sort(
      (a, b) => compare(column.value(a), column.value(b)) * (this.descends ? -1 : 1),
    );
    setContent(
      this.body,
      rows.map((row) => this.lines.get(row)),
    );
    for (const heading of this.headings) heading.removeAttribute("aria-sort");
    const order = this.descends ? "descending" : "ascending";
    this.headings[this.columns.indexOf(column)].setAttribute("aria-sort", order);
  }

  filter(keep) {
    for (const [row, line] of this.lines) line.hidden = !keep(row);
  }

  /** The rows that the filter left, in the order shown. */
  shownRows() {
    const rows = new Map([...this.lines].map(([row, line]) => [line, row]));
    return [...this.body.children].filter((line) => !line.hidden).map((line) => rows.get(line));
  }

  /** Scrolls the table's own box to the row, and leaves the page where it is. */
  mark(chosen) {
    for (const [row, line] of this.lines) line.setAttribute("aria-selected", row === chosen);
    const [line, box] = [this.lines.get(chosen), this.node.parentElement];
    if (!line || !box) return;
    const top = line.offsetTop;
    box.scrollTop = clamp(
      box.scrollTop,
      top + 2 * line.offsetHeight - box.clientHeight,
      top - line.offsetHeight,
    );
  }
}

const scrolling = (table) => element("div", { class: "scroll" }, table.node);
