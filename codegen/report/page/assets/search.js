// Finds kernels by their name, their kind or any of their layers.

class Search {
  constructor(table, choose) {
    this.table = table;
    this.choose = choose;
    this.box = byId("kernel-filter");
    this.box.oninput = () => this.filter();
    this.box.addEventListener("keydown", (event) => event.key === "Enter" && this.chooseNext());
  }

  filter() {
    const wanted = this.box.value.trim();
    const matches = (name) => name.toLowerCase().includes(wanted.toLowerCase());
    const layersOf = (kernel) => (wanted ? kernel.source_ops.filter(matches) : []);
    this.table.filter(
      (kernel) => [kernel.name, kernel.kind].some(matches) || layersOf(kernel).length > 0,
    );
    for (const [kernel, line] of this.table.lines) {
      const [first, ...others] = layersOf(kernel);
      const more = others.length > 0 && ` and ${count(others.length)} more`;
      setContent(line.querySelector(".note"), first && ["has ", breakable(first), more]);
    }
    this.chosen = null;
    const found = this.table.shownRows().length;
    setContent(
      byId("found"),
      wanted &&
        (found
          ? `${count(found)} of ${count(this.table.lines.size)} kernels. Enter chooses ${found > 1 ? "each in turn" : "it"}.`
          : ["No kernel or layer matches “", isolated(wanted), "”."]),
    );
  }

  chooseNext() {
    const rows = this.table.shownRows();
    this.chosen = rows[(rows.indexOf(this.chosen) + 1) % rows.length];
    if (this.chosen) this.choose(this.chosen);
  }
}
