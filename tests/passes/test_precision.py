import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import waferc
from benchmarks.random_graphs import relative_error
from benchmarks.workloads import mlp
from wafer_model.isa.halves import decode, encode

_CODES = np.arange(0x7E00)
# Every finite cbfloat16 from its definition, then the value that would come next.
CBFLOAT16 = np.where(_CODES < 512, _CODES, 512 + _CODES % 512) * 2.0 ** (
    np.maximum(_CODES // 512, 1) - 51
)
CBFLOAT16 = np.append(CBFLOAT16, 2.0**21)


def rounded(x, half):
    if half != "cbfloat16":
        return x.astype({"fp16": np.float16, "bfloat16": ml_dtypes.bfloat16}[half]).astype(
            np.float32
        )
    above = np.clip(np.searchsorted(CBFLOAT16, np.abs(x)), 1, len(CBFLOAT16) - 1)
    up, down = CBFLOAT16[above] - np.abs(x), np.abs(x) - CBFLOAT16[above - 1]
    nearest = CBFLOAT16[above - ((down < up) | ((down == up) & (above % 2 == 1)))]
    return np.copysign(np.where(nearest == 2.0**21, np.inf, nearest), x).astype(np.float32)


@pytest.mark.parametrize("xp", [np, jnp])
def test_cbfloat16_rounds_to_the_nearest_and_ties_to_even(xp):
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(5000) * 2.0 ** rng.integers(-56, 25, 5000)
    ties = (CBFLOAT16[1:] + CBFLOAT16[:-1]) / 2
    x = np.concatenate([spread, ties, -CBFLOAT16, [np.inf, -np.inf]]).astype(np.float32)
    found = np.asarray(decode(encode(xp.asarray(x), "cbfloat16", xp), "cbfloat16", xp))
    assert found.tobytes() == rounded(x, "cbfloat16").tobytes()
    assert encode(xp.float32([6]), "cbfloat16", xp).tolist() == [0x5900]
    assert np.isnan(decode(encode(xp.float32([np.nan]), "cbfloat16", xp), "cbfloat16", xp))


def two_layers():
    rng = np.random.default_rng(1)
    x, w, v = (rng.standard_normal(s).astype(np.float32) for s in ((13, 37), (37, 53), (53, 21)))
    return x, w, v, lambda x: jnp.maximum(x @ w, 0) @ v


@pytest.mark.parametrize("half", ["fp16", "bfloat16", "cbfloat16"])
def test_operands_are_rounded_and_sums_are_not(half):
    x, w, v, model = two_layers()
    program = waferc.compile(model, "7x5", example_inputs=(x,), precision="mixed", half=half)
    hidden = np.maximum(rounded(x, half) @ rounded(w, half), 0)
    expected = rounded(hidden, half) @ rounded(v, half)
    assert relative_error(model(x), expected) > 1e-4
    for engine in ("fast", "tiles"):
        assert relative_error(*program.run({"x": x}, engine).values(), expected) < 1e-5


def test_weights_flows_and_products_all_shrink():
    x, _, _, model = two_layers()
    full, mixed = (
        waferc.compile(model, "1x1", example_inputs=(x,), precision=precision).report["kernels"][0]
        for precision in ("fp32", "mixed")
    )
    assert mixed["bytes_by_part"]["constants"] == pytest.approx(53 * (37 + 21) * 2, abs=12)
    assert mixed["cycles_by_part"]["compute"] < 0.6 * full["cycles_by_part"]["compute"]
    # No PE has room for all the code, so activations must pass between kernels.
    forward, x = mlp([16] * 9, 8)
    kernels = (
        waferc.compile(
            forward,
            waferc.Target(width=4, height=1, instruction_bytes=2500),
            example_inputs=(x,),
            precision="mixed",
        )
        .phases[0]
        .kernels
    )
    received = [
        k.by_name[s.buffer].dtype
        for k in kernels
        if not k.on_host
        for s in k.program
        if s.mnemonic == "recv"
    ]
    assert received == ["float32", *["uint16"] * (len(received) - 1)] != ["float32"]


def short_sum(terms, run):
    total = np.float32(0)
    for start in range(0, len(terms), run):
        short = np.float16(0)
        for term in terms[start : start + run]:
            short = np.float16(np.float32(short) + term)
        total += np.float32(short)
    return total


def test_short_sums_round_each_term_of_a_run_and_are_faster():
    rng = np.random.default_rng(2)
    x, w = (rng.standard_normal(shape).astype(np.float32) for shape in ((300, 75), (75, 3)))
    plain, short = (
        waferc.compile(
            lambda x: x @ w, "2x2", example_inputs=(x,), precision="mixed", short_sums=run
        )
        for run in (0, 16)
    )
    terms = rounded(x, "fp16")[:, None] * rounded(w, "fp16").T
    expected = np.apply_along_axis(short_sum, 2, terms, 16)
    assert relative_error(*plain.run({"x": x}).values(), expected) > 1e-4
    for engine in ("fast", "tiles"):
        assert relative_error(*short.run({"x": x}, engine).values(), expected) < 1e-6
    fast, slow = (p.report["kernels"][0]["cycles_by_part"]["compute"] for p in (short, plain))
    assert fast < 0.85 * slow
    with pytest.raises(waferc.Error, match="short_sums: 16-bit sums need precision mixed"):
        waferc.compile(lambda x: x @ w, "2x3", example_inputs=(x,), short_sums=16)


def test_a_flow_into_a_pool_is_narrow_and_keeps_its_padding():
    x, w = np.random.default_rng(2).standard_normal((2, 5, 31, 31)).astype(np.float32)

    def model(x):
        return jax.lax.reduce_window(
            x @ w[0] - 40, -np.inf, jax.lax.max, (1, 3, 3), (1, 2, 2), "SAME"
        )

    program = waferc.compile(model, "6x6", example_inputs=(x,), precision="mixed", half="bfloat16")
    (found,) = program.run({"x": x}, "tiles").values()
    np.testing.assert_array_equal(found, rounded(found, "bfloat16"))
    assert relative_error(found, model(x)) < 2**-7
