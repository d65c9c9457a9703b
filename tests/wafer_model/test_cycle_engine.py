"""The fabric's behaviour, on kernels small enough to work out by hand."""

import json
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import waferc
from benchmarks.handwritten import all_reduce, assemble, chain_cycles, gemv
from benchmarks.random_graphs import random_case
from wafer_model import isa
from wafer_model.engines.cycle import CycleEngine, Deadlock, loop
from wafer_model.loader.network import EAST, RAMP, WEST
from wafer_model.program.instructions import Compute, Recv, Send
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.target import Target

WORDS = 400
ROW = Target(width=6, height=1, issue_cycles=0)
EXAMPLES = Path(__file__).parents[2] / "examples" / "kernels"


def pe(name, x, *program, width=1):
    buffers = (
        Buffer("data", (WORDS,), kind="constant", source="data"),
        Buffer("got", (WORDS,), kind="state", source=f"{name}.got"),
        Buffer("scratch", (WORDS,)),
    )
    return Kernel(name, "generic", x, 0, width, 1, 1, buffers, program)


def eastward(color, start, end, taps=0):
    middle = [(start + 1, 0, end - start - 1, 1, color, WEST, EAST | taps)] * (end > start + 1)
    return [(start, 0, 1, 1, color, RAMP, EAST), *middle, (end, 0, 1, 1, color, WEST, RAMP)]


def first_ends(simulation):
    return {(s.kernel, s.name): s.end for s in simulation.timeline if s.step == 0}


def test_two_flows_on_a_link_each_get_half():
    kernels = [pe("a", 0, Send("data", 0)), pe("c", 4, Recv("got", 0))]
    alone = assemble(ROW, kernels, eastward(0, 0, 4)).simulate({})
    kernels += [pe("b", 1, Send("data", 1)), pe("d", 5, Recv("got", 1))]
    program = assemble(ROW, kernels, eastward(0, 0, 4) + eastward(1, 1, 5))
    shared = program.simulate({})
    # The words and the end marker.
    assert alone.cycles_per_step == WORDS + 1
    assert shared.cycles_per_step == 2 * (WORDS + 1)
    ends = first_ends(shared)
    assert abs(ends["c", "recv"] - ends["d", "recv"]) < 8
    assert program.report["cycles_per_step"] == pytest.approx(2 * WORDS, rel=0.02)
    assert shared.links[0].side == "west"
    assert shared.links[0].wavelets == pytest.approx(shared.cycles, rel=0.01)


def test_a_slow_receiver_blocks_its_sender_but_not_another_color():
    slow = Compute(isa.Map("tanh"), ("data",), "scratch")
    kernels = [pe("a", 0, Send("data", 0)), pe("c", 4, slow, Recv("got", 0))]
    kernels += [pe("b", 1, Send("data", 1)), pe("d", 5, Recv("got", 1))]
    simulation = assemble(ROW, kernels, eastward(0, 0, 4) + eastward(1, 1, 5)).simulate({}, 1)
    ends, activity = first_ends(simulation), {found.kernel: found for found in simulation.kernels}
    assert ends["c", "tanh"] == 20 * WORDS
    assert ends["a", "send"] > 20 * WORDS
    assert ends["d", "recv"] < WORDS + 30
    assert activity["a"].blocked > 0.9 * simulation.cycles
    assert activity["c"].busy > 0.9 * simulation.cycles


def test_a_multicast_reaches_every_pe_once_and_in_order_for_the_price_of_one():
    kernels = [pe("a", 0, Send("data", 0)), pe("all", 1, Recv("got", 0), width=5)]
    data = np.random.default_rng(0).standard_normal(WORDS).astype(np.float32)
    program = assemble(ROW, kernels, eastward(0, 0, 5, taps=RAMP), {"data": data})
    engine = CycleEngine(program.phases[0])
    engine.run(2)
    for receiver in range(5):
        assert engine.deliveries.ids(receiver, 0, 2 * WORDS).tolist() == list(range(2 * WORDS))
    assert np.diff(engine.output_cycles).tolist() == [WORDS + 1]
    program.run({}, engine="cycle")
    np.testing.assert_array_equal(program.get_state()["all.got"], data)


