"""What the page and the pictures are drawn from, and the command that writes them."""

import base64
import gzip
import itertools
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest

import waferc
from codegen.estimate import estimate
from codegen.report.formatting import printable
from codegen.report.page.busiest_link import busiest_link_users
from codegen.report.page.floor_plan import floor_plans
from codegen.report.page.labels import brief_names, fit_label
from codegen.report.page.listing import Listing
from codegen.report.page.overlays import overlays_of
from codegen.report.page.stages import read_stages
from wafer_model.engines.cycle.timeline import Span, chrome_trace

ROOT = Path(__file__).parents[2]


def plans_of(program):
    return floor_plans(program.phases, program.report)


def links_of(flow):
    """Each link as the pair of places that it joins, the north-western first."""
    return {
        *(
            ((x + i, y + lane), (x + i + 1, y + lane))
            for x, y, length, lanes in flow.along_x
            for i, lane in np.ndindex(length, lanes)
        ),
        *(
            ((x + lane, y + i), (x + lane, y + i + 1))
            for x, y, length, lanes in flow.along_y
            for i, lane in np.ndindex(length, lanes)
        ),
    }


def test_flows_and_loads_are_those_of_the_router_tables():
    (plan,) = plans_of(waferc.assemble(ROOT / "examples/kernels/gemv_grid.mlir"))
    inward, outward = plan.flows
    along_the_top = {((x - 1, 0), (x, 0)) for x in range(3)}
    assert links_of(inward) == along_the_top | {((x, 0), (x, 1)) for x in range(3)}
    assert links_of(outward) == {((-1, 0), (0, 0)), ((0, 0), (0, 1))}
    assert (inward.words, outward.words) == (6, 4)
    assert outward.spine == [(0, 1), (0, 0), (-1, 0)]
    # Six words and a marker pass every router, and take four cycles each on the channel.
    assert plan.links.cycles.tolist() == [[28, 7, 7], [7, 7, 7]]
    assert busiest_link_users(plan.loaded) == [(inward.sender, inward.receiver, 28)]


def test_a_report_of_version_1_still_opens(command, residual):
    shutil.copytree(ROOT / "tests/fixtures/replicated_training-1", "old")
    residual.save("new")
    assert "Compute Utilization:    48%" in command("report old")[1]
    assert command("report old --html a.html --svg a.svg --overlay utilization")[0] == 0
    found = json.loads(command("diff old new --json")[1])
    assert found["speed"]["efficiency"] == [None, residual.report["efficiency"]]
    assert found["cycles_by_part"]["idle"] == [None, residual.report["cycles_by_part"]["idle"]]
    assert "efficiency" in command("diff old new")[1]


def test_a_spine_follows_its_flow_from_sender_to_receiver_around_damage(two_phases):
    for plan in plans_of(two_phases):
        damaged = plan.loaded.target.unusable_mask()
        for flow in plan.flows:
            for k, (x, y) in ((flow.sender, flow.spine[0]), (flow.receiver, flow.spine[-1])):
                kernel = plan.loaded.kernels[k]
                members = np.arange(kernel.width * kernel.height)
                assert (x, y) in zip(*kernel.coordinates(members))
            for (x0, y0), (x1, y1) in map(sorted, itertools.pairwise(flow.spine)):
                places = list(itertools.product(range(x0, x1 + 1), range(y0, y1 + 1)))
                assert set(itertools.pairwise(places)) <= links_of(flow)
                assert not damaged[y0 : y1 + 1, max(x0, 0) : x1 + 1].any()
        assert plan.links.cycles.max() == estimate(plan.loaded).link_cycles


def test_a_listing_shows_loops_and_adds_up_to_its_kernel(build, make_model):
    program = build(make_model(width=32), waferc.Target(width=3, height=3, sram_bytes=9000), 48)
    (plan,) = plans_of(program)
    listing, bodies = Listing(plan.loaded, plan.step_cycles), 0
    for k, entry in plan.kernels.items():
        rows, loops = listing.of_kernel(k)["program"], plan.loaded.kernels[k].loops
        assert sum(row["cycles"] for row in rows) == entry["cycles"] <= plan.step_cycles
        inside = [index for start, end in loops.items() for index in range(start + 1, end)]
        assert [index for index, row in enumerate(rows) if row["in_loop"]] == inside
        bodies += len(inside)
    assert bodies


def test_brief_names_keep_what_tells_kernels_apart():
    names = [f"/encoder/layer.{n}/attention/{p}/MatMul" for n in range(6) for p in ("query", "key")]
    forms = brief_names(names)
    assert forms[2][-1] == "layer.1/query"
    assert [found[-1] for found in brief_names(["a/out/x", "a/att/out/x", "b/out/x"])] == [
        "a",
        "att",
        "b",
    ]
    assert fit_label(forms[2], 60, 10, 6, 8).text == "layer.1/query"
    assert fit_label(forms[2], 10, 30, 6, 8)[:3] == ("lay…ry", 6, True)
    assert fit_label(forms[2], 5, 5, 6, 8) is None


