"""Streams distilgpt2 through a fabric too small to hold it, and checks it against onnxruntime.

Each stage has a process of its own, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

REPOSITORY = "distilbert/distilgpt2"
FILES = ("model.safetensors", "config.json", "tokenizer.json")
Feeds = Mapping[str, np.ndarray]


class Refused(Exception):
    """A stage's message for the user."""


def fetch(folder: Path | None) -> list[Path]:
    from huggingface_hub import hf_hub_download

    try:
        paths = [folder / name if folder else hf_hub_download(REPOSITORY, name) for name in FILES]
        return [Path(path).resolve(strict=True) for path in paths]
    except Exception as error:  # The hub's client has no one type for its failures.
        hint = "Check the network, or pass --model-dir."
        raise Refused(f"cannot load {REPOSITORY}: {error}\n{hint}") from None


def translate(tokenizer_file: Path, text: str | list[int]) -> Any:
    """Text to tokens, or tokens to text."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    return list(tokenizer.encode(text).ids) if isinstance(text, str) else tokenizer.decode(text)


def export_model(weights: Path, config: Path, length: int, output: Path) -> int:
    from export import export

    return export(weights, config, length, output)


def compile_model(model: Path, target: str, artifact: Path) -> dict[str, Any]:
    import waferc

    try:
        program = waferc.compile(model, target, mode="streaming")
        program.save(artifact)
    except waferc.Error as error:
        raise Refused(str(error)) from None
    return program.report


def greedy(logits_of: Callable[[Feeds], Any], prompt: list[int], length: int) -> list[int]:
    tokens = np.zeros((1, length), np.int64)
    tokens[0, : len(prompt)] = prompt
    for at in range(len(prompt), length):
        tokens[0, at] = np.argmax(logits_of({"tokens": tokens, "last": np.array([at - 1])}))
    return tokens[0].tolist()


def generate_on_the_wafer(artifact: Path, prompt: list[int], length: int) -> list[int]:
    import waferc

    program = waferc.load(artifact)
    return greedy(lambda feeds: program.run(feeds)["logits"], prompt, length)


def generate_with_onnxruntime(model: Path, prompt: list[int], length: int) -> list[int]:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return greedy(lambda feeds: session.run(None, feeds)[0], prompt, length)


def _measured(stage: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    result = stage(*arguments)
    unit = 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def apart(stage: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """A stage's result, and the peak resident bytes of its process, libraries included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, stage, *arguments).result()


def demonstrate(args: argparse.Namespace, folder: Path) -> None:
    weights, config, tokenizer = fetch(args.model_dir)
    prompt = translate(tokenizer, args.prompt)
    length = len(prompt) + args.tokens
    if not prompt or args.tokens < 1 or length > 1024:
        raise Refused("give a prompt and --tokens of 1 or more, at most 1,024 tokens together.")
    model, artifact = folder / "distilgpt2.onnx", folder / "artifact"
    print(f"Exporting for {length} tokens", flush=True)
    size, _ = apart(export_model, weights, config, length, model)
    print(f"Compiling for {args.target}", flush=True)
    report, compiling = apart(compile_model, model, args.target, artifact)
    print("Generating", flush=True)
    found, running = apart(generate_on_the_wafer, artifact, prompt, length)
    expected, _ = apart(generate_with_onnxruntime, model, prompt, length)

    target = report["target"]
    fabric = target["width"] * target["height"] * target["sram_bytes"]
    print(f"wafer model: {translate(tokenizer, found)!r}")
    print(f"onnxruntime: {translate(tokenizer, expected)!r}")
    print(f"Weights {size / 1e6:.0f} MB, fabric {fabric / 1e6:.0f} MB, mode {report['mode']}")
    print(f"Estimated cycles for a token: {report['cycles_per_step']:,}")
    for stage, peak in (("compiling", compiling), ("running", running)):
        print(f"Peak host memory, {stage}: {peak / 1e6:.0f} MB, {peak / size:.2f}x the weights")
    if found != expected:
        raise Refused("The tokens differ.")
    print(f"All {args.tokens} tokens agree.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The largest computer chip in the world is")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--target", default="48x48")
    parser.add_argument("--model-dir", type=Path, help=f"holds {', '.join(FILES)}")
    try:
        with tempfile.TemporaryDirectory() as folder:
            demonstrate(parser.parse_args(), Path(folder))
    except Refused as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