def test_no_wavelet_is_lost_doubled_or_reordered_where_flows_merge_and_contend():
    loaded = waferc.compile(random_case(10, "attention").module, "16x16").phases[0]
    engine = CycleEngine(loaded)
    engine.run(1)
    transport, position = engine.transport(), {step: n for n, step in enumerate(loaded.order)}
    between = [t for t in loaded.transfers if t.sender[0] != t.receiver[0]]
    assert max(transfer.bus.lanes.size for transfer in between) > 1
    # Every word gets its own value, so that only the right words in the right order can pass.
    streams = {}
    for number, transfer in enumerate(sorted(between, key=lambda t: position[t.sender])):
        (k, index), lanes, words = transfer.sender, transfer.bus.lanes, []
        for sender in lanes.senders.tolist():
            count = loaded.sent_words(transfer).flat[sender]
            words.append(1000 * (1000 * number + sender) + np.arange(count))
            transport.put(k, sender, loaded.kernels[k].program[index].color, words[-1])
        streams[transfer.receiver] = [np.concatenate(words[i:j]) for i, j in pairwise(lanes.starts)]
    for (k, index), each in sorted(streams.items()):
        for pe, lane in enumerate(loaded.transfer_at[k, index].bus.lanes.listens.flat):
            found = transport.take(k, pe, loaded.kernels[k].program[index].color, len(each[lane]))
            np.testing.assert_array_equal(found, each[lane])


def crossed_sends():
    kernels = [
        pe("a", 0, Send("data", 0), Recv("got", 1)),
        pe("b", 1, Send("data", 1), Recv("got", 0)),
    ]
    back = [(1, 0, 1, 1, 1, RAMP, WEST), (0, 0, 1, 1, 1, EAST, RAMP)]
    return assemble(ROW, kernels, eastward(0, 0, 1) + back)


def test_a_deadlock_says_who_waits_for_what_on_which_color():
    with pytest.raises(Deadlock) as caught:
        crossed_sends().simulate({})
    # Two words wait in each of six queues.
    assert "kernel 'a', instruction 0 (send): PE (0, 0) waits to send word 13 on color 0" in str(
        caught.value
    )
    assert "on color 1 to kernel 'a', instruction 1 (recv)" in str(caught.value)


def test_the_same_deadlock_is_found_without_running():
    program = crossed_sends()
    assert program.report["cycles_per_step"] is None
    for action in (program.verify, lambda: program.run({})):
        with pytest.raises(waferc.Fault, match=r"deadlock: .*waits to send on color"):
            action()


def test_a_run_has_a_cycle_limit():
    with pytest.raises(waferc.Error, match="limit of 50 cycles"):
        all_reduce(Target(width=2, height=1), 100).simulate({}, max_cycles=50)


def test_quiet_stretches_are_skipped():
    simulation = gemv(100, 100, Target(width=1, height=1)).simulate({}, steps=2)
    assert simulation.cycles_per_step == 100 * 101 + 41
    assert simulation.engines[0].cycles_stepped < 10


@pytest.mark.parametrize(("pes", "words"), [(2, 64), (40, 7)])
def test_a_chain_follows_the_published_reduce_model(pes, words):
    assert chain_cycles(pes, words) == pytest.approx(words + 6 * (pes - 1), rel=0.05)


MATRIX = np.arange(1, 25, dtype=np.float32)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("gemv_one_pe", lambda x: MATRIX[:12].reshape(4, 3) @ x + 0.5),
        ("gemv_grid", lambda x: MATRIX.reshape(4, 6) @ x),
        ("chain_reduce", lambda x: x.sum(0, keepdims=True)),
    ],
)
def test_the_hand_written_examples(name, answer, tmp_path):
    waferc.assemble(EXAMPLES / f"{name}.mlir").save(tmp_path / "artifact")
    program = waferc.load(tmp_path / "artifact")
    (port,) = program.inputs
    x = np.random.default_rng(0).standard_normal(port.shape).astype(np.float32)
    simulation = program.simulate({port.name: x})
    for outputs in (program.run({port.name: x}), simulation.outputs):
        np.testing.assert_allclose(*outputs.values(), answer(x), rtol=1e-5, atol=1e-5)
    assert program.report["cycles_per_step"] == pytest.approx(simulation.cycles_per_step, rel=0.1)

    simulation.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and event["tid"] == 1]
    assert {"recv", "send"} < {event["name"] for event in slices}
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-9 for a, b in pairwise(slices))


def test_the_compiled_loop_takes_nothing_from_other_files():
    """numba's cache would keep a constant of another module after an edit there."""
    imports = re.findall(r"^\s*(?:from|import) (\w+)", Path(loop.__file__).read_text(), re.M)
    assert set(imports) <= {"typing", "numba", "numpy"}
