"""A pretrained model's tokens, compile time and host rate, beside eager PyTorch's.

python -m benchmarks.generation [MODEL ...]
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import waferc

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT, TOKENS, ROUNDS = "The largest computer chip in the world is", 32, 2
THREADS = [1, torch.get_num_threads()]


def timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds that passed, and those of the CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    return work(), time.perf_counter() - wall, time.process_time() - cpu


def compare(name: str, target: str) -> bool:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(PROMPT)["input_ids"]
    generator, _, compiling = timed(lambda: waferc.Generator(model, target, context=64))

    def on_the_wafer() -> list[int]:
        return generator.generate(ids, TOKENS, end_tokens=[]).token_ids

    def in_pytorch(threads: int) -> list[int]:
        torch.set_num_threads(threads)
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
        return model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()

    _, _, first = timed(on_the_wafer)
    # On a busy machine PyTorch is faster with one thread, so its better rate counts.
    rounds = [(timed(on_the_wafer), timed(partial(in_pytorch, n))) for n in THREADS * ROUNDS]
    same = all(ours[0] == theirs[0] for ours, theirs in rounds)
    print(f"{name}: the {TOKENS} tokens {'agree' if same else 'DIFFER'}")
    print(f"  CPU time: {compiling:.0f} s to compile, {first:.0f} s for the first text")
    for clock, column in (("wall", 1), ("CPU", 2)):
        ours, theirs = (TOKENS / min(x[side][column] for x in rounds) for side in (0, 1))
        print(
            f"  host tokens/s, {clock} time: {ours:.1f} against {theirs:.1f}, {ours / theirs:.2f}x"
        )
    print(f"  estimated on {target}: {generator.program.report['tokens_per_second']:,.0f} tokens/s")
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--target", default="wse2")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    sys.exit(sum(not compare(name, args.target) for name in args.models))


if __name__ == "__main__":
    main()
