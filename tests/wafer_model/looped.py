"""Small programs with loops, windows, tokens and collectives, whose tilings are chosen by hand."""

import functools

import numpy as np

import waferc
from dialects.text import parse_module
from passes.pipeline import BACKEND, run_passes


def cut(axis, parts, step):
    return f'{{axis = "{axis}", parts = {parts}, step = {step}}}'


ROWS, SUMMED, COLUMNS = 11, 13, 7
# For x [m, k] times w [k, n] on 4x2 PEs: the loops m, k and n, and how operands and result lie.
PRODUCTS = {
    "result stays": f"""
        loops = [{cut("y", 2, 6)}, {cut("t", 7, 2)}, {cut("x", 4, 2)}], overlaps = true,
        held = [[{cut("y", 2, 6)}, {cut("x", 4, 4)}], [{cut("y", 2, 7)}, {cut("x", 4, 2)}]]""",
    "weights stay": f"""
        loops = [{cut("t", 6, 2)}, {cut("x", 4, 4)}, {cut("y", 2, 4)}], overlaps = true,
        held = [[{cut("y", 2, 6)}, {cut("x", 4, 4)}], none],
        result = [{cut("x", 4, 3)}, {cut("y", 2, 4)}]""",
    "windows": f"loops = [{cut('y', 2, 6)}, {cut('x', 4, 4)}, {cut('t', 3, 3)}], "
    f"held = [none, [{cut('x', 4, 4)}, none]]",
}
_MODEL = """
fabric.target {{width = 4, height = 2}}
fabric.rect @rect$k {{kind = "fc", x = 0, y = 0, width = 4, height = 2}}
%x = nn.input {{name = "x"}} : tensor<11x13xf32>
%w = nn.input {{name = "w"}} : tensor<13x7xf32>
%y, %z = kernel.group @k kind "fc" on @rect$k {{
  %p = nn.contract %x, %w {{equation = "mk,kn->mn"}}
      attributes {{tiling = #kernel.tiling<{{{product}}}>}} : tensor<11x7xf32>
  %e = nn.mul %p, %p attributes {{tiling = #kernel.tiling<{{
      loops = [{rows}, {chunks}], held = [[{rows}, none], [{rows}, none]]}}>}} : tensor<11x7xf32>
  %m = nn.reduce %e {{combine = "max", axes = [0, 1]}} attributes {{tiling = #kernel.tiling<{{
      loops = [{rows}, {chunks}], held = [[{rows}, none]]}}>}} : tensor<1x1xf32>
  kernel.yield %p, %m : tensor<11x7xf32>, tensor<1x1xf32>
}}
nn.output %y {{name = "y"}}
nn.output %z {{name = "z"}}
"""


def feeds(seed=0):
    """Whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    shapes = {"x": (ROWS, SUMMED), "w": (SUMMED, COLUMNS)}
    return {name: rng.integers(-9, 9, shape).astype(np.float32) for name, shape in shapes.items()}


@functools.cache
def looped(name):
    """y = x w, and z is the largest square in y."""
    text = _MODEL.format(product=PRODUCTS[name], rows=cut("x", 4, 3), chunks=cut("t", 4, 2))
    run_passes(BACKEND[2:], module := parse_module(text))
    return waferc.assemble(module)
