import dataclasses
import itertools
import sys

import numpy as np
import pytest

from dialects import nn
from dialects.nn import isa
from passes import routing
from passes.lowering import allocate, lower
from passes.simplify import scales
from wafer_model.program.instructions import Recv
from waferc import debug


def _floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def _stack(layers):
    """Four ops to a layer. One layer divides, one subtracts, and one reverses its input."""
    rng, b = np.random.default_rng(0), nn.Builder()
    x = b.input("x", nn.TensorSpec((4, 12), "float32"))
    divides, subtracts, reverses = (layers * n // 4 for n in (1, 2, 3))
    for n in range(layers):
        b.layer = "divides" if n == divides else "subtracts" if n == subtracts else f"fc{n}"
        if n == reverses:
            b.layer = "reverses"
            x = b.apply(isa.Reverse((1,)), x)
        weight = np.linalg.qr(_floats(rng, 12, 12))[0]
        y = b.contract("mk,kn->mn", x, b.constant(weight))
        if n != reverses:
            scale = b.constant(1.2 + _floats(rng, 1, 12) / 20)
            y = y / scale if n == divides else y * scale
        bias = b.constant(_floats(rng, 1, 12) / 10)
        x = b.map("tanh", y - bias if n == subtracts else y + bias)
    b.output("y", x)
    return b.module


@pytest.fixture
def stack():
    return _stack


@pytest.fixture
def adam_step():
    """ReLU, a bias whose gradient is nothing but rounding, and an update that follows its sign."""
    rng, b = np.random.default_rng(0), nn.Builder()
    x = b.input("x", nn.TensorSpec((16, 24), "float32"))
    w, bias = b.state("w", _floats(rng, 24, 20) / 5), b.state("bias", _floats(rng, 1, 20))
    b.layer = "fc"
    h = b.contract("mk,kn->mn", x, w) + bias
    h = b.map("max", h - b.reduce("add", h, [0], keepdims=True) / 16, 0)
    b.output("loss", b.reduce("add", h * h, [0, 1]))
    slope = h - b.reduce("add", h, [0], keepdims=True) / 16
    slopes = b.contract("mk,mn->kn", x, slope), b.reduce("add", slope, [0], keepdims=True)
    b.layer = "adam"
    for name, state, gradient in zip(("w", "bias"), (w, bias), slopes):
        moment = b.state(f"{name}/moment", np.zeros(state.shape, np.float32))
        b.update(moment, renewed := moment * 0.9 + gradient * gradient)
        b.update(state, state - gradient / (b.map("sqrt", renewed) + 1e-8) * 0.01)
    return b.module


@pytest.fixture
def plant(monkeypatch):
    """Plants a slip, such as a pass's author might make, in the pass of that name."""

    def in_fold_scales():
        right = scales._scale_weight

        def always_multiplies(b, product, scale, by):
            return right(b, product, isa.Map("mul"), by)

        monkeypatch.setattr(scales, "_scale_weight", always_multiplies)

    def in_lower():
        right = lower.Program.compute

        def swaps_a_difference(self, operation, inputs, *rest):
            inputs = inputs[::-1] if operation.name == "sub" else inputs
            return right(self, operation, inputs, *rest)

        monkeypatch.setattr(lower.Program, "compute", swaps_a_difference)

    def in_route():
        right = routing._with_colors

        def forgets_reversals(kernel, *rest):
            kernel = right(kernel, *rest)
            program = [
                dataclasses.replace(s, views=tuple(v for v in s.views if v.name != "reverse"))
                if isinstance(s, Recv)
                else s
                for s in kernel.program
            ]
            return kernel.with_contents(kernel.buffers, program)

        monkeypatch.setattr(routing, "_with_colors", forgets_reversals)

    def in_allocate():
        right = allocate.with_addresses

        def overlaps(kernel, target):
            kernel = right(kernel, target)
            first = min(buffer.address for buffer in kernel.buffers)
            buffers = (dataclasses.replace(b, address=first) for b in kernel.buffers)
            return kernel.with_contents(buffers, kernel.program)

        monkeypatch.setattr(allocate, "with_addresses", overlaps)

    def crash_in_lower():
        right = lower.Program.compute

        def lacks_a_case(self, operation, *rest):
            return {}[operation.name] if operation.name == "sub" else right(self, operation, *rest)

        monkeypatch.setattr(lower.Program, "compute", lacks_a_case)

    slips = {
        "nn-fold-scales": in_fold_scales,
        "lower": in_lower,
        "route": in_route,
        "allocate": in_allocate,
        "crash": crash_in_lower,
    }
    return lambda name: slips[name]()


@pytest.fixture
def small_model(tmp_path):
    """A four-layer stack in `model`, with settings that compile quickly."""
    debug.stop_after("import", _stack(4), tmp_path / "model", target="6x6", effort=0)
    return tmp_path / "model"


@pytest.fixture
def saved(tmp_path):
    """A program's artifact, as bytes by file name."""

    def contents(program):
        program.save(tmp_path / "saved")
        return {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}

    return contents


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts a package on the path as pip would: a module, and metadata with its entry points."""
    numbers = itertools.count()

    def installed(module, source, entry_points):
        site = tmp_path / f"site{next(numbers)}"
        (metadata := site / f"{module}-1.0.dist-info").mkdir(parents=True)
        (site / f"{module}.py").write_text(source)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        sections = (
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
            for group, entries in entry_points.items()
        )
        (metadata / "entry_points.txt").write_text("\n".join(sections))
        monkeypatch.syspath_prepend(site)
        sys.modules.pop(module, None)
        return site

    return installed
