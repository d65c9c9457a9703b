import numpy as np
import pytest

import waferc
from waferc import debug

QUICK = {"target": "6x6", "effort": 0}
PASS = """
from dataclasses import dataclass
from xdsl.passes import ModulePass
from dialects import nn
from dialects.nn.types import WeightAttr

@dataclass(frozen=True)
class {kind}(ModulePass):
    name = "{name}"
    {place}

    def apply(self, ctx, module):
        {body}
"""
DOUBLES_A_WEIGHT = (
    "op = next(op for op in module.ops if isinstance(op, nn.ConstantOp)); "
    "op.data = WeightAttr(nn.Weight(op.weight.spec, op.weight.array * 2))"
)


@pytest.fixture
def plug(install):
    def plugged(place, body="pass", name="mine", entry="outside:Mine", more=""):
        source = PASS.format(kind="Mine", name=name, place=place, body=body) + more
        entries = {"mine": entry} | ({"another": "outside:Another"} if more else {})
        install("outside", source, {"waferc.passes": entries})

    return plugged


def test_plugins_run_at_their_places(plug, stack):
    another = PASS.format(kind="Another", name="another", place='before = "mine"', body="pass")
    plug('after = "lower"', more=another)
    waferc.compile(stack(4), **QUICK, instruments=[timer := debug.TimePasses()])
    names = list(timer.seconds)
    assert names[names.index("lower") :][:4] == ["lower", "another", "mine", "route"]


def test_a_plugin_and_its_source_join_the_caches_key(plug, stack, tmp_path):
    def cached():
        return waferc.compile(stack(4), **QUICK, cache_dir=tmp_path / "cache").cached

    assert not cached()
    plug('after = "route"')
    assert [cached(), cached()] == [False, True]
    plug('after = "route"', body="return")
    assert not cached()


def test_the_cache_never_undoes_a_plugins_change_of_the_weights(plug, stack, tmp_path):
    plug('before = "match"', DOUBLES_A_WEIGHT)
    first, second = (waferc.compile(stack(4), **QUICK, cache_dir=tmp_path / "c") for _ in range(2))
    feeds = {"x": np.ones((4, 12), np.float32)}
    np.testing.assert_equal(first.run(feeds, "tiles"), second.run(feeds, "tiles"))


@pytest.mark.parametrize(
    ("body", "kind", "layer"),
    [
        (DOUBLES_A_WEIGHT, "changes the result", "fc0"),
        ("next(op for op in module.ops if op.name == 'nn.sub').detach()", "leaves illegal IR", ""),
    ],
)
def test_bisect_judges_a_plugin(plug, stack, body, kind, layer):
    plug('after = "nn-fold-scales"', body)
    found = debug.bisect(stack(4), **QUICK).finding
    assert (found.stage, found.kind, found.layer) == ("mine", kind, layer or "subtracts")


def test_a_crash_in_a_plugin_names_its_package(plug, shell, small_model):
    plug('after = "match"', "1 / 0")
    code, said = shell("waferc compile model -o out")
    assert code == 70 and "in mine: ZeroDivisionError" in said and "a bug in outside 1.0" in said


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ({"place": "import missing_module"}, "cannot be loaded (ModuleNotFoundError"),
        ({"place": "def"}, "cannot be loaded (SyntaxError"),
        ({"place": 'after = "match"', "entry": "outside:nn"}, "not an xDSL ModulePass"),
        ({"place": ""}, "needs one place"),
        ({"place": 'after = "mine"'}, "runs after 'mine', which is none of validate"),
        ({"place": 'after = "match"', "name": "lower"}, "the name 'lower' is taken"),
        ({"place": 'after = "match"', "name": "../up"}, "needs a `name`"),
    ],
)
def test_a_broken_plugin_gets_a_short_error(shell, small_model, plug, flaw, cause):
    plug(**flaw)
    for line in ("waferc compile model -o out", "waferc-opt model"):
        code, said = shell(line)
        assert code == 1 and cause in said and said.endswith("Mend or uninstall outside 1.0.")
        assert "\n" not in said
