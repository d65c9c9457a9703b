"""Planned decoding speeds of Llama models, beside the published ones.

python -m benchmarks.decoding [CASE ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import waferc
from benchmarks.arguments import case_parser

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256}
_LLAMA |= {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_NAMES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
SIZES = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64)}


class Case(NamedTuple):
    model: str
    target: str
    batch: int
    cached: int
    # Tokens a second for each user.
    goal: int = 0


CASES = {
    "8B": Case("8B", "wse3", 1, 2048, 1500),
    "8B-wse2": Case("8B", "wse2", 1, 4096),
    "8B-batch": Case("8B", "wse3", 8, 2048),
    "70B": Case("70B", "wse3", 1, 2048),
}


def planned(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(_LLAMA | dict(zip(_NAMES, SIZES[case.model]))))
        step = {"task": "decode", "batch": case.batch, "sequence": case.cached}
        return waferc.plan(config, case.target, precision="mixed", **step).report


def main() -> None:
    names, missed = case_parser(__doc__, CASES).parse_args().names, 0
    for name in names:
        start, case = time.process_time(), CASES[name]
        report = planned(case)
        kernels, cycles = report["kernels"], report["cycles_per_step"]
        computing = sum(kernel["cycles_by_part"]["compute"] for kernel in kernels)
        missed += report["tokens_per_second_per_user"] < case.goal
        print(
            f"{name}: {report['tokens_per_second_per_user']:,.0f} tokens/s for each of "
            f"{case.batch}, on {report['wafers']} x {case.target}; {cycles:,} cycles, "
            f"{computing / cycles:.0%} of them arithmetic; {len(kernels)} kernels; longest context "
            f"{report['longest_context']:,}; planned in {time.process_time() - start:.0f} s of CPU",
            flush=True,
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
