"""Plans language models for a whole WSE-2: their rates beside the published ones of a CS-2, and
the host's CPU time and memory for each plan. docs/internals/timing.md names the sources."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import waferc
from benchmarks.arguments import case_parser
from benchmarks.measuring import alone, peak_gib

LEAST_RATIO, MOST_RATIO = 0.5, 1.5
# A kernel that has run out of colors for its buses falls far below this.
LEAST_EFFICIENCY = 0.1
MOST_GIB = 4


def gpt(layers: int, width: int, heads: int) -> dict[str, Any]:
    """As Cerebras-GPT, which has no dropout."""
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": 2048}
    kind = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    no_dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    return kind | sizes | no_dropout | {"activation_function": "gelu"}


def _sizes(layers: int, width: int, inner: int, heads: int) -> dict[str, Any]:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    return dict(zip(names, (layers, width, inner, heads)))


def llama(*sizes: int, key_heads: int = 8, words: int = 128_256) -> dict[str, Any]:
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    more = {"num_key_value_heads": key_heads, "vocab_size": words, "max_position_embeddings": 8192}
    return kind | _sizes(*sizes) | more


GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_positions": 2048}
BERT = {"model_type": "bert", "architectures": ["BertForMaskedLM"]} | _sizes(24, 1024, 4096, 16)


class Case(NamedTuple):
    """`published` is in samples a second, and `seconds` is the goal for the plan's CPU time."""

    config: dict[str, Any]
    batch: int
    sequence: int = 2048
    published: float | None = None
    seconds: float | None = None
    mode: str = "auto"
    task: str = "train"


CASES = {
    "gpt-256m": Case(gpt(14, 1088, 17), 256, published=373, mode="streaming"),
    "gpt-2.7b": Case(gpt(32, 2560, 32), 256, published=46.8, mode="streaming"),
    "gpt-6.7b": Case(gpt(32, 4096, 32), 256, published=22.7, mode="streaming"),
    "gpt-20b": Case(gpt(44, 6144, 64), 256, published=7.72, mode="streaming"),
    "gpt2-small": Case(GPT2, 112, published=516, mode="streaming"),
    "llama-7b": Case(
        llama(32, 4096, 11008, 32, key_heads=32, words=32_000), 99, 2048, 20.45, mode="streaming"
    ),
    "bert-resident": Case(BERT, 1024, 128, 6493, mode="pipelined"),
    "bert-streamed": Case(BERT, 1024, 128, 4048, mode="streaming"),
    "llama3-8b": Case(llama(32, 4096, 14336, 32), 64, seconds=60),
    "llama3-8b-320-layers": Case(llama(320, 4096, 14336, 32), 64),
    "llama3-70b": Case(llama(80, 8192, 28672, 64), 64, seconds=120),
    "llama3-8b-prefill": Case(llama(32, 4096, 14336, 32), 1, 4096, task="prefill"),
}


def measure(name: str, short_sums: int) -> tuple[str, bool]:
    """A line of the table, and whether the case meets its goals."""
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.config))
        sizes = {"task": case.task, "batch": case.batch, "sequence": case.sequence}
        try:
            program = waferc.plan(
                folder, **sizes, precision="mixed", mode=case.mode, short_sums=short_sums
            )
        except waferc.Error as error:
            return f"{name:21} refused: {error}", False
    program.verify()
    seconds, gib = time.process_time(), peak_gib()
    report = program.report
    rate = report["samples_per_second"]
    ratio = rate / case.published if case.published else None
    line = (
        f"{name:21} {report['mode']:9} {report['micro_batch'] or case.batch:5} {rate:9.4g} "
        f"{report['tokens_per_second']:9,.0f} {report['efficiency']:10.1%} "
        f"{case.published or '':>9} {f'{ratio:.2f}' if ratio else '':>5} {seconds:5.0f} {gib:4.1f}"
    )
    is_near = ratio is None or LEAST_RATIO <= ratio <= MOST_RATIO
    is_near = is_near and report["efficiency"] >= LEAST_EFFICIENCY
    return line, is_near and (not case.seconds or (seconds < case.seconds and gib < MOST_GIB))


def main() -> None:
    parser, met = case_parser(__doc__, CASES), []
    parser.add_argument("--short-sums", type=int, default=0, help="as for waferc plan")
    args = parser.parse_args()
    print(f"{'':21} mode      micro samples/s  tokens/s efficiency published ratio   CPU  GiB")
    for name in args.names:
        line, meets = alone(measure, name, args.short_sums)
        print(line + "  missed" * (not meets), flush=True)
        met.append(meets)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
