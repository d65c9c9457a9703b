"""PyTorch's own samples for its ops, imported and interpreted, against eager PyTorch.

Usage: python -m benchmarks.aten_conformance [--samples N] [--seed N] [PATTERN ...]
It compares results and gradients, and fails if any is wrong or a Core ATen op goes untried.
"""

import argparse
import collections
import fnmatch
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dialects.nn import interpret
from frontends.torch.capture import capture
from frontends.torch.graph import ancestors
from frontends.torch.importer import import_graph
from frontends.torch.ops import REFUSED
from frontends.torch.recorder import Recorder
from frontends.torch.slots import Slots
from frontends.torch.tensors import held_array, to_numpy
from wafer_model.errors import Error

aten = torch.ops.aten
TOLERANCE = 1e-4
# Their results are undefined, or random. The tests check the distributions.
UNCOMPARED = ("*empty*", "jiterator*")
# Among equal elements, PyTorch leaves open which one's index these give.
TIED = ("topk", "kthvalue")
RANDOM = ("native_dropout", "rand", "randn", "randperm")


@dataclass
class Results:
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    wrong: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    # The ATen ops in the samples that matched.
    tried: set[str] = field(default_factory=set)

    @property
    def untried(self) -> list[str]:
        names = {op.overloadpacket.__name__ for op in core_ops()}
        return sorted(names - self.tried - {*REFUSED, *RANDOM})


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.add(func)
        return func(*args, **kwargs or {})


def _direct_samples() -> Iterator[tuple[str, Callable[..., Any], Any]]:
    """Core ops that PyTorch's samples reach only through others, or not at all."""
    x = torch.randn(2, 3, 7)
    image, channels = torch.randn(2, 3, 4, 5, requires_grad=True), torch.rand(3) + 0.5
    functions: dict[str, Callable[..., Any]] = {
        "adaptive_avg_pool1d": lambda x: aten.adaptive_avg_pool1d(x, [3]),
        "avg_pool1d": lambda x: aten.avg_pool1d(x, [3], [2], [1]),
        "empty": lambda x: torch.empty(2, 3, 7).copy_(x),
        "empty_strided": lambda x: torch.empty_strided((2, 3, 7), (1, 2, 6)).copy_(x),
        "sym_size": lambda x: x * aten.sym_size.int(x, 1),
        "sym_stride": lambda x: x * aten.sym_stride.int(x, 1),
        "sym_numel": lambda x: x * aten.sym_numel(x),
        "sym_storage_offset": lambda x: x * aten.sym_storage_offset(x[1]),
        "sym_is_contiguous": lambda x: x * aten.sym_is_contiguous(x.mT),
        "_local_scalar_dense": lambda x: x.detach() * x[0, 0, 0].item(),
    }
    yield from ((name, function, ((x,), {})) for name, function in functions.items())
    norm = aten._native_batch_norm_legit_no_training
    yield (
        norm.__name__,
        norm,
        ((image, channels, channels, channels * 2, channels * 3, 0, 1e-5), {}),
    )
    for mode in ("reflect", "replicate"):
        yield f"{mode} pad", torch.nn.functional.pad, ((image, (1, 2, 0, 3, 2, 1), mode), {})
    for name, shape in (("conv2d", (4, 3, 2, 2)), ("conv_transpose2d", (3, 4, 3, 2))):
        weight, function = torch.randn(shape, requires_grad=True), getattr(torch, name)
        yield f"{name} of patches", function, ((image, weight), {"stride": shape[2:]})
    yield "upsample_nearest2d", aten.upsample_nearest2d.vec, ((image, [7, 3], None), {})


def _samples(count: int, seed: int) -> Iterator[tuple[str, Callable[..., Any], Any]]:
    from torch.testing._internal.common_methods_invocations import op_db  # Takes seconds.

    torch.manual_seed(seed)
    yield from _direct_samples()
    for info in op_db:
        if any(fnmatch.fnmatch(info.name, pattern) for pattern in UNCOMPARED):
            continue
        for dtype, share in ((torch.float32, count), (torch.int32, 1), (torch.bool, 1)):
            has_ties = info.name in TIED and not dtype.is_floating_point
            if dtype in info.supported_dtypes("cpu") and not has_ties:
                graded = dtype.is_floating_point and info.supports_autograd
                found = list(info.sample_inputs("cpu", dtype, requires_grad=graded))
                chooser = random.Random(f"{seed} {info.full_name}")
                for x in chooser.sample(found, min(share, len(found))):
                    yield info.full_name, info.op, ((x.input, *x.args), x.kwargs)


