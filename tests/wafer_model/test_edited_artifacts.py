"""Results come from the artifact: each edit is a located fault or a different answer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import waferc
from benchmarks.random_graphs import random_case


@pytest.fixture(scope="module", params=["mlp", "train_mlp"])
def compiled(request, tmp_path_factory):
    case, folder = random_case(3, request.param, scale=6), tmp_path_factory.mktemp("a") / "artifact"
    program = waferc.compile(case.module, "8x8")
    program.save(folder)
    return folder, case.feeds, program.run(case.feeds)["y"]


@pytest.fixture
def folder(compiled, tmp_path):
    return shutil.copytree(compiled[0], tmp_path / "edited")


def edit_json(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


def edit_kernels(folder, change):
    edit_json(folder / "programs.json", lambda programs: change(programs["phases"][0]["kernels"]))


def resealed(folder):
    waferc.seal(folder)
    return waferc.load(folder)


def steps_of(kernels, op):
    return [
        (k, step)
        for k in kernels
        if k["kind"] != "host"
        for step in k["program"]
        if step["op"] == op
    ]


def test_resealing_alone_changes_nothing(compiled, folder):
    np.testing.assert_array_equal(resealed(folder).run(compiled[1])["y"], compiled[2])


def test_turning_any_router_is_a_fault_there(folder):
    routes = np.load(folder / "routes.npz")["routes"]
    for row in np.random.default_rng(0).permutation(len(routes))[:25]:
        turned = routes.copy()
        sides = routes[row, 7] & 15
        turned[row, 7] = (
            (routes[row, 7] & 16) | (sides << 1 & 15 | sides >> 3) if 0 < sides < 15 else 1
        )
        np.savez(folder / "routes.npz", routes=turned)
        with pytest.raises(waferc.Fault, match=r"router \(\d+, \d+\), color \d+"):
            resealed(folder)


def test_a_route_that_is_whole_but_skips_a_pe_is_a_fault(folder):
    routes = np.load(folder / "routes.npz")["routes"]
    row = np.flatnonzero(routes[:, 7] > 16)[0]
    routes[row, 7] -= 16
    np.savez(folder / "routes.npz", routes=routes)
    with pytest.raises(waferc.Fault, match=r"PE \(\d+, \d+\) listens on color"):
        resealed(folder)


def test_a_dropped_send_starves_its_receiver(folder):
    def drop(kernels):
        kernel, send = steps_of(kernels, "send")[0]
        # Another instruction in its place keeps the numbers of those after it.
        name = next(b["name"] for b in kernel["buffers"] if b.get("kind") == "constant")
        copy = next(b for b in kernel["buffers"] if b["name"] == name) | {"name": "copy"}
        kernel["buffers"].append(copy | {"kind": "temporary", "address": 30_000})
        waits = [s for s in kernel["program"] if s == {"op": "wait", "token": send.get("token")}]
        for step in (send, *waits):
            step.clear()
            step.update(op="compute", operation={"op": "copy"}, inputs=[name], output="copy")

    edit_kernels(folder, drop)
    with pytest.raises(
        waferc.Fault, match=r"instruction \d+ \(recv\): waits for words that no kernel"
    ):
        resealed(folder)


def test_a_dropped_reduce_leaves_partial_results(tmp_path):
    def drop(kernels):
        kernel, step = steps_of(kernels, "reduce")[0]
        kernel["program"].remove(step)

    waferc.assemble(Path(__file__).parents[2] / "examples/kernels/gemv_grid.mlir").save(tmp_path)
    edit_kernels(tmp_path, drop)
    with pytest.raises(waferc.Fault, match=r"instruction 2 \(send\): 'y' holds partial results"):
        resealed(tmp_path)


def assert_both_engines_differ_alike(folder, feeds, before):
    fast, tiles = (resealed(folder).run(feeds, engine)["y"] for engine in ("fast", "tiles"))
    assert np.abs(fast - before).max() > 1e-3
    np.testing.assert_allclose(fast, tiles, rtol=1e-4, atol=1e-5)


def test_swapped_weight_tiles_change_the_answer(compiled, folder):
    weights = safetensors.numpy.load_file(folder / "weights.safetensors")
    name = max((name for name in weights if len(weights[name]) > 1), key=lambda n: weights[n].size)
    weights[name][[0, 1]] = weights[name][[1, 0]]
    safetensors.numpy.save_file(weights, folder / "weights.safetensors")
    assert_both_engines_differ_alike(folder, *compiled[1:])


def test_another_instruction_changes_the_answer(compiled, folder):
    def change(kernels):
        adds = (s for _, s in steps_of(kernels, "compute") if s["operation"]["op"] == "add")
        next(adds)["operation"]["op"] = "mul"

    edit_kernels(folder, change)
    assert_both_engines_differ_alike(folder, *compiled[1:])


def test_an_index_map_in_another_order_is_a_fault(folder):
    maps = dict(np.load(folder / "index_maps.npz"))
    orders = [name for name in maps if name.endswith(("senders", "listens"))]
    name = next(name for name in orders if (maps[name] != np.flip(maps[name])).any())
    maps[name] = np.flip(maps[name])
    np.savez(folder / "index_maps.npz", **maps)
    with pytest.raises(
        waferc.Fault, match=r"\(recv\): .*(another order|lane that it does not hear)"
    ):
        resealed(folder)


def test_overlapping_kernels_are_a_fault(folder):
    def overlap(kernels):
        kernels.append(kernels[0] | {"name": "twin"})

    edit_kernels(folder, overlap)
    with pytest.raises(waferc.Fault, match=r"overlap at PE \(\d+, \d+\)"):
        resealed(folder)


def test_less_sram_is_a_fault(folder):
    edit_json(folder / "manifest.json", lambda manifest: manifest["target"].update(sram_bytes=2200))
    with pytest.raises(
        waferc.Fault, match=r"kernel .* needs [\d,]+ bytes of SRAM, and a PE has 2,200"
    ):
        resealed(folder)


def test_buffers_that_share_memory_in_use_are_a_fault(folder):
    def alias(kernels):
        kernel, step = next(
            x for x in steps_of(kernels, "compute") if "equation" in x[1]["operation"]
        )
        buffers = {buffer["name"]: buffer for buffer in kernel["buffers"]}
        buffers[step["output"]]["address"] = buffers[step["inputs"][0]]["address"]

    edit_kernels(folder, alias)
    with pytest.raises(waferc.Fault, match="share memory while in use"):
        resealed(folder)


@pytest.mark.parametrize(
    "name",
    ["manifest.json", "programs.json", "routes.npz", "index_maps.npz", "weights.safetensors"],
)
def test_a_damaged_file_is_named_whether_or_not_it_is_resealed(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    for attempt in (waferc.load, resealed):
        with pytest.raises(waferc.Error, match=name):
            attempt(folder)
