"""The page, as a user drives it. Any console message or network request fails a test."""

import json
import os
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import waferc
from benchmarks import browser
from codegen.report.formatting import percent, printable
from wafer_model.engines.cycle.timeline import Span, chrome_trace

KERNELS = Path(__file__).parents[2] / "examples" / "kernels"


@pytest.fixture(scope="module")
def chromium():
    if not browser.find_chromium():
        (pytest.fail if os.environ.get("WAFERC_REQUIRE_BROWSER") else pytest.skip)(browser.MISSING)
    with browser.chromium() as found:
        yield found


@pytest.fixture
def visit(chromium, tmp_path):
    complaints, pages = [], []

    def open_page(program, **extras):
        file = tmp_path / f"{len(pages)}.html"
        waferc.save_report(program, html=file, **extras)
        pages.append(page := browser.watched_page(chromium, file, complaints))
        browser.open_report(page, file)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


def column(page, number, table="#kernels"):
    return page.locator(
        f"{table} tbody tr:not([hidden]) td:nth-child({number})"
    ).all_text_contents()


def rectangle(page, number):
    return page.locator("#plan rect.kernel").nth(number)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def exported(page, kind):
    with page.expect_download() as download:
        page.click(f"#export-{kind}")
    return download.value.path()


def test_selecting_overlays_zooming_sorting_and_exporting(visit, residual):
    page, report = visit(residual), residual.report
    kernels = report["kernels"]
    assert f"{report['cycles_per_step']:,}" in page.inner_text("#figures")
    assert report["bottleneck"]["text"] in page.inner_text("#verdict")
    assert page.inner_text("#figures .value") == percent(report["efficiency"])
    moving = report["cycles_by_part"]["communication"] / report["cycles_per_step"]
    assert f"communication {percent(moving)}" in page.inner_text("#step-parts")
    assert "waferc compile --advice" in page.inner_text("#verdict")
    assert "--trace" in page.inner_text("#timeline")
    assert "--dump-ir" in page.inner_text("#stages")

    page.mouse.click(*centre(rectangle(page, 1)))
    assert page.inner_text("#details h2") == "second"
    assert page.inner_text("#kernels tr[aria-selected=true] td") == "second"
    assert sorted(column(page, 1, "#layers")) == sorted(kernels[1]["source_ops"])
    cycles = [int(text.replace(",", "")) for text in column(page, 4, "#program")]
    assert sum(cycles) == kernels[1]["cycles"]
    assert "48x48 float32" in column(page, 3, "#tiling")
    page.locator("#kernels tr", has_text="last").click()
    assert page.get_attribute("#plan .selected", "x") == str(kernels[3]["x"])
    assert page.get_attribute("#plan .selected", "y") == str(kernels[3]["y"])

    plain = rectangle(page, 0).get_attribute("fill")
    page.get_by_role("button", name="Memory").click()
    assert rectangle(page, 0).get_attribute("fill") != plain
    assert percent(kernels[0]["bytes_per_pe"] / 49152) in page.text_content("#plan .labels")
    page.get_by_role("button", name="Link load").click()
    assert page.locator("#plan image").count() == 1
    on_link = sum(int(text.replace(",", "")) for text in column(page, 2, "#link"))
    assert f" {on_link:,} cycles a step" in page.inner_text("#link h2")

    width = rectangle(page, 0).bounding_box()["width"]
    page.click("#zoom-in")
    assert rectangle(page, 0).bounding_box()["width"] > 1.5 * width
    page.click("#zoom-model")
    x, y = centre(rectangle(page, 0))
    view = page.get_attribute("#world", "transform")
    page.mouse.move(x, y)
    page.mouse.wheel(0, -200)
    expect(page.locator("#world")).not_to_have_attribute("transform", view)
    assert centre(rectangle(page, 0)) == pytest.approx((x, y), abs=2)
    page.mouse.down()
    page.mouse.move(x + 40, y + 30)
    page.mouse.up()
    assert centre(rectangle(page, 0)) == pytest.approx((x + 40, y + 30), abs=2)
    assert page.inner_text("#details h2") == "last"

    assert column(page, 4) == [f"{n:,}" for n in sorted(k["cycles"] for k in kernels)[::-1]]
    for order in (["first", "last", "second", "third"], ["third", "second", "last", "first"]):
        page.locator("#kernels").get_by_role("button", name="Kernel").click()
        assert column(page, 1) == order
    search = page.locator("#kernel-filter")
    search.press_sequentially("RELU2\n")
    assert column(page, 1) == ["thirdhas relu2"]
    assert page.inner_text("#details h2") == "third"
    search.press_sequentially("x\n")
    assert page.inner_text("#found") == "No kernel or layer matches “RELU2x”."
    search.fill("")

    page.locator("#figures").get_by_role("button", name="Show").click()
    fullest = max(kernels, key=lambda kernel: kernel["bytes_per_pe"])
    assert page.inner_text("#details h2") == fullest["name"]
    assert page.get_attribute("#plan .fullest", "x") == str(fullest["x"])
    assert f"{fullest['name']!r} is the fullest" in page.inner_text("#memory")

    page.press("#plan", "Escape")
    page.get_by_role("button", name="Kind").first.click()
    page.select_option("#routes", "lanes")
    picture = ElementTree.parse(exported(page, "svg"))
    assert len(picture.findall(".//{*}rect[@class='kernel']")) == len(kernels)
    assert len(picture.findall(".//{*}path[@class='lanes']")) == 6
    shown = rectangle(page, kernels.index(fullest)).get_attribute("fill")
    pixels = (matplotlib.image.imread(exported(page, "png"), "png")[..., :3] * 255).round()
    assert (pixels == list(bytes.fromhex(shown[1:]))).all(2).mean() > 0.01