def _with_gradients(function: Callable[..., Any], arguments: Any) -> list[torch.Tensor]:
    sources = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    results = [
        x for x in tree_leaves(function(*arguments[0], **arguments[1])) if torch.is_tensor(x)
    ]
    ends = [x for x in results if x.requires_grad]
    if not (ends and sources):
        return results
    seeds = [(torch.arange(x.numel()) + 1).cos().reshape(x.shape).to(x.dtype) for x in ends]
    found = torch.autograd.grad(ends, sources, seeds, allow_unused=True)
    return results + [torch.zeros_like(x) if y is None else y for x, y in zip(sources, found)]


def _doubled(_: str, x: torch.Tensor) -> torch.Tensor:
    return x.detach().double() if x.is_floating_point() else x.clone()


def _difference(found: np.ndarray, tensor: torch.Tensor) -> str:
    wanted = to_numpy(tensor.to_dense())
    if found.shape != wanted.shape:
        return f"shape {found.shape}, not {wanted.shape}"
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    close = np.isclose(found, wanted, 0, TOLERANCE * scale, equal_nan=True)
    return "" if close.all() else f"{found[~close][0]:.7g}, not {wanted[~close][0]:.7g}"


def _try(name: str, function: Callable[..., Any], arguments: Any, results: Results) -> str:
    leaves, structure = tree_flatten(arguments)
    tensors = {str(at): x for at, x in enumerate(leaves) if torch.is_tensor(x)}
    if any(x.layout != torch.strided or x.is_complex() for x in tensors.values()):
        return "skipped"

    def call(make: Callable[[str, torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        made = {key: make(key, x).requires_grad_(x.requires_grad) for key, x in tensors.items()}
        given = [made.get(str(at), x) for at, x in enumerate(leaves)]
        return _with_gradients(function, tree_unflatten(given, structure))

    def step(recorder: Recorder) -> dict[str, torch.Tensor]:
        found = call(lambda key, x: recorder.input(key, x.shape, x.dtype))
        return {f"result {at}": x for at, x in enumerate(found)}

    try:
        with _Calls() as calls:
            wanted = call(lambda _, x: x.detach().clone(memory_format=torch.contiguous_format))
    except (RuntimeError, TypeError):
        return "skipped"
    if not wanted or any(torch.Tag.nondeterministic_seeded in op.tags for op in calls.ops):
        return "skipped"
    try:
        graph = capture(name, step, Slots())
        feeds = {key: held_array(x) for key, x in tensors.items()}
        found = interpret(import_graph(graph), feeds).outputs
    except Error as error:
        results.refused[name] = str(error)
        return "refused"
    for at, ((key, x), y) in enumerate(zip(found.items(), wanted, strict=True)):
        # Where float32 cancels badly, PyTorch's own rounding may be the larger error.
        if (difference := _difference(np.asarray(x), y)) and _difference(x, call(_doubled)[at]):
            shown = [f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x for x in leaves]
            results.wrong.append(f"{name}{tree_unflatten(shown, structure)}: {key} is {difference}")
            return "wrong"
    ops = [*calls.ops, *(node.target for node in ancestors(graph.results))]
    results.tried |= {name, *(getattr(op, "__name__", "").partition(".")[0] for op in ops)}
    return "matched"


def run(patterns: Sequence[str] = ("*",), samples: int = 3, seed: int = 0) -> Results:
    results = Results()
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for name, function, arguments in _samples(samples, seed):
            if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                try:
                    results.counts[_try(name, function, arguments, results)] += 1
                except Exception as error:
                    results.wrong.append(f"{name}: {error!r}"[:300])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    results = run(given.patterns, given.samples, given.seed)
    for name, reason in results.refused.items():
        print(f"refused: {name}: {' '.join(reason.split())[:260]}")
    print(*(f"WRONG: {line}" for line in results.wrong), dict(results.counts), sep="\n")
    untried = results.untried if given.patterns == ["*"] else []
    print(f"Core ATen ops that no sample tried: {', '.join(untried) or 'none'}")
    sys.exit(bool(results.wrong or untried))


if __name__ == "__main__":
    main()


def core_ops() -> list[Any]:
    """The overloads that make up Core ATen."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    parts = (name.partition(".") for namespace, _, name in names if namespace == "aten")
    ops = (getattr(getattr(torch.ops.aten, name), kind or "default") for name, _, kind in parts)
    return [op for op in ops if torch.Tag.core in op.tags]
