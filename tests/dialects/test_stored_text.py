"""The IR that each version of waferc stored still opens, and computes what it did."""

import json

import numpy as np
import pytest

import waferc
from dialects import nn
from dialects.kernel import GroupRegion
from dialects.text import module_text, parse_module, read_module
from passes.analysis.graph import read_graph
from tests.fixtures import record_ir
from waferc import debug

EXPECTED = {
    folder / name: expected
    for folder in sorted(record_ir.FOLDER.glob("ir-*"))
    for name, expected in json.loads((folder / "expected.json").read_text()).items()
}


def stored(*patterns):
    paths = [path for path in EXPECTED if any(map(path.match, patterns))]
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


def assert_as_recorded(found, path):
    assert found.keys() == EXPECTED[path]["values"].keys()
    for name, value in EXPECTED[path]["values"].items():
        np.testing.assert_allclose(found[name], value, 1e-5, 1e-6, err_msg=name)


@stored("*-place", "*-route", "kernel-*")
def test_snapshots_and_kernels_keep_their_rectangles_and_values(path):
    program = debug.resume(path) if path.is_dir() else waferc.assemble(path)
    assert record_ir.rectangles(program) == EXPECTED[path]["rectangles"]
    assert_as_recorded(record_ir.after_some_steps(program), path)


@stored("nn-*", "matched-*")
def test_a_model_in_either_form_keeps_its_layers_and_values(path):
    module, state = read_module(path), {}
    for _ in range(record_ir.STEPS):
        outputs, state = nn.interpret(module, {"x": record_ir.samples.whole_numbers(3, 5)}, state)
    assert_as_recorded(outputs | state, path)
    assert {node.op.layer for node in read_graph(module)} == {"", '層 "one"', "two"}
    text = module_text(module)
    assert "waferc.version" in text
    assert module_text(parse_module(module_text(module, generic=True))) == text


def test_groups_that_take_turns_keep_their_order():
    path = record_ir.FOLDER / "ir-1" / "training-place" / "ir.mlir"
    sited = [line for line in path.read_text().splitlines() if "#kernel.site" in line]
    module = read_module(path)
    nodes = [node for node in read_graph(module) if node.site]
    for line, node in zip(sited, nodes, strict=True):
        assert f"{node.op.name} " in line
        assert f'group = "{node.site.group}", dims = ' in line
        assert len(node.site.tiling.loops) == len(node.rule.loops)
    turns = [op.group_name for op in module.ops if isinstance(op, GroupRegion)]
    assert len(turns) > len(set(turns)) > 1
