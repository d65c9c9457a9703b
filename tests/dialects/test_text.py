import io

import numpy as np
import pytest
from xdsl.printer import Printer

import waferc
from benchmarks.random_graphs import random_case
from dialects import nn
from dialects.fabric import TargetOp
from dialects.text import parse_module, verify
from passes.pipeline import PIPELINE, run_passes


def generic(module):
    text = io.StringIO()
    Printer(text, print_generic_format=True).print_op(module)
    return text.getvalue()


@pytest.mark.parametrize("kind", ["train_conv", "attention"])
def test_the_text_round_trips_and_can_resume_after_every_pass(kind):
    module = random_case(5, kind, scale=3).module
    module.body.block.add_op(TargetOp(waferc.Target(width=9, height=7)))
    for step in PIPELINE:
        resumed = parse_module(str(module))
        run_passes([step], module)
        verify(module)
        if not step.name.startswith("nn-"):
            run_passes([step], resumed)
            assert str(resumed) == str(module) == str(parse_module(generic(module))), step.name
    assert "pe.program" in str(module)


def test_odd_names_and_numbers_survive():
    builder = nn.Builder()
    builder.layer = 'a "b" \\ <c>\n層'
    values = np.array([-0.0, 1e-5, np.inf, -np.inf, np.nan, 1 / 3], np.float32)
    builder.output(builder.layer, builder.constant(values))
    parsed = parse_module(str(builder.module))
    assert next(iter(parsed.ops)).layer == builder.layer
    assert nn.interpret(parsed, {}).outputs[builder.layer].tobytes() == values.tobytes()


X = '%x = nn.input {name = "x"} : tensor<4xf32>\n'
GROUP = 'kernel.group @g kind "fc" '
RECT = 'fabric.rect {name = "k", kind = "fc", x = 0, y = 0, width = 2, height = 1}\n'
SPLITS = 'splits = [{axis = "x", parts = 2, step = 2}]'
HALVES = f'pe.buffer {{name = "a", shape = [4], {SPLITS}, kind = "constant"}}'
NEGATE = 'pe.compute {operation = {op = "neg"}, inputs = ["a"], output = "b"}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (X + "%y = nn.exp %x : tensor<5xf32>", r"gives float32\[4\], not float32\[5\]"),
        (X + "%y = nn.add %x : tensor<4xf32>", "2 operand"),
        ("%y = nn.exp %x : tensor<4xf32>\n" + X, "before its definition"),
        ('%x = nn.input {name = "x"} : tensor<?xf32>', "static shape"),
        ("%c = nn.constant {values = [1, 2]} : tensor<1000xf32>", "needs 1000 values, not 2"),
        (X + "nn.update %x, %x", "needs an nn.state"),
        (X + "%y = nn.transpose %x {prem = [0]} : tensor<4xf32>", "perm"),
        (
            X + '%y = nn.exp %x in #kernel.site<{group = "g", dims = [0]}> : tensor<4xf32>',
            "no kernel.group",
        ),
        ("kernel.resume @g { kernel.yield }", "no kernel.group 'g'"),
        (GROUP + "{ kernel.yield }\n" + GROUP + "{ kernel.yield }", "Redefinition of symbol"),
        (X + GROUP + "{ %y = nn.exp %x : tensor<4xf32> }", "end in a kernel.yield"),
        (GROUP + "{ " + RECT + "kernel.yield }", "only nn ops"),
        (
            X + GROUP + "{ %y = nn.exp %x : tensor<5xf32> kernel.yield }",
            r"op 1 \(kernel.group\): op 0 \(nn.exp\)",
        ),
        ("builtin.module attributes {waferc.version = 3} { nn.new }", "version 3.*Upgrade waferc"),
        ('kernel.tiling {group = "g", kernel = "k", x = [[0, 2]], y = [[0, 2]]}', "distinct"),
        (RECT.replace("width = 2", "width = 0"), "width: input should be greater than 0"),
        ('fabric.routes {name = "r", rows = [[0, 0, 1, 1, 0, 0, 2]]}', "rx and tx"),
        ('pe.program "k" {}', "needs a fabric.rect"),
        (RECT + 'pe.program "k" { pe.send {buffer = "a"} }', "no buffer 'a'"),
        (RECT.replace("= 2", "= 3") + f'pe.program "k" {{ {HALVES} }}', "do not suit 3x1"),
        (
            RECT + f'pe.program "k" {{ {HALVES} pe.buffer {{name = "b", shape = [4]}} {NEGATE} }}',
            "'a' is not tiled to match",
        ),
    ],
)
def test_each_verifier_rejects(text, message):
    with pytest.raises(waferc.Error, match=message):
        parse_module(text)
