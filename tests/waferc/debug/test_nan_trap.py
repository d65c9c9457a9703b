import numpy as np
import pytest

import waferc
from dialects import nn
from waferc.debug import NanError

X = np.linspace(-1, 1, 96, dtype=np.float32).reshape(8, 12)


def compiled(middle, **settings):
    """`middle` between two dense layers."""
    b, eye = nn.Builder(), np.eye(12, dtype=np.float32)
    x = b.input("x", nn.TensorSpec(X.shape, "float32"))
    with b.in_layer("first"):
        x = b.contract("mk,kn->mn", x, b.constant(eye))
    with b.in_layer("middle"):
        x = middle(b, x)
    with b.in_layer("last"):
        b.output("y", b.contract("mk,kn->mn", x, b.constant(eye)))
    return waferc.compile(b.module, "4x4", effort=0, **settings)


def log(b, x):
    return b.map("log", x)


def masked_softmax(b, x):
    x = x + b.constant(np.where(np.tri(8, 12), 0, -np.inf).astype(np.float32))
    x = b.pad(x, [0, 1], [0, 0], value=-np.inf)
    powers = b.map("exp", x - b.reduce("max", x, [1], keepdims=True))
    return b.slice(powers / b.reduce("add", powers, [1], keepdims=True), [0, 1], [8, 13])


def guarded_log(b, x):
    return b.map("select", b.map("gt", x, 0), log(b, x), x)


def mended_log(b, x):
    y = log(b, x)
    return b.map("select", b.map("ne", y, y), x, y)


def sigmoid_that_overflows(b, x):
    return 1 / (1 + b.map("exp", x * 1000))


@pytest.mark.parametrize(
    "middle", [masked_softmax, guarded_log, mended_log, sigmoid_that_overflows]
)
def test_what_does_no_harm_is_no_alarm(middle):
    program = compiled(middle)
    trapped = program.run({"x": X}, "tiles", trap_nan=True)["y"]
    assert np.isfinite(trapped).all() and (trapped == program.run({"x": X}, "tiles")["y"]).all()


@pytest.mark.parametrize("settings", [{}, {"mode": "streaming", "precision": "mixed"}])
def test_the_layer_that_makes_a_nan_is_named(settings):
    with pytest.raises(NanError, match=r"^log of layer 'middle'.*48 of 96.*output 'y'") as raised:
        compiled(log, **settings).trap_nan({"x": X})
    assert raised.value.layer == "middle"


def test_a_discarded_nan_does_not_take_the_blame_for_a_later_one():
    with pytest.raises(NanError, match=r"^sqrt of"):
        compiled(lambda b, x: b.map("sqrt", guarded_log(b, x))).trap_nan({"x": X})


def test_a_nan_that_a_cast_hides_is_an_alarm():
    program = compiled(lambda b, x: b.convert(b.convert(log(b, x), "int32"), "float32"))
    with pytest.raises(NanError, match=r"^log of .* through a comparison, sort or cast"):
        program.trap_nan({"x": X})


def test_an_overflow_behind_a_nan_is_named_too():
    with pytest.raises(NanError, match=r"Before it, exp of layer 'middle'.* an infinity"):
        compiled(lambda b, x: b.map("exp", x * 1000)).trap_nan({"x": X})
    with pytest.raises(NanError, match=r"narrow of .* --half bfloat16"):
        compiled(lambda b, x: b.map("abs", x) * 1e6, precision="mixed").trap_nan({"x": X})


@pytest.mark.parametrize("mode", ["pipelined", "streaming"])
def test_a_trapped_step_leaves_the_state_as_it_was(adam_step, mode):
    program = waferc.compile(adam_step, "4x4", effort=0, mode=mode)
    program.set_state({"w/moment": np.full((24, 20), -1e9, np.float32)})
    before = program.get_state()
    with pytest.raises(NanError, match=r"^sqrt .*of layer 'adam'.* state 'w'"):
        program.run({"x": np.ones((16, 24), np.float32)}, trap_nan=True)
    np.testing.assert_equal(program.get_state(), before)


def test_the_command_works_from_the_artifact_alone(shell, tmp_path):
    compiled(log).save("out")
    np.savez("in.npz", x=X)
    np.savez("nan.npz", x=np.where(X > 0.99, np.nan, np.abs(X)))
    code, said = shell("waferc run out --input in.npz -o y.npz --trap-nan")
    assert code == 1 and "log of layer 'middle'" in said and not (tmp_path / "y.npz").exists()
    said = shell("waferc run out --input nan.npz -o y.npz --trap_nan")[1]
    assert "input 'x' holds NaN in 1 of 96 elements, first at [7, 11]" in said


def lookups():
    import jax.numpy as jnp
    from jax import lax

    return {
        "clamped": lambda ids: jnp.asarray(X)[ids] * 2,
        "filled": lambda ids: jnp.take(jnp.asarray(X), ids, 0),
        "dropped": lambda ids: jnp.zeros(8).at[ids].set(1.0),
        "window": lambda ids: lax.dynamic_slice(jnp.asarray(X), (ids[1], 0), (1, 12)),
        "masked": lambda ids: jnp.where(ids[:, None] < 8, jnp.asarray(X)[ids], 0),
        "clipped": lambda ids: jnp.asarray(X)[jnp.minimum(ids, 7)],
    }


@pytest.mark.parametrize("name", lookups())
def test_an_index_out_of_range_is_named(name):
    ids = np.int32([7, 9, -8])
    program = waferc.compile(lookups()[name], "4x4", example_inputs=(ids,), effort=0)
    program.trap_nan({"ids": np.minimum(ids, 7)})
    if name in ("masked", "clipped"):
        program.trap_nan({"ids": ids})
        return
    with pytest.raises(NanError, match=r"1 index\(es\) out of range for 8 rows, such as 9"):
        program.trap_nan({"ids": ids})
