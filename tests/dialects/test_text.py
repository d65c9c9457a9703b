import numpy as np
import pytest
from xdsl.dialects.builtin import FloatAttr, IntegerAttr

import waferc
from benchmarks.random_graphs import random_case
from dialects import nn
from dialects.fabric import TargetOp
from dialects.pe import read_kernels
from dialects.text import module_text, parse_module, verify
from passes.pipeline import PIPELINE, run_passes
from wafer_model.program.instructions import Compute, Send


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
            assert (
                str(resumed) == str(module) == str(parse_module(module_text(module, generic=True)))
            ), step.name
            assert read_kernels(parse_module(module_text(module)))[0] == read_kernels(module)[0]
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
ON_TWO = 'fabric.rect @k {kind = "fc", x = 0, y = 0, width = 2, height = 1}\n'
W = '%w = pe.buffer {kind = "constant"} : !pe.tiles<4xf32>\n'


def program(body):
    return f"{ON_TWO}pe.program @k {{ {body} }}\n"


def generic(name, properties):
    kind = "tensor<4xf32>"
    return f'%y = "nn.{name}"(%x, %x) <{{{properties}}}> : ({kind}, {kind}) -> {kind}'


def test_an_op_follows_its_properties():
    module = parse_module(
        X + "%y = nn.pad %x {low = [1], high = [0], interior = [0]} : tensor<5xf32>"
    )
    pad = module.body.block.last_op
    assert pad.operand.type.get_shape() == (4,)
    pad.properties["value"] = FloatAttr(-0.0, 64)
    for each in (module, module.clone(), parse_module(module_text(module))):
        assert repr(each.body.block.last_op.record.value) == "-0.0"


def test_a_program_follows_its_operands_and_properties():
    temporaries = "".join(f"%t_{n} = pe.buffer : !pe.tiles<4xf32>\n" for n in (1, 2))
    steps = 'pe.compute %w into %t_1 {op = "exp"} pe.send %t_1 {everyone = true}'
    module = parse_module(program(W + temporaries + steps))
    _, first, second, _, send = module.body.block.last_op.body.ops
    first.result.replace_all_uses_with(second.result)
    send.properties["color"] = IntegerAttr(5, 64)
    texts = module_text(module), module_text(module.clone(clone_name_hints=False), generic=True)
    for each in (module, module.clone(), *map(parse_module, texts)):
        (kernel,), _ = read_kernels(each)
        assert [buffer.name for buffer in kernel.buffers] == ["w", "t_1", "t_2"]
        assert kernel.program == (
            Compute(nn.isa.Map("exp"), ("w",), "t_2"),
            Send("t_2", color=5, everyone=True),
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (X + "%y = nn.exp %x : tensor<5xf32>", r"gives float32\[4\], not float32\[5\]"),
        (X + "%y = nn.add %x : tensor<4xf32>", "2 operand"),
        (X + generic("mul", 'function = "add"'), "property 'function' is not defined"),
        (X + generic("mul", 'fields = #nn.record<Map {function = "add"}>'), "nn.mul cannot hold"),
        (X + generic("contract", "equation = 3"), "should be .* string"),
        (X + generic("contract", ""), "equation"),
        (X + generic("contract", 'equation = "a,a->a", half = "fp8"'), "half: input should be"),
        (X + f"%y = nn.transpose %x {{perm = [{2**70}]}} : tensor<4xf32>", "fit in 64 bits"),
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
        ("pe.program @k {}", "@k needs a fabric.rect"),
        (program("") + ON_TWO, 'Redefinition of symbol "k"'),
        (program("pe.send %a"), "no buffer %a"),
        (X + program("pe.send %x"), "no buffer %x"),
        (program(W + "pe.send %w {flow = @f}"), "no pe.flow @f"),
        ('fabric.flow @f {bus = "b", lanes = 1, cycles = 1}', "no pe.flow @f"),
        (program(W + "pe.send %w {colour = 1}"), "no field 'colour'"),
        (program(W + "pe.send %w {color = 40}"), "color: input should be less than 32"),
        (program(W + "pe.recv %w sending %w"), "`own` goes with `sending"),
        (program(W + "pe.loop 0 {}"), "turns: input should be greater"),
        (program(W + "pe.loop 2 { pe.loop 2 {} }"), "do not nest"),
        (program(W + X), "only pe buffers and instructions"),
        (program(W + "%v = pe.window %w : !pe.tiles<5xf32>"), "source of its own type"),
        (program("%v = pe.buffer {values = [1]} : !pe.tiles<1xf32>"), "only a buffer of kind"),
        (program("%v = pe.buffer : !pe.tiles<4xf64>"), "a type that PEs hold"),
        (program("%v = pe.buffer : tensor<4xf32>"), "type is !pe.tiles"),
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