def test_large_ir_is_cut_to_its_room_and_says_so(tmp_path):
    noise = np.random.default_rng(0).integers(0, 1000, (300, 600))
    (tmp_path / "001-route.mlir").write_text("\n".join(f"rows = {row.tolist()}" for row in noise))
    (tmp_path / "000-import.mlir").write_text("nn.input\x1b\n")
    (tmp_path / "001-route.diff").write_text("+")
    small, large = read_stages(tmp_path, "any", most_bytes=20_000)["list"]
    assert gzip.decompress(base64.b64decode(small["text"])) == b"nn.input\\x1b"
    assert (small["cut"], large["cut"], large["lines"]) == (False, True, 300)
    assert 5_000 < len(large["text"]) < 20_000


def test_pictures_keep_names_as_text_and_repeat(command, hostile, hostile_names):
    hostile.save("out")
    assert command("report out --svg a.svg --png a.png --overlay memory")[:2] == (
        0,
        "Wrote a.svg\nWrote a.png\n",
    )
    texts = [found.text for found in ElementTree.parse("a.svg").iterfind(".//{*}text")]
    assert hostile_names[3] in texts
    assert printable(hostile_names[2]) in texts
    assert any(text.endswith("${style} ]]> \\") for text in texts)
    fill = overlays_of(plans_of(hostile)[0])["memory"].paints[0].fill
    pixels = (matplotlib.image.imread("a.png")[..., :3] * 255).round()
    assert (pixels == list(bytes.fromhex(fill[1:]))).all(2).mean() > 0.01
    waferc.save_report(hostile, svg="b.svg", overlay="memory", name="out")
    assert Path("a.svg").read_bytes() == Path("b.svg").read_bytes()


def test_the_terminal_gets_names_spelled_out(command, hostile, residual):
    hostile.save("a")
    residual.save("b")
    for line in ("report a", "report a --json", "diff a b", "diff a b --json"):
        said = command(line)[1]
        assert "[31mred" in said
        assert said.replace("\n", "").isprintable()


def test_a_picture_has_a_panel_for_each_phase(two_phases, tmp_path):
    waferc.save_report(two_phases, svg=tmp_path / "a.svg", overlay="links")
    texts = {found.text for found in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text")}
    names = {kernel["name"] for kernel in two_phases.report["kernels"]}
    assert {"Phase 0", "Phase 1", "unusable", "busiest link", *names} <= texts


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--html out/manifest.json", "would be overwritten"),
        ("--html old.html --svg old.html", "would be overwritten"),
        ("--html other.json --trace other.json", "would be overwritten"),
        ("--html absent/a.html", "the folder absent does not exist"),
        ("--png out", "out is a folder"),
        ("--svg a.svg --overlay heat", "Use kind, busy"),
        ("--overlay memory", "Add --svg"),
        ("--ir out", "Add --html"),
        ("--html old.html --ir out", "holds no .mlir file"),
        ("--html old.html --ir absent", "--dump-ir"),
        ("--html old.html --trace absent.json", "cannot read the trace"),
        ("--html old.html --trace out/manifest.json", "is not a trace"),
        ("--html old.html --trace other.json", "has no kernel 'stranger'"),
    ],
)
def test_a_mistake_gets_one_line_and_spoils_nothing(command, residual, tmp_path, flags, words):
    residual.save("out")
    Path("old.html").write_text("earlier")
    trace = chrome_trace([Span("stranger", "add", "", 0, 0, 1)], 1)
    Path("other.json").write_text(json.dumps(trace))

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, (code, _, errors) = files(), command(f"report out {flags}")
    assert (code, len(errors.splitlines())) == (1, 1)
    assert words in errors
    assert files() == before


def test_the_page_takes_only_its_own_builds_ir_and_trace(build, make_model, tmp_path):
    """The two builds have the same kernels on the same rectangles."""
    page, ir, trace = tmp_path / "page.html", tmp_path / "ir", tmp_path / "trace.json"
    own = build(make_model(width=4), "1x1", instruments=[waferc.debug.DumpIR(ir)])
    own.simulate({"x": np.ones((4, 4), np.float32)}, steps=1).save_trace(trace)
    events = json.loads(trace.read_text())["traceEvents"]
    spans = [event["args"] for event in events if event["ph"] == "X" and event["tid"] == 1]
    # Waits are spans too, so nothing of the kernel's time is left blank.
    assert all(a["cycle"] + a["cycles"] == b["cycle"] for a, b in itertools.pairwise(spans))
    own.save(tmp_path / "own")
    waferc.save_report(tmp_path / "own", html=page, ir=ir, trace=trace)
    waferc.save_report(build(make_model(width=4, gain=2), "1x1"), html=page, ir=ir, trace=trace)
    other = build(make_model(width=4), "1x1", batch=5)
    for extra in ({"ir": ir}, {"trace": trace}):
        with pytest.raises(waferc.Error, match="of another build"):
            waferc.save_report(other, html=page, **extra)


@pytest.mark.slow
def test_a_wheel_holds_the_pages_assets(tmp_path):
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "codegen", tmp_path / "codegen")
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=tmp_path, check=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assets = {
        str(path.relative_to(ROOT)) for path in (ROOT / "codegen/report/page/assets").iterdir()
    }
    assert assets and assets <= set(zipfile.ZipFile(wheel).namelist())
