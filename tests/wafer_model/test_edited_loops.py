"""Faults planted in the loops, overlap and routers of resealed artifacts are noticed."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import waferc
from benchmarks.handwritten import assemble, routed
from dialects.text import parse_module
from tests.fixtures.record import FOLDER
from tests.wafer_model.edits import edits_of
from tests.wafer_model.looped import PRODUCTS, feeds, looped
from tests.wafer_model.test_edited_artifacts import edit_json, edit_kernels, resealed
from wafer_model import isa
from wafer_model.loader.network import EAST, RAMP, WEST
from wafer_model.program.instructions import Compute, Recv, ReduceScatter, Send, Wait
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import Split
from wafer_model.records import from_plain, to_plain
from wafer_model.server.admission import admit
from wafer_model.target import WSE3, Target
from waferc.tools.checklist import checked, excused

SUMMA = Path(__file__).parents[2] / "examples/kernels/summa.mlir"


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_engine_runs_the_unedited_loops(name):
    product = feeds()["x"] @ feeds()["w"]
    for engine in ("fast", "tiles", "cycle"):
        outputs = looped(name).run(feeds(), engine)
        np.testing.assert_array_equal(outputs["y"], product)
        assert outputs["z"] == np.square(product).max()


def test_the_summa_example_multiplies():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((6, 8), (8, 10)))
    np.testing.assert_array_equal(waferc.assemble(SUMMA).run({"A": a, "B": b}, "cycle")["C"], a @ b)


def first(kernel, op):
    return next(step for step in kernel["program"] if step["op"] == op)


def chunks(kernel):
    """The buffers of the first loop that are cut in time, each with that cut."""
    turns = first(kernel, "loop")["turns"]
    return [
        (buffer, split)
        for buffer in kernel["buffers"]
        for split in buffer.get("splits", ())
        if split and (split["axis"], split["parts"]) == ("t", turns)
    ]


def one_turn_short(kernel):
    first(kernel, "loop")["turns"] -= 1


def one_chunk_short(kernel):
    for _, split in chunks(kernel):
        split["parts"] -= 1
    one_turn_short(kernel)


def shift_a_chunk(kernel):
    chunks(kernel)[0][1]["offset"] = 1


def shift_all_chunks(kernel):
    for _, split in chunks(kernel):
        split["offset"] = 1


def skip_a_wait(kernel):
    # Waiting twice for another transfer keeps the numbers of the instructions.
    one, other, *_ = (step for step in kernel["program"] if step["op"] == "wait")
    one["token"] = other["token"]


def keep_one_slot(kernel):
    for buffer, _ in chunks(kernel):
        buffer["slots"] = 1


def fetch_too_far_ahead(kernel):
    first(kernel, "all_gather")["prefetch"] = 2


@pytest.mark.parametrize("name", ["result stays", "weights stay"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (one_turn_short, r"has \d chunk\(s\), but its loop has \d turn"),
        (one_chunk_short, "do not cover its loops exactly once"),
        (shift_a_chunk, "not tiled to match|do not cover its loops"),
        (shift_all_chunks, "do not cover its loops exactly once"),
        (skip_a_wait, "in flight. Wait for that first"),
        (keep_one_slot, "slot has been reused"),
        (fetch_too_far_ahead, "slot has been reused"),
    ],
)
def test_a_planted_fault_is_found_at_its_instruction(name, edit, message, tmp_path):
    looped(name).save(tmp_path)
    edit_kernels(tmp_path, lambda kernels: edit(kernels[0]))
    with pytest.raises(waferc.Fault, match=rf"kernel 'k', instruction \d+ .*({message})"):
        resealed(tmp_path)


def test_a_partial_result_may_not_be_overwritten_while_it_is_reduced(tmp_path):
    looped("weights stay").save(tmp_path)
    edit_kernels(tmp_path, lambda kernels: chunks(kernels[0])[-1][0].update(slots=1))
    with pytest.raises(waferc.Fault, match=r"\(contract\): uses 'p\d+' while"):
        resealed(tmp_path)


RECV_A, FETCH_A = "pe.recv %A {color = 4}", "pe.all_gather %A into %a {token"
GATHER_A = 'pe.all_gather %A into %a {axis = "x", length = 2, colors = [0]}'
A_IS = "%A = pe.buffer :"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({RECV_A: f'{RECV_A} pe.wait {{token = "none"}}'}, "no transfer has the token 'none'"),
        (
            {FETCH_A: f"{GATHER_A} {FETCH_A}"},
            "fetches ahead into 'a', which is written before",
        ),
        (
            {
                A_IS: "%A = pe.buffer {slots = 2} :",
                RECV_A: f"{RECV_A} pe.recv %A {{color = 4, lead = 1}}",
            },
            "fetches ahead into 'A'",
        ),
        ({RECV_A: f"{RECV_A} pe.recv %A sending %A {{own = {{}}}}"}, "their own buffer"),
        (
            {
                "pe.recv %B {": 'pe.recv %B through %A {spread = {axis = "x", send_color = 0, '
                "recv_color = 1}, "
            },
            "reads 'A' before anything has written it",
        ),
        ({A_IS: '%A = pe.buffer {kind = "state", slots = 2} :'}, "a state has one slot"),
    ],
)
def test_hand_written_races_are_refused(changes, message):
    text = SUMMA.read_text()
    for old, new in changes.items():
        text = text.replace(old, new, 1)
    with pytest.raises(waferc.Error, match=message):
        waferc.assemble(parse_module(text))


def busy_kernel(sends=0, receives=0, scatters=0):
    """Starts that many transfers on 2x1 PEs, and awaits the first before it starts the last."""
    target, halves = Target(width=2, height=1), Split("x", 2, 2)
    buffers = [Buffer("w", (4, 4), splits=(halves, None), kind="constant", source="w")]
    work, transfers, ports, routes = [], [], [], []
    colors = iter(range(0, target.colors, 2 if scatters else 1))
    for n, color in zip(range(sends + receives), colors):
        name, sending = f"t{n}", n < sends
        buffers.append(Buffer(name, (4,), kind="constant" if sending else "temporary", source=name))
        here, there = (Send, Recv) if sending else (Recv, Send)
        transfers.append(here(name, color, token=name))
        held = (Buffer(name, (4,), kind="host", source=name),)
        ports.append(Kernel(name, "host", -1, 0, 1, 1, 1, held, (there(name, color),)))
        inward = [(0, 0, 1, 1, color, WEST, RAMP | EAST), (1, 0, 1, 1, color, WEST, RAMP)]
        routes += [(0, 0, 1, 1, color, RAMP, WEST)] if sending else inward
    for n in range(scatters):
        buffers += [Buffer(f"p{n}", (1, 4)), Buffer(f"t{n}", (1, 4), splits=(None, halves))]
        work.append(Compute(isa.Reduce("add", (0,)), ("w",), f"p{n}"))
        step, rows = routed(ReduceScatter(f"t{n}", "x", f"p{n}", 2, token=f"t{n}"), target, colors)
        transfers, routes = [*transfers, step], routes + rows
    waits = [Wait(step.token) for step in transfers]
    program = (*work, *transfers[:-1], waits[0], transfers[-1], *waits)
    kernel = Kernel("k", "generic", 0, 0, 2, 1, 1, tuple(buffers), program)
    return assemble(target, [kernel, *ports], routes)


@pytest.mark.parametrize(
    ("transfers", "needed", "resource"),
    [
        ({"sends": 7}, 7, "output queues"),
        ({"sends": 5, "receives": 4}, 9, "microthreads"),
        ({"receives": 9}, 9, "(microthreads|input queues)"),
        ({"scatters": 4}, 4, "filters"),
    ],
)
def test_one_transfer_too_many_in_flight(transfers, needed, resource, tmp_path):
    (program := busy_kernel(**transfers)).save(tmp_path)
    program.verify()
    assert f"{needed - 1} of {needed - 1} " in "".join(checked(program.phases, program.target))
    last = f"t{sum(transfers.values()) - 1}"

    def wait_for_nothing(kernels):
        first(kernels[0], "wait")["token"] = last
        for number, buffer in enumerate(kernels[0]["buffers"]):
            buffer["address"] = 4096 + 64 * number

    edit_kernels(tmp_path, wait_for_nothing)
    with pytest.raises(waferc.Fault, match=f"needs {needed} {resource} at once, and a PE has"):
        resealed(tmp_path)


def edit_routes(folder, change):
    change(routes := np.load(folder / "routes.npz")["routes"])
    np.savez(folder / "routes.npz", routes=routes)


def test_a_wse3_needs_a_relay_to_swap_colors(tmp_path):
    shutil.copytree(FOLDER / "wse3-2", tmp_path, dirs_exist_ok=True)
    program = waferc.load(tmp_path)
    assert not excused(program.phases, program.target)
    edit_routes(tmp_path, lambda routes: routes[:, -1].put(routes[:, -1].argmax(), 0))
    with pytest.raises(waferc.Fault, match=r"router \(\d+, \d+\), color \d+.*cannot swap colors"):
        resealed(tmp_path)


def test_a_merge_needs_a_color_that_can_switch(tmp_path):
    def recolor(kernels):
        for step in (step for kernel in kernels for step in kernel["program"]):
            step.update({"color": 10} if step.get("color") == 5 else {})

    waferc.assemble(SUMMA).save(tmp_path)
    edit_kernels(tmp_path, recolor)
    edit_routes(tmp_path, lambda routes: np.place(routes[:, 5], routes[:, 5] == 5, 10))
    resealed(tmp_path).verify()
    fixed = {"fixed_colors": WSE3.fixed_colors}
    edit_json(tmp_path / "manifest.json", lambda manifest: manifest["target"].update(fixed))
    with pytest.raises(waferc.Fault, match=r"color 10.*cannot switch"):
        resealed(tmp_path)


def test_an_index_table_needs_memory_unless_it_is_of_format_1(tmp_path):
    x = np.zeros((5, 7), np.float32)
    inputs = x, x.ravel()
    waferc.compile(lambda x, y: x.T.ravel() * y, "1x1", example_inputs=inputs).save(tmp_path)
    edit_kernels(
        tmp_path, lambda kernels: [s.pop("table_bytes", 0) for k in kernels for s in k["program"]]
    )
    with pytest.raises(waferc.Fault, match=r"\(recv\): its index map needs a table of \d+ bytes"):
        resealed(tmp_path)
    edit_json(tmp_path / "programs.json", lambda plain: plain["phases"][0].update(untabled=True))
    program = resealed(tmp_path)
    (excuse,) = excused(program.phases, program.target)
    assert "format 1 set no memory aside" in excuse


def test_a_wse3_of_format_1_is_said_to_be_excused():
    program = waferc.load(FOLDER / "wse3-1")
    assert "routed by a WSE-2's rules" in excused(program.phases, program.target)[-1]


def test_a_server_walks_only_a_few_of_a_loops_turns(tmp_path, monkeypatch):
    def lengthen(kernels):
        for buffer, split in chunks(kernels[0]):
            buffer["slots"] = split["parts"] = 2**16
        first(kernels[0], "loop")["turns"] = 2**16

    def counted(*arguments):
        walked.extend(steps := list(trace(*arguments)))
        return iter(steps)

    (program := waferc.assemble(SUMMA)).save(tmp_path)
    edit_kernels(tmp_path, lengthen)
    waferc.seal(tmp_path)
    walked, trace = [], Kernel.trace
    monkeypatch.setattr(Kernel, "trace", counted)
    files = {path.name: np.fromfile(path, np.uint8) for path in tmp_path.iterdir()}
    with pytest.raises(waferc.Fault, match="bytes of SRAM"):
        admit(files, program.target, 2**30)
    assert 0 < len(walked) < 1000


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_any_small_edit_is_refused_or_gives_one_answer_on_all_engines(name):
    program, accepted = looped(name), 0
    kernel, *ports = (phase := program.phases[0].phase).kernels
    for what, edited in edits_of(kernel).items():
        try:
            kernels = [from_plain(Kernel, to_plain(edited)), *ports]
            (edited := assemble(program.target, kernels, phase.routes.tolist())).verify()
        except waferc.Error:
            continue
        with jax.disable_jit():
            fast = edited.run(feeds())
        for outputs in (edited.run(feeds(), "tiles"), edited.simulate(feeds(), 2).outputs):
            np.testing.assert_equal(outputs, fast, what)
        accepted += 1
    assert accepted > 20
