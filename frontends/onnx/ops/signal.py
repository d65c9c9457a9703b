"""Fourier transforms, as products with a table of the roots of unity."""

import string

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Node
from frontends.onnx.errors import check_table, require
from frontends.onnx.ops.common import axis_in, cut, reshape

ops = Family("Signals")


def _transform(x: Value, axis: int, length: int, inverse: int, onesided: int) -> Value:
    """The last axis of `x` holds a real part, and may hold an imaginary one."""
    require(x.shape[-1] in (1, 2) and axis < x.rank - 1, f"{list(x.shape)} is not a signal")
    require(length > 0, f"its length is {length}")
    half = length // 2 + 1
    inputs = min(x.shape[axis], half if inverse and onesided else length)
    outputs = half if onesided and not inverse else length
    check_table(inputs, outputs, 4)
    turns = np.outer(np.arange(inputs), np.arange(outputs)) % length / length
    roots = np.exp((2j if inverse else -2j) * np.pi * turns).round(15) / (length if inverse else 1)
    table = np.array([[roots.real, roots.imag], [-roots.imag, roots.real]])[: x.shape[-1]]
    if inverse and onesided:
        # Each bin but the first and the middle one also stands for its mirror image.
        table = table[:, :1] * np.where(2 * np.arange(inputs) % length, 2, 1)[:, None]
    letters = string.ascii_uppercase[: x.rank - 1]
    equation = f"{letters}p,pq{letters[axis]}k->{letters.replace(letters[axis], 'k')}q"
    b = x.builder
    return b.contract(equation, cut(x, axis, 0, inputs), b.constant(table.astype(np.float32)))


@ops.define("DFT", in_float32=True)
def fourier_transform(
    node: Node,
    x: Value,
    dft_length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    axis = axis_in(x.rank, (1 if node.opset < 20 else -2) if axis is None else axis)
    if dft_length is None:
        dft_length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    return _transform(x, axis, dft_length, inverse, onesided)


@ops.define("STFT", in_float32=True)
def short_time_fourier_transform(
    node: Node,
    x: Value,
    frame_step: int,
    window: Value | None = None,
    frame_length: int | None = None,
    *,
    onesided: int = 1,
) -> Value:
    b = node.b
    x = reshape(x, *x.shape, 1) if x.rank == 2 else x
    length = window.spec.size if window else frame_length or x.shape[1]
    frames = b.apply(isa.Patches((1, length, 1), (1, frame_step, 1), (1, 1, 1)), x)
    frames = b.transpose(frames * window if window else frames, (0, 1, 3, 2))
    return _transform(frames, 2, length, 0, onesided)
