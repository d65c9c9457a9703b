import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer
from typer.testing import CliRunner

from wafer_model.errors import Error
from waferc.cli.place_command import place


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("small.kgraph"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("passes.placement.search.race.WORK_PER_EFFORT", 500_000)


def run(*arguments):
    app = typer.Typer()
    app.command()(place)
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def total(output):
    return float(output.split()[1].strip(":").replace(",", ""))


def test_the_default_effort_beats_the_simple_placer_and_repeats():
    output = run("small.kgraph", "-o", "a.paint")
    assert "official evaluator was not available" in output
    assert total(output) < total(run("small.kgraph", "--effort", "0"))
    run("small.kgraph", "-o", "b.paint")
    assert Path("a.paint").read_text() == Path("b.paint").read_text()
    assert Path("a.paint").read_text().count(": place(") == 4


def test_the_picture_keeps_names_as_text():
    Path("small.kgraph").rename("a&b's.kgraph")
    run("a&b's.kgraph", "--effort", "0", "--picture", "p.SVG")
    picture = ElementTree.parse("p.SVG")
    assert picture.find("{*}text").text.startswith("a&b's.kgraph: score")
    titles = [title.text.split(":")[0] for title in picture.iterfind(".//{*}title")]
    assert titles == ["stem", "down", "skip", "tail"]
    assert len(picture.findall("{*}path")) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "small.kgraph"], "would be overwritten"),
        (["-o", "a.svg", "--picture", "a.svg"], "would be overwritten"),
        (["-o", "."], "is a folder"),
        (["-o", "absent/a.paint"], "the folder absent does not exist"),
        (["--picture", "a.png"], "drawn as SVG"),
    ],
)
def test_bad_destinations_are_refused(arguments, message):
    with pytest.raises(Error, match=message):
        run("small.kgraph", *arguments)
    assert [path.name for path in Path().iterdir()] == ["small.kgraph"]
