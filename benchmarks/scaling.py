"""Plans GPT-6.7B's training on 1 to 16 wafers, and at 0% to 90% sparsity, with what limits each.

The step is that of the published CS-2 runs: 256 sequences of 2,048 tokens, in mixed precision.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import waferc
from benchmarks.arguments import case_parser
from benchmarks.plans import gpt
from codegen.report.breakdown import LABELS

STEP = {"task": "train", "batch": 256, "sequence": 2048, "mode": "streaming", "precision": "mixed"}
CASES: dict[str, dict[str, Any]] = {
    **{f"wafers-{n}": {"wafers": n} for n in (1, 2, 4, 8, 16)},
    **{f"sparsity-{n}": {"assumed_sparsity": n / 100} for n in (50, 75, 90)},
}


def describe(name: str, report: dict[str, Any]) -> str:
    cycles, system = report["cycles_per_step"], report["system"]
    parts = sorted(report["cycles_by_part"].items(), key=lambda part: -part[1])[:4]
    return (
        f"{name}: {report['samples_per_second']:.1f} samples/s, {report['efficiency']:.1%} of the "
        f"peak, in micro-batches of {report['micro_batch']}\n"
        f"  The link is busy for {system['link_cycles'] / cycles:.0%} of a step, and the store for "
        f"{system['store_cycles'] / cycles:.0%}.\n"
        f"  {report['bottleneck']['text']}\n"
        f"  Most cycles: {', '.join(f'{LABELS[key]} {x / cycles:.0%}' for key, x in parts)}"
    )


def main() -> None:
    names = case_parser(__doc__, CASES).parse_args().names
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(gpt(32, 4096, 32)))
        for name in names:
            print(describe(name, waferc.plan(config, **STEP, **CASES[name]).report), flush=True)


if __name__ == "__main__":
    main()
