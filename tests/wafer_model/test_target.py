import json

import pytest

import waferc
from wafer_model.target import WSE2, resolve_target


def test_presets_and_sizes():
    assert (resolve_target("WSE2").width, resolve_target("wse3").height) == (750, 1170)
    cut = resolve_target("12X34")
    assert (cut.width, cut.height, cut.sram_bytes) == (12, 34, WSE2.sram_bytes)
    assert list(cut.channel_rows) == [0, 16, 32]
    assert len(WSE2.channel_rows) == 60


def test_every_constant_says_where_it_comes_from():
    origins = resolve_target("8x8").origins()
    assert origins.keys() == WSE2.model_dump().keys() - {"name", "unusable"}
    assert (origins["width"], origins["sram_bytes"]) == ("chosen", "published")
    assert (origins["issue_cycles"], origins["loop_start_cycles"]) == ("assumed", "fitted")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "Mine.JSON"
    text = '{\r\n"base": "WSE3",\r\n"Width": 9,\r\n"clock_hz": 1.1e9\r\n}'
    path.write_bytes(text.encode(encoding))
    target = resolve_target(path)
    assert (target.width, target.clock_hz, target.add_rate) == (9, 1_100_000_000, 4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"widht": 3}, "Did you mean 'width'"),
        ({"width": 0}, "width is 0"),
        ({"width": 2.5}, "width is 2.5"),
        ({"width": True}, "width is True"),
        ({"base": "wse9"}, "Use wse2 or wse3"),
        ({"version": 7}, "Upgrade"),
        ([1], "a JSON object"),
    ],
)
def test_a_bad_file_is_refused_by_key(tmp_path, fields, message):
    path = tmp_path / "bad.json"
    path.write_text(json.dumps(fields))
    with pytest.raises(waferc.Error, match=message):
        resolve_target(path)


@pytest.mark.parametrize("name", ["wse9", "0x4", "99999x2", "missing.json"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(waferc.Error, match=name):
        resolve_target(name)
