import numpy as np
import pytest

import waferc
from dialects import nn
from dialects.diagnostics import Problem


def scaled_lookup(scale, seed=0):
    """y = scale * table[ids], and a count of the steps."""
    b, table = nn.Builder(), np.random.default_rng(seed).standard_normal((50, 6)).astype(np.float32)
    ids = b.input("ids", nn.TensorSpec((3,), "int32"), declared="int64")
    b.output("y", b.apply(nn.isa.Gather(0), b.constant(table), ids) * scale)
    b.output("ids", ids, declared="int64")
    count = b.state("count", np.int32(0))
    b.update(count, count + 1)
    return b.module, table


@pytest.fixture(scope="module")
def program():
    return waferc.compile(scaled_lookup(2.0)[0], "3x3")


def test_outputs_come_in_the_models_order_and_types(program):
    outputs = program.run({"ids": [4, 0, 49]})
    assert [(name, x.dtype) for name, x in outputs.items()] == [
        ("y", np.float32),
        ("ids", np.int64),
    ]
    np.testing.assert_array_equal(outputs["y"], 2 * scaled_lookup(2.0)[1][[4, 0, 49]])


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"input 'ids' is missing. Feed 'ids' as int64\[3\]"),
        ({"ids": [1, 2, 3], "idz": 0}, "'idz' is not an input"),
        ({"ids": np.zeros(4, np.int64)}, r"shape \[4\], but .* \[3\]"),
        ({"ids": np.zeros(3, np.float32)}, "is float32, but the model takes int64"),
        ({"ids": [0.5, 1, 2]}, "is float64"),
        ({"ids": np.array([1, 2**40, 3])}, "holds 1099511627776, beyond"),
        ({"ids": [[1], [2, 3]]}, "rectangular"),
        (np.zeros(3), "feeds map names to arrays"),
    ],
)
def test_bad_feeds_are_refused(program, feeds, message):
    with pytest.raises(waferc.Error, match=message):
        program.run(feeds)


def test_state_advances_on_every_engine_and_is_saved(tmp_path):
    program, feeds = waferc.compile(scaled_lookup(2.0)[0], "2x1"), {"ids": [1, 2, 3]}
    program.set_state({"count": np.int32(10)})
    for engine in ("fast", "tiles", "cycle", "fast"):
        program.run(feeds, engine)
    program.simulate(feeds, steps=2)
    program.save(tmp_path / "artifact")
    assert waferc.load(tmp_path / "artifact").get_state() == {"count": 14}
    with pytest.raises(waferc.Error, match="no state 'cuont'"):
        program.set_state({"cuont": 0})


def test_a_save_that_fails_leaves_the_earlier_artifact(program, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    program.save(tmp_path / "artifact")
    monkeypatch.setattr("wafer_model.artifact.folder.write_weights", full_disk)
    with pytest.raises(waferc.Error, match="No space left"):
        program.save(tmp_path / "artifact")
    assert [path.name for path in tmp_path.iterdir()] == ["artifact"]
    assert waferc.load(tmp_path / "artifact").report == program.report


def test_saving_keeps_other_files_in_the_folder(program, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        program.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert waferc.load(tmp_path).report == program.report


def test_the_cache_is_keyed_by_structure_and_takes_new_floats(tmp_path):
    assert not waferc.compile(scaled_lookup(2.0)[0], "3x3", cache_dir=tmp_path).cached
    module, table = scaled_lookup(-0.25, seed=1)
    again = waferc.compile(module, "3x3", cache_dir=tmp_path)
    assert again.cached
    np.testing.assert_array_equal(again.run({"ids": [7, 8, 9]})["y"], -0.25 * table[7:10])
    assert not waferc.compile(module, "3x4", cache_dir=tmp_path).cached


def test_a_damaged_cache_entry_is_compiled_again(tmp_path, caplog):
    waferc.compile(scaled_lookup(2.0)[0], "3x3", cache_dir=tmp_path)
    next(tmp_path.glob("cs_*/routes.npz")).write_bytes(b"")
    reused = [
        waferc.compile(scaled_lookup(2.0)[0], "3x3", cache_dir=tmp_path).cached for _ in range(2)
    ]
    assert reused == [False, True]
    assert "routes.npz" in caplog.text


def test_import_problems_and_memory_are_reported_together():
    b = nn.Builder()
    b.problem(Problem("node 'odd'", "it is unknown", "Replace it"))
    with b.in_layer("huge"):
        x = b.input("x", nn.TensorSpec((1, 400), "float32"))
        b.output("y", b.contract("mk,kn->mn", x, b.constant(np.ones((400, 400), np.float32))))
    with pytest.raises(waferc.ValidationError) as caught:
        waferc.validate(b.module, "2x2", mode="pipelined")
    assert [problem.place for problem in caught.value.problems] == ["node 'odd'", "layer 'huge'"]


def test_validation_says_when_memory_is_too_close_to_call():
    def verdict(size):
        b = nn.Builder()
        x = b.input("x", nn.TensorSpec((1, size), "float32"))
        b.output("y", b.contract("mk,kn->mn", x, b.constant(np.ones((size, size), np.float32))))
        return str(waferc.validate(b.module, "2x2", mode="pipelined"))

    assert "It fits" in verdict(100)
    assert "too close to call" in verdict(205)


def test_an_input_may_have_no_rows():
    x = np.zeros((0, 3), np.float32)
    program = waferc.compile(lambda x: x + 1, "3x3", example_inputs=(x,))
    assert [y.shape for y in program.run({"x": x}).values()] == [(0, 3)]
