"""Runs ONNX's own node tests through the whole compiler and the wafer model."""

import argparse
import collections
import multiprocessing
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper
from rich.progress import track

import waferc
from waferc import onnx_backend

VERDICTS = {
    "pass": "within the case's own tolerance",
    "rounding": "outside it, but within 2 units in the last place of the largest output",
    "narrowed": "wrong because float32 cannot hold a float64 input",
    "refused": "refused with a message",
    "wrong": "a wrong answer",
    "crash": "a traceback",
}
# The worker processes are replaced after each batch, since XLA keeps all the code it compiles.
BATCH = 100


class Case(NamedTuple):
    name: str
    model: ModelProto
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    rtol: float
    atol: float


class Result(NamedTuple):
    name: str
    verdict: str
    detail: str = ""
    bound: bool = False


def _is_static_and_ordinary(model: ModelProto) -> bool:
    """Tensors of static shape and NumPy's own real types, and no subgraphs."""
    types = [value.type for value in (*model.graph.input, *model.graph.output)]
    return not any(a.HasField("g") for node in model.graph.node for a in node.attribute) and all(
        found.HasField("tensor_type")
        and found.tensor_type.elem_type <= TensorProto.UINT64
        and found.tensor_type.elem_type != TensorProto.STRING
        and all(dim.HasField("dim_value") for dim in found.tensor_type.shape.dim)
        for found in types
    )


def _arrays(values: Sequence[Any]) -> list[np.ndarray]:
    return [
        numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in values
    ]


def collect_cases() -> list[Case]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    cases = [
        Case(case.name, case.model, *map(_arrays, case.data_sets[0]), case.rtol, case.atol)
        for case in found
        if _is_static_and_ordinary(case.model)
    ]
    return sorted(cases, key=lambda case: case.name)


def _judge(case: Case, got: np.ndarray, wanted: np.ndarray) -> str:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return "wrong"
    if wanted.dtype.kind != "f":
        return "pass" if np.array_equal(got, wanted) else "wrong"
    if np.allclose(got.astype(float), wanted.astype(float), case.rtol, case.atol, equal_nan=True):
        return "pass"
    last_place = np.spacing(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    if np.allclose(got.astype(float), wanted.astype(float), 0, 2 * last_place, equal_nan=True):
        return "rounding"
    wide = [x for x in case.inputs if x.dtype == np.float64]
    return "narrowed" if any((x.astype(np.float32) != x).any() for x in wide) else "wrong"


def run_case(case: Case, target: str) -> Result:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*float64")
            prepared = onnx_backend.prepare(case.model, target=target)
            outputs = prepared.run(case.inputs)
        pairs = zip(outputs, case.outputs, strict=True)
        worst = max((_judge(case, *pair) for pair in pairs), key=list(VERDICTS).index)
        return Result(case.name, worst, bound=bool(prepared.bound))
    except waferc.Error as error:
        return Result(case.name, "refused", " ".join(str(error).split())[:200])
    except Exception:
        return Result(case.name, "crash", traceback.format_exc(limit=-3))


def _run_batch(cases: Sequence[Case], target: str) -> list[Result]:
    return [run_case(case, target) for case in cases]


def run_cases(cases: Sequence[Case], target: str, jobs: int) -> Iterator[Result]:
    batches = [cases[start : start + BATCH] for start in range(0, len(cases), BATCH)]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        for results in pool.map(_run_batch, batches, [target] * len(batches)):
            yield from results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="run the cases whose names match this pattern")
    parser.add_argument("--every", type=int, default=1, help="run one case in this many")
    parser.add_argument("--target", default="wse2")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--verbose", action="store_true", help="show each refusal")
    args = parser.parse_args()
    cases = [case for case in collect_cases() if re.search(args.match, case.name)][:: args.every]
    results = []
    for result in track(run_cases(cases, args.target, args.jobs), "ONNX cases", len(cases)):
        results.append(result)
        if result.verdict != "pass" and (args.verbose or result.verdict != "refused"):
            print(f"{result.verdict:9}{result.name}  {result.detail}", flush=True)
    counts = collections.Counter(result.verdict for result in results)
    print(f"\n{len(cases)} static node cases with ordinary dtypes, on {args.target}, no host ops")
    for verdict, meaning in VERDICTS.items():
        print(f"{counts[verdict]:6} {verdict:9}{meaning}")
    bound = sum(result.bound and result.verdict == "pass" for result in results)
    print(
        f"In {bound} passes, inputs needed at compile time (shapes, axes) were bound as constants."
    )
    return 1 if counts["wrong"] or counts["crash"] else 0


if __name__ == "__main__":
    sys.exit(main())
