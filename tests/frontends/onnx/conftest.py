import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from xdsl.context import Context

from dialects import nn
from frontends.onnx import import_onnx
from frontends.onnx.tensors import narrow
from passes.simplify import SIMPLIFY


class Models:
    """Builds small models, and runs them through the importer and through onnxruntime."""

    def parse(self, text, opset=21, **weights):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n'
        model = onnx.parser.parse_model(header + text)
        for name, array in weights.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return model

    def one_node(self, op_type, inputs, opset=21, outputs=1, fed=1, **attributes):
        """The model and its feeds: the first `fed` inputs. The others are initializers."""
        names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
        arrays = {name: np.asarray(x) for name, x in zip(names, inputs) if name}
        feeds = {name: arrays[name] for name in names[:fed] if name}
        results = [f"y{index}" for index in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(op_type, names, results, "node", **attributes)],
            "test",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
        )
        imports = [helper.make_opsetid("", opset)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds

    def simplified(self, model, **pins):
        module = import_onnx(model, **pins)
        for step in SIMPLIFY:
            step.apply(Context(), module)
        module.verify()
        return module

    def run(self, model, feeds, **pins):
        module = self.simplified(model, **pins)
        outputs = nn.interpret(module, {n: narrow(np.asarray(x)) for n, x in feeds.items()}).outputs
        declared = {
            op.record.name: op.record.declared for op in module.ops if isinstance(op, nn.OutputOp)
        }
        return [x.astype(declared[name] or x.dtype) for name, x in outputs.items()]

    def oracle(self, model, feeds):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return session.run(None, {name: np.asarray(x) for name, x in feeds.items()})

    def match(self, model, feeds, **pins):
        note = onnx.printer.to_text(model.graph.node[0]) + str(
            {n: np.shape(x) for n, x in feeds.items()}
        )
        for got, wanted in zip(
            self.run(model, feeds, **pins), self.oracle(model, feeds), strict=True
        ):
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) * (wanted.dtype.kind == "f")
            np.testing.assert_allclose(got, wanted, 0, 2e-5 * scale, err_msg=note, strict=True)

    def check(self, *args, **kwargs):
        self.match(*self.one_node(*args, **kwargs))

    def problems(self, model, **pins):
        return [
            str(op.record) for op in import_onnx(model, **pins).ops if isinstance(op, nn.ProblemOp)
        ]


@pytest.fixture
def models():
    return Models()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def floats(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)
