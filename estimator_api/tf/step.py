"""A TensorFlow model_fn as one step."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from estimator_api.capture.steps import (
    GLOBAL_STEP,
    RANDOM_SEED,
    Arrays,
    BoundModel,
    Step,
    Variable,
    spec_outputs,
)
from estimator_api.capture.update_rules import UpdateRules
from estimator_api.hooks import LoggingTensorHook, held_by
from estimator_api.loop.inputs import Batch
from estimator_api.spec import ModeKeys
from estimator_api.tf import randomness
from estimator_api.tf.gradients import ARRAY_FUNCTIONS, GradientTaps
from estimator_api.tf.graph import STEP_UPDATES, ModelGraph, ancestors, tf
from estimator_api.tf.host import HostRunner, MetricsOnHost, host_session
from estimator_api.tf.metrics import read_metrics
from estimator_api.tf.replay import Replay, writes
from frontends.extras import comes_from
from frontends.stablehlo import Functions
from frontends.tensorflow.functions import lower_tensorflow
from frontends.trees import with_leaves
from wafer_model.errors import Error

v1 = tf.compat.v1
_ON_THE_HOST = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


class TensorFlowStep(Step):
    def __init__(
        self, model: BoundModel, batch: Batch, mode: str, seed: int, rules: UpdateRules
    ) -> None:
        self.batch, self.mode, self._graph = batch, mode, ModelGraph()
        self._rules, self._taps = rules, GradientTaps(self._graph, rules)
        with self._graph.capturing(seed), self._taps.installed(), rules.in_force(mode):
            v1.train.get_or_create_global_step()
            self._seed = tf.Variable(seed, False, name=RANDOM_SEED, dtype=tf.uint32)
            self._feeds = [v1.placeholder(x.dtype, x.shape) for x in batch.feeds.values()]
            tree = with_leaves(batch.tree, dict(zip(batch.feeds, self._feeds)))
            try:
                self.spec = model(tree["features"], tree["labels"])
            except RuntimeError as error:
                if "capture an EagerTensor" not in str(error):
                    raise
                raise Error(
                    "it uses a variable or a tensor made outside it. Make the layers inside "
                    "model_fn, or call a built model with adapters.apply_keras."
                ).with_traceback(error.__traceback__) from None
            self._read_spec()
        self._describe_variables()
        self._watched: dict[str, Any] = {}
        self._host_metrics = MetricsOnHost()
        if rules and not self._taps.gradients:
            raise Error(
                "loss scaling and sparsity act on gradients, and it takes none of a variable. Call "
                "minimize, tf.gradients or a GradientTape outside any tf.function."
            )
        fed = {tensor.op for tensor in [*self._feeds, *self._taps.placeholders]}
        for op in self._live_ops():
            if op.type in _ON_THE_HOST:
                raise Error(f"{op.name} calls Python from the graph. Do that work in input_fn.")
            if op.type == "Placeholder" and op not in fed:
                raise Error(f"nothing feeds the placeholder {op.name}. Pass it in the features.")

    def _read_spec(self) -> None:
        spec = self.spec
        self._handles = {v.op.name: v for v in v1.global_variables() + v1.local_variables()}
        for name, variable in self._handles.items():
            if variable.op.type != "VarHandleOp":
                raise Error(f"{name} is a reference variable. Remove its use_resource=False.")
        outputs = spec_outputs(spec, self.mode)
        self._metrics = read_metrics((self.mode != ModeKeys.PREDICT and spec.eval_metric_ops) or {})
        self._local = {v.op.name for v in v1.local_variables()} | self._metrics.variables
        self._targets, kept = list(self._metrics.updates), self._metrics.variables
        outputs |= self._metrics.means
        if self.mode != ModeKeys.PREDICT:
            outputs["loss"] = tf.reshape(spec.loss, [])
        if self.mode == ModeKeys.TRAIN:
            self._targets += _train_ops(spec.train_op) + v1.get_collection(STEP_UPDATES)
            # Keras leaves its writes, such as batch norm's, outside the train_op.
            kept = kept | self._graph.made_by_keras
            for summary in v1.get_collection(v1.GraphKeys.SUMMARIES):
                if summary.op.type == "ScalarSummary":
                    tag, value = summary.op.inputs
                    outputs[f"summary/{np.asarray(tf.get_static_value(tag)).item().decode()}"] = (
                        value
                    )
        self._outputs = {name: tf.convert_to_tensor(x) for name, x in outputs.items()}
        setup = set(ancestors([variable.initializer for variable in self._handles.values()]))
        self._targets += [
            op
            for op in self._graph.get_operations()
            if kept.intersection(writes(op)) and op not in setup and not _restores(op)
        ]

    def _describe_variables(self) -> None:
        roots = [tensor.op for tensor in self._outputs.values()]
        forward = {op.name for op in ancestors(roots, controls=False)}
        live = self._live_ops(watched=False)
        written = {name for op in live for name in writes(op)}
        needed = {op.name for op in live} | {GLOBAL_STEP}
        if any(map(randomness.is_random, live)):
            needed.add(RANDOM_SEED)
        self.variables = {}
        for name, handle in self._handles.items():
            by_keras = name in self._graph.made_by_keras
            # Keras keeps the rate in a variable; saved, it would override a new setting.
            setting = by_keras and name.endswith("/learning_rate") and name not in written
            if name in needed or (self.mode == ModeKeys.TRAIN and name != RANDOM_SEED):
                self.variables[name] = Variable(
                    tuple(handle.shape),
                    np.dtype(handle.dtype.as_numpy_dtype),
                    handle.trainable,
                    local=name in self._local or setting,
                    optimizer=not (handle.trainable or name in forward or "moving_" in name),
                    random=name == RANDOM_SEED or "seed_generator_state" in name,
                )

    def _live_ops(self, watched: bool = True) -> list[Any]:
        tensors = [*self._outputs.values(), *self._metrics.running.values()]
        tensors += [gradient for _, gradient in self._taps.gradients]
        tensors += self._watched.values() if watched else []
        return ancestors([*self._targets, *(tensor.op for tensor in tensors)])

    def _function(self, with_state: bool) -> tuple[Any, list[str], list[str]]:
        """(feeds, variables) -> outputs, and then the written variables if `with_state`."""
        live, training = self._live_ops(), self.mode == ModeKeys.TRAIN
        changed = {name for op in live for name in writes(op)} | (
            {GLOBAL_STEP} if training else set()
        )
        moved = [name for name in self.variables if name in changed]
        written = [*moved, *self._rules.own_writes(self.variables, self._taps.gradients)]
        plain = self._outputs | {f"watched/{name}": x for name, x in self._watched.items()}

        @tf.function(jit_compile=True, autograph=False)
        def step(*arguments: Any) -> list[Any]:
            state = dict(zip(self.variables, arguments[len(self._feeds) :]))
            given = {feed.op.name: value for feed, value in zip(self._feeds, arguments)}
            given |= {name: variable.handle for name, variable in state.items()}
            count = state[GLOBAL_STEP].read_value()
            seed = state[RANDOM_SEED].read_value() if RANDOM_SEED in state else None
            before = {name: x.read_value() for name, x in state.items() if self._rules}
            replay = Replay(self._graph, given | self._taps.given(before), seed, count)
            replay.run(live)
            if training:  # Once a step, whether or not the train_op counts too.
                state[GLOBAL_STEP].assign(count + 1)
            totals = self._local & state.keys()
            results = list(map(replay.value, plain.values()))
            results += [replay.value_now(x, totals) for x in self._metrics.running.values()]
            if self._rules:
                results += self._apply_rules(state, before, moved, replay)
            return results + [state[name].read_value() for name in written if with_state]

        return step, [*plain, *self._metrics.running, *self._rules.summaries], written

    def _apply_rules(
        self, state: dict[str, Any], before: dict[str, Any], moved: list[str], replay: Replay
    ) -> list[Any]:
        """Corrects what the train_op wrote, and gives the rules' summaries."""
        gradients = [(name, replay.value(x)) for name, x in self._taps.gradients]
        with tf.name_scope("optimizer/"):
            after = {name: state[name].read_value() for name in moved}
            summaries, final = self._rules.finish(
                self.variables, before, after, gradients, ARRAY_FUNCTIONS
            )
            for name, value in final.items():
                state[name].assign(value)
        return [tf.convert_to_tensor(summaries[name]) for name in self._rules.summaries]

    def add_rule_variables(self) -> None:
        self._added = self._rules.add_variables(self.variables)

    def initialize(self, known: Arrays) -> Arrays:
        known = self._added | known
        if known.keys() == self.variables.keys():
            return known
        with host_session(self._graph, self._handles, known) as session:
            own = [name for name in self.variables if name not in self._added]
            values = session.run({name: self._handles[name] for name in own})
        return known | {name: np.asarray(value) for name, value in values.items()}

    def lower(self) -> tuple[Functions, list[str], list[str]]:
        function, outputs, written = self._function(with_state=True)
        with tf.device("CPU"):
            state = [tf.Variable(np.zeros(v.shape, v.dtype)) for v in self.variables.values()]
            arguments = [*map(tf.constant, self.batch.feeds.values()), *state]
            return lower_tensorflow(function, arguments), outputs, written

    def host_runner(self, state: Arrays, device: str | None) -> HostRunner:
        function, outputs, _ = self._function(with_state=False)
        return HostRunner(function, outputs, {name: state[name] for name in self.variables}, device)

    def hook_context(self) -> AbstractContextManager[Any]:
        return self._graph.as_default()

    def watch(self, hooks: Sequence[Any]) -> None:
        named = [hook.tensors for hook in hooks if isinstance(hook, LoggingTensorHook)]
        names = [x for tensors in named for x in tensors.values() if isinstance(x, str)]
        for fetch in [*filter(tf.is_symbolic_tensor, held_by(hooks)), *names]:
            if (tensor := self._tensor(fetch)) is not None:
                self._watched[tensor.name] = tensor

    def _tensor(self, fetch: Any) -> Any:
        """This graph's number tensor of that name, which may be another capture's tensor's."""
        name = fetch if isinstance(fetch, str) else fetch.name
        try:
            tensor = self._graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
        except (KeyError, ValueError):
            return None
        return None if tensor.dtype in (tf.resource, tf.string, tf.variant) else tensor

    def output_of(self, fetch: Any) -> str | None:
        if not (isinstance(fetch, str) or tf.is_symbolic_tensor(fetch)):
            return None
        tensor = self._tensor(fetch)
        return None if tensor is None else f"watched/{tensor.name}"

    def read(self, fetch: Any, state: Arrays) -> Any:
        if isinstance(fetch, tf.Variable) or comes_from(fetch, "keras"):
            handle = fetch if isinstance(fetch, tf.Variable) else fetch.value
            return state.get(handle.op.name)
        if not tf.is_symbolic_tensor(fetch):
            return None
        needed = ancestors([fetch.op])
        if any(op.type == "Placeholder" for op in needed):
            return None
        handles = {op.name: self._handles[op.name] for op in needed if op.name in self._handles}
        with host_session(self._graph, handles, state) as session:
            return session.run(fetch)

    def call_host(self, outputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        assert self.spec.host_call is not None
        function, arguments = self.spec.host_call
        return self._host_metrics.call(function, with_leaves(arguments, outputs, "host_call"))


def _train_ops(train_op: Any) -> list[Any]:
    ops = []
    for part in tf.nest.flatten(train_op):
        if comes_from(part, "keras"):  # A Keras optimizer returns its count of iterations.
            continue
        if not isinstance(getattr(part, "op", part), tf.Operation):
            kind = type(train_op).__name__
            raise Error(f"its train_op is a {kind}. Give what the optimizer's minimize returns.")
        ops.append(getattr(part, "op", part))
    return ops


def _restores(op: Any) -> bool:
    """Whether an assignment belongs to a Saver."""
    sources = ancestors([op], controls=False) if op.type == "AssignVariableOp" else []
    return any(source.type == "RestoreV2" for source in sources)
