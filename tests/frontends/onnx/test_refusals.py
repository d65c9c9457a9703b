"""What cannot be imported is named once, with its cause, or becomes a host op."""

import base64
import dataclasses

import numpy as np
import onnx
import pytest

from dialects import nn
from dialects.diagnostics import Error
from frontends.onnx import import_onnx
from waferc.compiler.host_ops import run_host_op

RELU = "g (float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }"


def test_unreadable_files(models, tmp_path):
    whole = models.parse(RELU).SerializeToString()
    for name, content, cause in [
        ("cut", whole[:30], "cut short"),
        ("empty", b"", "no outputs"),
        ("garbled", whole.replace(b"Relu", b"R\xffl\xfe"), "not UTF-8"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(Error, match=f"{name}: .*{cause}"):
            import_onnx(tmp_path / name)
    with pytest.raises(Error, match="absent: no such file"):
        import_onnx(tmp_path / "absent")


def test_all_problems_are_reported_and_none_twice(models, floats):
    model = models.parse(
        """g (float[n, 3] a, float[n] b, float[2, 3] c) => (float[?] x, float[?] y, float[?] z)
                <float[2, 3] odd> {
            t = Relu(a)
            [late] x = local.Mystery(t)
            [early] odd = local.Riddle(c)
            [product] u = MatMul(odd, w)
            y = Relu(u)
            shape = Cast<to = 7>(odd)
            z = Reshape(c, shape)
        }""",
        w=floats(4, 5),
    )
    found = models.problems(model)
    places = [problem.split(":")[0] for problem in found]
    assert places == ["dimension 'n'", "late (Mystery)", "early (Riddle)", "product (MatMul)"]
    assert "--dim n=N" in found[0]
    assert "[2, 3] and [4, 5]" in found[3]


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        (
            {"dims": {"n": 2, "m": 1}},
            "dimension 'm': the model has no such dimension. Use one of 'n'",
        ),
        ({"dims": {"n": 2}, "shapes": {"q": [1]}}, "input 'q': the model has no such input"),
        ({"shapes": {"x": [2, 4]}}, "its shape is [n, 3], not [2, 4]"),
        ({"dims": {"n": 5}, "shapes": {"x": [2, 3]}}, "its shape is [5, 3], not [2, 3]"),
        ({"dims": {"n": -1}}, "negative size"),
        ({"dims": {"n": 10**12}}, "past the limit of 2,147,483,647 elements"),
    ],
)
def test_bad_pins(models, pins, message):
    (problem,) = models.problems(models.parse(RELU), **pins)
    assert message in problem


X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Add", [X, np.int32([1])], {}, "mix float32 and int32"),
        ("Add", [X], {}, "it has 1 input(s)"),
        ("Add", [X, X], {"opset": 6}, "opset 6 is older than 7"),
        ("Add", [X, X], {"opset": 99}, "opset 99 is newer"),
        ("Add", [X, X.T], {}, "shapes that match"),
        ("Gelu", [X], {"opset": 13}, "not a known op of opset 13"),
        ("Relu", [X], {"alpha": 1.0}, "no attribute 'alpha'"),
        ("Softmax", [X], {"axis": 0.5}, "'axis' has the wrong type"),
        ("Softmax", [X], {"axis": 2}, "axis 2 is outside"),
        ("Concat", [X, X], {}, "lacks the attribute 'axis'"),
        ("Sqrt", [np.int32([1])], {}, "cannot be a tensor of int32"),
        ("Gather", [X, [2]], {}, "index 2 is outside"),
        ("Reshape", [X, [4, -1]], {}, "cannot reshape [2, 3] to [4, -1]"),
        ("Reshape", [X, [3, 2]], {"fed": 2}, "must be known at compile time, but depends on 'x1'"),
        ("DepthToSpace", [X], {"blocksize": 2}, "do not fit inputs of shapes [2, 3]"),
        ("Pad", [X, [0] * 4], {"mode": "mirror"}, "its mode is 'mirror'"),
        ("NonZero", [X], {}, "NonZero has no form that PEs can run"),
        ("Identity", [np.array(["text"], object)], {}, "PEs hold no string values"),
        ("Identity", [[2**40]], {"fed": 0}, "1099511627776 does not fit in the int32"),
        ("Expand", [X, [10**6, 10**6, 1, 1]], {}, "past the limit"),
        ("Tile", [X, [10**6, 10**6]], {}, "past the limit"),
        ("Pad", [X, [0, 0, 20000, 20000]], {"fed": 0}, "past the limit"),
        ("Resize", [X, None, np.float32([1, 1e8])], {}, "past the limit"),
        ("ConstantOfShape", [[2**40]], {"fed": 0}, "past the limit"),
        ("Range", [0.0, 1e15, 1.0], {"fed": 0}, "past the limit"),
    ],
)
def test_bad_nodes(models, op_type, inputs, attributes, message):
    (problem,) = models.problems(models.one_node(op_type, inputs, **attributes)[0])
    assert message in problem


