import mmap

import jax
import numpy as np
import pytest

import waferc
from benchmarks.random_graphs import random_case, relative_error
from benchmarks.streaming import pruned_mlp
from dialects import nn
from wafer_model.artifact import folder as artifact
from wafer_model.program import wire

SMALL = waferc.Target(width=3, height=2, sram_bytes=14000)


def test_five_times_the_fabrics_memory_streams_and_the_report_says_why(tmp_path):
    module, x, y = pruned_mlp([331, 517, 129, 7], 3, density=1)
    assert "will stream" in str(waferc.validate(module, "2x2"))
    waferc.compile(module, "2x2").save(tmp_path / "out")
    stored = artifact.load(tmp_path / "out").stored
    assert sum(array.nbytes for array in stored.values()) > 4.8 * 4 * 49152
    owner = max(stored.values(), key=np.size)
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)
    program = waferc.load(tmp_path / "out")
    for engine in ("fast", "tiles"):
        assert relative_error(program.run({"x": x}, engine)["y"], y) < 1e-5
    report = program.report
    assert (report["mode"], report["bottleneck"]["kind"]) == ("streaming", "io")
    assert "layer 'fc0': needs" in report["mode_reason"]
    assert report["cycles_per_step"] > 2 * (331 * 517 + 517 * 129)


@pytest.mark.parametrize("kind", ["train_mlp", "train_conv"])
def test_training_keeps_its_state_in_the_store(kind, tmp_path):
    case = random_case(15, kind, scale=5)
    program = waferc.compile(case.module, SMALL, mode="streaming")
    assert not list(program.phases[0].phase.buffers("state"))
    assert len(program.phases[0].kernels[0].overlays()) > 1
    program.run(case.feeds, "tiles")
    program.save(tmp_path / "out")
    program = waferc.load(tmp_path / "out")
    found = [program.run(case.feeds)["y"] for _ in range(4)][-1]
    outputs, weights = case.expected(5)
    assert relative_error(found, outputs["y"]) < 1e-4
    assert program.get_state().keys() == weights.keys()
    assert all(relative_error(x, weights[name]) < 1e-4 for name, x in program.get_state().items())


def test_an_embedding_table_streams_in_pieces():
    table = np.random.default_rng(0).standard_normal((2000, 9)).astype(np.float32)
    ids = np.int32([[0, 1999, 700], [5, 5, 1334]])
    program = waferc.compile(
        lambda ids: jax.numpy.asarray(table)[ids], SMALL, example_inputs=(ids,)
    )
    assert program.report["mode"] == "streaming"
    np.testing.assert_array_equal(*program.run({"ids": ids}, "tiles").values(), table[ids])


def test_zero_weights_are_not_streamed_and_need_no_new_compile(tmp_path):
    def compiled(density):
        module, x, y = pruned_mlp([40, 70, 9], 4, density)
        return waferc.compile(module, "4x17", mode="streaming", cache_dir=tmp_path), x, y

    dense, (sparse, x, y) = compiled(1)[0], compiled(0.1)
    assert sparse.cached
    assert sparse.report["cycles_per_step"] < 0.4 * dense.report["cycles_per_step"]
    simulation = sparse.simulate({"x": x})
    assert relative_error(simulation.outputs["y"], y) < 1e-5
    assert sparse.report["cycles_per_step"] == pytest.approx(simulation.cycles_per_step, rel=0.1)


def test_the_busiest_pe_sets_the_time_and_the_report_follows_the_state():
    b = nn.Builder()
    x = b.input("x", nn.TensorSpec((16, 32), "float32"))
    b.output("y", b.contract("mk,kn->mn", x, b.state("w", np.ones((32, 32), np.float32))))
    program = waferc.compile(
        b.module,
        waferc.Target(width=4, height=1, io_cycles_per_word=1, sram_bytes=16000),
        mode="streaming",
    )

    def compute_cycles(weights):
        program.set_state({"w": weights.astype(np.float32)})
        return program.report["kernels"][0]["cycles_by_part"]["compute"]

    rows, columns = np.indices((32, 32))
    even, bunched = (rows + columns) % 16 == 0, (rows < 8) & (columns < 8)
    assert even.sum() == bunched.sum()
    assert 2 * compute_cycles(even) < compute_cycles(bunched) < compute_cycles(rows >= 0) / 3


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
@pytest.mark.parametrize(
    ("size", "density"), [(0, 1), (1, 0), (7, 1), (1001, 0.3), (200_001, 1e-5)]
)
def test_a_sparse_message_unpacks_to_what_was_packed(dtype, size, density):
    rng = np.random.default_rng(size)
    array = (rng.integers(1, 999, size) * (rng.random(size) < density)).astype(dtype)
    words = wire.to_sparse_words(array)
    assert len(words) == wire.sparse_word_count(array) <= 1 + wire.word_count(size, dtype)
    assert len(words) <= 1.5 * np.count_nonzero(array) + 8
    np.testing.assert_array_equal(wire.from_sparse_words(words, dtype, size)[:size], array)


def test_zeros_speed_up_both_uses_of_a_loops_weights_as_assumed_zeros_do():
    rng = np.random.default_rng(0)
    x, dense = (rng.standard_normal(shape, np.float32) / 9 for shape in [(48, 64), (5, 64, 64)])
    pruned = dense * (rng.random(dense.shape) < 0.2)

    def twice(ws, x):
        return jax.lax.scan(lambda h, w: (jax.numpy.tanh(h @ w) @ w.T, None), x, ws)[0]

    def compiled(ws, **options):
        options |= {"example_inputs": (ws, x), "weights": ["ws"], "mode": "streaming"}
        return waferc.compile(twice, "4x2", **options)

    whole, real = compiled(dense).report, (program := compiled(pruned)).report
    assumed = compiled(dense, no_weights=True, assumed_sparsity="80%").report
    assert real["multiply_adds"] == pytest.approx(0.2 * whole["multiply_adds"], rel=0.05)
    for key in ("multiply_adds", "cycles_per_step"):
        assert assumed[key] == pytest.approx(real[key], rel=0.05)
    simulation = program.simulate({"x": x})
    assert relative_error(simulation.outputs["output"], twice(pruned, x)) < 1e-5
    assert simulation.cycles_per_step == pytest.approx(real["cycles_per_step"], rel=0.05)
    with pytest.raises(waferc.Error, match="their own zeros count"):
        compiled(dense, assumed_sparsity=0.8)