def test_names_stay_text(visit, command, make_model, hostile_names, tmp_path):
    onnx.save(make_model(hostile_names), "model.onnx")
    line = "compile model.onnx -o out --dim batch=4 --target 12x12 --effort 0 --dump-ir ir"
    assert command(line)[0] == 0
    names = [kernel["name"] for kernel in waferc.load("out").report["kernels"]]
    spans = [Span(name, "contract", name, 0, 10 * n, 10 * n + 10) for n, name in enumerate(names)]
    Path("trace.json").write_text(json.dumps(chrome_trace(spans, 850_000_000)))
    page = visit("out", ir="ir", trace="trace.json", name=hostile_names[0])
    assert page.inner_text("h1") == hostile_names[0]
    for number, name in enumerate(hostile_names):
        page.mouse.click(*centre(rectangle(page, number)))
        assert page.text_content("#details h2") == printable(name)
    described = ElementTree.parse(exported(page, "svg")).iterfind(".//{*}desc")
    assert [found.text for found in described] == list(map(printable, hostile_names))

    stages = sorted(path.stem for path in Path("ir").glob("*.mlir"))
    assert column(page, 1, "#stages") == stages
    page.locator("#stages tbody tr", has_text="lower").click()
    expect(page.locator("#ir .removed").first).to_be_visible()
    (lowered,) = (n for n, name in enumerate(stages) if name.endswith("lower"))
    texts = (Path("ir", f"{name}.mlir").read_text() for name in stages[lowered - 1 : lowered + 1])
    before, after = (Counter(printable(x).strip() for x in text.split("\n")) for text in texts)
    for change, wanted in (("removed", before - after), ("added", after - before)):
        shown = page.locator(f"#ir .{change}").all_text_contents()
        assert Counter(map(str.strip, shown)) == wanted
    page.locator("#stages tbody tr").last.click()
    expect(page.locator("#ir")).to_contain_text("pe.program")
    page.get_by_label("Find in the IR").fill("<img src=x")
    lines = page.locator("#ir pre div").all_text_contents()
    assert lines
    assert all("</script><img src=x onerror=" in line for line in lines)

    timeline = page.locator("#timeline canvas")
    assert "names no build" in page.inner_text("#timeline h2")
    timeline.scroll_into_view_if_needed()
    top = timeline.bounding_box()["y"]
    timeline.click(position={"x": 300, "y": 5})
    assert "Choose a kernel" in page.inner_text("#details")
    assert timeline.bounding_box()["y"] == pytest.approx(top, abs=1)
    # The second of four rows, in the second quarter of the time.
    timeline.click(position={"x": 220 + (timeline.bounding_box()["width"] - 220) * 0.4, "y": 52})
    assert page.text_content("#details h2") == printable(hostile_names[1])
    assert "10 cycles from cycle 10" in page.inner_text("#tip")
    assert page.locator("img").count() == 0
    page.set_viewport_size({"width": 1280, "height": 800})
    hidden = "boxes => boxes.map((box) => box.scrollWidth - box.clientWidth)"
    assert set(page.locator("main .scroll").evaluate_all(hidden)) == {0}


def test_phases_host_ops_and_unusable_regions(visit, two_phases):
    page, kernels = visit(two_phases), two_phases.report["kernels"]
    assert column(page, 2, "#host-ops") == ["Det"]
    assert "Host ops keep steps" in page.inner_text("#verdict")
    assert page.get_attribute("#plan .unusable", "x") == "5"
    page.locator("#kernels tr", has_text="last").click()
    assert page.input_value("#phase") == "1"
    for phase in (0, 1):
        page.select_option("#phase", str(phase))
        shown = page.locator("#plan .kernel desc").all_text_contents()
        assert shown == [kernel["name"] for kernel in kernels if kernel["phase"] == phase]


@pytest.mark.slow
def test_a_small_streamed_model_fills_the_view(visit, build, make_model):
    program = build(make_model(width=8), "wse2", mode="streaming")
    page = visit(program)
    assert "weights stream from the host" in page.inner_text("#verdict")
    assert {"first..last", "relu*"} <= set(column(page, 1, "#layers"))
    assert page.locator("#figures .value").nth(4).inner_text().startswith("0.0")
    assert max(rectangle(page, 0).bounding_box()[side] for side in ("width", "height")) > 150


@pytest.mark.slow
def test_a_hand_written_kernel_with_its_simulated_trace(visit, tmp_path):
    program = waferc.assemble(KERNELS / "gemv_grid.mlir")
    program.simulate({"x": np.ones(6, np.float32)}).save_trace(tmp_path / "trace.json")
    page = visit(program, trace=tmp_path / "trace.json")
    assert "reduce y (add) along each row" in column(page, 2, "#program")
    timeline = page.locator("#timeline canvas")
    before = timeline.screenshot()
    page.get_by_label("Show fewer cycles").click()
    assert timeline.screenshot() != before


@pytest.mark.slow
def test_kernels_that_deadlock_have_a_plan_and_no_speed(visit, deadlocked):
    page = visit(deadlocked)
    assert "deadlock" in page.inner_text("#verdict h2")
    assert page.locator("#overlays button").all_text_contents() == ["Kind", "Memory", "Link load"]
    page.mouse.click(*centre(rectangle(page, 1)))
    assert column(page, 2, "#program")[0] == "send t to a on color 1"


@pytest.mark.slow
def test_a_model_with_no_kernels(visit, tmp_path):
    program = waferc.compile(lambda x: x, "2x2", example_inputs=(np.ones(3, np.float32),))
    assert "Nothing runs on the wafer" in visit(program, svg=tmp_path / "a.svg").inner_text(
        "#verdict"
    )