def test_an_initializer_that_claims_more_than_it_holds(models):
    model, _ = models.one_node("Add", [X, X])
    model.graph.initializer[0].dims[0] = 10**6
    assert "initializer 'x1': its data does not fit" in models.problems(model)[0]
    model.graph.initializer[0].dims[0] = 10**15
    assert "past the limit" in models.problems(model)[0]


def test_endless_loops_and_recursion_end(models):
    loop = """g (float x) => (float[?] y) {
        y = Loop(count, "") <body = b (int64 i, bool c) => (bool c, float x) {}> }"""
    assert "unrolling 1,000,000 steps" in models.problems(models.parse(loop, count=10**6))[0]
    recursive = """g (float x) => (float y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F(a) => (b) { b = local.F(a) }"""
    (problem,) = models.problems(models.parse(recursive))
    assert "nest past the limit" in problem


@pytest.fixture
def external(models, tmp_path):
    """Saves a model whose two weights claim to lie at `location`."""

    def save(location):
        model, _ = models.one_node("Sum", [X, X, X])
        for tensor in model.graph.initializer:
            onnx.external_data_helper.set_external_data(tensor, location, 0, X.nbytes)
            tensor.ClearField("raw_data")
        (tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "model/m.onnx"

    (tmp_path / "model").mkdir()
    (tmp_path / "outside").write_bytes(X.tobytes())
    (tmp_path / "model/link").symlink_to(tmp_path / "outside")
    (tmp_path / "model/short").write_bytes(b"1234")
    return save


def test_bad_external_data(models, external, tmp_path):
    causes = dict.fromkeys(["../outside", str(tmp_path / "outside"), "link"], "points outside")
    for location, cause in (causes | {"absent": "no such file", "short": "cut short"}).items():
        (problem,) = models.problems(external(location))
        assert problem.startswith(f"external data {location!r}") and cause in problem
    (problem,) = models.problems(onnx.load(external("short"), load_external_data=False))
    assert "no folder" in problem


def host_op(model):
    (op,) = [op for op in import_onnx(model).ops if isinstance(op, nn.HostOp)]
    return op


def test_a_host_op_runs_with_narrowed_types(models, floats):
    x = floats(2, 3, 3)
    op = host_op(models.one_node("Det", [x])[0])
    assert (op.layer, op.record.op_type) == ("node", "Det")
    np.testing.assert_allclose(run_host_op(op.record, [x])[0], np.linalg.det(x), rtol=1e-5)
    shift = host_op(
        models.one_node("BitShift", [np.uint64([1]), np.uint64([30])], direction="LEFT")[0]
    )
    (y,) = run_host_op(shift.record, [np.uint32([3])])
    np.testing.assert_array_equal(y, np.uint32([3 << 30]), strict=True)
    with pytest.raises(Error, match="does not fit in the uint32"):
        run_host_op(shift.record, [np.uint32([4])])


@pytest.mark.parametrize(("x", "to"), [(np.uint32([2**31]), 7), (np.int32([-1]), 13)])
def test_a_cast_that_would_wrap_on_the_wafer_is_checked_on_the_host(models, x, to):
    with pytest.raises(Error, match="does not fit"):
        run_host_op(host_op(models.one_node("Cast", [x], to=to)[0]).record, [x])


def test_an_op_that_only_the_host_knows_is_folded_on_constants(models):
    (y,) = models.run(*models.one_node("NonZero", [np.float32([0, 3, 0, 1])], fed=0))
    np.testing.assert_array_equal(y, np.array([[1, 3]]), strict=True)


def test_a_host_op_must_give_its_declared_shape(models):
    op = host_op(models.parse("g (float[3] x) => (int64[1, 2] y) { y = NonZero(x) }"))
    assert run_host_op(op.record, [np.float32([1, 0, 1])])[0].tolist() == [[0, 2]]
    with pytest.raises(Error, match=r"shape \[1, 3\], not the declared \[1, 2\]"):
        run_host_op(op.record, [np.float32([1, 1, 1])])


def test_a_stored_host_op_must_be_inert(models, external):
    call = host_op(models.one_node("Det", [X[:, :2]])[0]).record
    stored = base64.b64encode(external("../outside").read_bytes()).decode()
    for model, cause in [(stored, "reads external data"), ("not base64", "damaged")]:
        with pytest.raises(Error, match=cause):
            run_host_op(dataclasses.replace(call, model=model), [X])
