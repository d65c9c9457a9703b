from dataclasses import replace
from pathlib import Path

import pytest

from passes.contest.kgraph import parse_kgraph, read_kgraph
from wafer_model.errors import Error

TEXT = Path(__file__).with_name("small.kgraph").read_text()


def test_kernels_come_in_dependency_order_without_the_ports():
    graph = parse_kgraph(TEXT)
    assert [(k.name, k.kind, k.arguments, k.line) for k in graph.kernels] == [
        ("stem", "conv", (10, 12, 3, 8, 3, 5, 1, 1), 14),
        ("down", "cblock", (12, 12, 16), 15),
        ("skip", "conv", (12, 12, 8, 16, 1, 1, 3, 3), 16),
        ("tail", "dblock", (6, 6, 16), 13),
    ]
    assert graph.edges == ((0, 1), (0, 2), (1, 3), (2, 3))
    assert (graph.width, graph.height, graph.memlimit) == (60, 48, 900)
    assert (graph.wdeltat, graph.wlength, graph.wadapter) == (1, 4, 50)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \t\n").rstrip().encode(),
        TEXT.replace("=", " = ").replace("'", '"').encode(),
        TEXT.replace("conv", "CONV").replace("width", "Width").replace(" f=", " F=").encode(),
        TEXT.replace("small", "café").encode("cp1252"),
        TEXT.replace("name='stem'", "(* the first layer *) name='stem'").encode(),
    ],
    ids=lambda _: "",
)
def test_files_as_people_save_them(data, tmp_path):
    (tmp_path / "saved.kgraph").write_bytes(data)
    assert replace(read_kgraph(tmp_path / "saved.kgraph"), source="kgraph") == parse_kgraph(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width=60\n", "", "kgraph: the header lacks width"),
        ("width=60", "width=6o", ":3: width is '6o'"),
        ("width=60", "width=60000", ":3: width=60000 is too large"),
        ("wlength=4", "wlength=-4", ":6: wlength is '-4'"),
        ("wlength=4", "wlength=4\nwlength=5", ":7: wlength already has another value"),
        ("(* Connectivity *)", "(* Connectivity", ":19: this comment never ends"),
        ("K=8 ", "", ":14: stem lacks K"),
        ("K=8 ", "K=0 ", ":14: K is '0'"),
        ("K=8 ", "K=8.5 ", ":14: K is '8.5'"),
        ("K=8 ", "K=8 000 ", ":14: cannot read '000'"),
        ("K=8 ", "K=8 k=9 ", ":14: k has two values"),
        ("C=3 K=8 ", "C=999999999 K=999999999 ", ":14: stem is too large"),
        ("f=16 h=6", "f=2 h=6", ":13: tail has an empty part"),
        ("dblock[ 1] f", "pool[ 1] f", ":13: unknown kernel 'pool'"),
        ("conv[ 4] W", "conv[ 2] W", ":16: node 2 is already on line 14"),
        ("'skip'", "'stem'", ":16: the name stem is already on line 14"),
        ("'skip'", "'a b'", ":16: the name 'a b' cannot go in a .paint"),
        ("-> conv[ 4]", "-> conv[ 9]", ":23: conv[9] is not defined"),
        ("-> conv[ 4]", "-> conv", ":23: cannot read"),
        ("[8]\nconv[ 4]", "[8] conv[ 4]", ":23: cannot read"),
        ("output[ 5]:_", "conv[ 2]:x", ":25: the kernels form a cycle, "),
        ("output[ 5]:_", "dblock[ 1]:x", ":25: the kernels form a cycle, tail -> tail;"),
        (TEXT, "", "kgraph: has no kernels"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_are_located(old, new, message):
    assert old in TEXT
    with pytest.raises(Error) as error:
        parse_kgraph(TEXT.replace(old, new))
    assert message in str(error.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(Error, match=r"absent\.kgraph: cannot be read"):
        read_kgraph(tmp_path / "absent.kgraph")
