"""A TensorFlow model_fn as one step."""

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from estimator_api.capture.steps import (
    COUNTED_STEPS,
    GLOBAL_STEP,
    RANDOM_SEED,
    Arrays,
    BoundModel,
    Step,
    Variable,
    spec_outputs,
)
from estimator_api.capture.update_rules import UpdateRules
from estimator_api.hooks import held_by
from estimator_api.loop.inputs import Batch
from estimator_api.loop.messages import log
from estimator_api.spec import ModeKeys
from estimator_api.tf import randomness
from estimator_api.tf.gradients import ARRAY_FUNCTIONS, GradientTaps
from estimator_api.tf.graph import STEP_UPDATES, ModelGraph, ancestors, eagerly, tf, writes
from estimator_api.tf.hook_access import GraphAccess
from estimator_api.tf.host import HostRunner, MetricsOnHost, host_session
from estimator_api.tf.metrics import read_metrics
from estimator_api.tf.padding import padding_has_no_loss
from estimator_api.tf.replay import Replay
from estimator_api.tf.writes import implied_writes
from frontends.extras import comes_from
from frontends.stablehlo import Functions
from frontends.tensorflow.functions import lower_tensorflow
from frontends.trees import with_leaves
from wafer_model.errors import Error

v1 = tf.compat.v1
_ON_THE_HOST = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_BRANCHES = ("If", "Case")
# Keys random numbers where the global step does not count every batch.
_BATCH_COUNT = "random_batch_count"


class TensorFlowStep(Step):
    def __init__(
        self, model: BoundModel, batch: Batch, mode: str, seed: int, rules: UpdateRules
    ) -> None:
        self.batch, self.mode, self._graph = batch, mode, ModelGraph()
        self._rules, self._taps = rules, GradientTaps(self._graph, rules)
        self._watched: dict[str, Any] = {}
        # What hooks feed, by tensor name.
        self._fed: Arrays = {}
        padding = padding_has_no_loss() if rules.padded_labels else contextlib.nullcontext()
        with self._graph.capturing(seed), self._taps.installed(), rules.in_force(mode), padding:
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
                    "it uses a variable made outside it. Make the layers inside "
                    "model_fn, or call a built model with adapters.apply_keras."
                ).with_traceback(error.__traceback__) from error
            self._read_spec()
        if rules.scaling and self._taps.model_scales(self._outputs["loss"]):
            log.info("model_fn scales its own loss, so the estimator does not")
            self._rules = rules = dataclasses.replace(rules, scaling=None)
        self._describe_variables()
        self._host_metrics = MetricsOnHost()
        if rules and not self._taps.gradients:
            raise Error(
                "loss scaling and sparsity act on gradients, and it takes none of a variable. Call "
                "minimize, tf.gradients or a GradientTape outside any tf.function."
            )
        live = self._live_ops()
        for op in live:
            if op.type in _ON_THE_HOST:
                raise Error(f"{op.name} calls Python from the graph. Do that work in input_fn.")
        own = {tensor.op for tensor in [*self._feeds, *self._taps.placeholders]}
        self._open = {
            x.name: np.zeros([n or 1 for n in x.shape or ()], x.dtype.as_numpy_dtype)
            for x in (op.outputs[0] for op in live if op.type == "Placeholder" and op not in own)
        }
        self._fed = self._open
        self.access = GraphAccess(self._graph, self, live, self._feeds, self._open, seed)

    def _read_spec(self) -> None:
        spec, training = self.spec, self.mode == ModeKeys.TRAIN
        self._handles = {v.op.name: v for v in v1.global_variables() + v1.local_variables()}
        for name, variable in self._handles.items():
            if variable.op.type != "VarHandleOp":
                raise Error(f"{name} is a reference variable. Remove its use_resource=False.")
        outputs = spec_outputs(spec, self.mode)
        self._metrics = read_metrics((self.mode != ModeKeys.PREDICT and spec.eval_metric_ops) or {})
        self._local = {v.op.name for v in v1.local_variables()} | self._metrics.variables
        outputs |= self._metrics.means
        if self.mode != ModeKeys.PREDICT:
            outputs["loss"] = tf.reshape(spec.loss, [])
        self._targets = [*self._metrics.updates, *v1.get_collection(STEP_UPDATES)]
        if training:
            self._targets += _train_ops(spec.train_op)
            outputs |= _summaries(self._graph)
        self._outputs = {name: tf.convert_to_tensor(x) for name, x in outputs.items()}
        asked = set(self._live_ops())
        held = held_by([*spec.hooks(self.mode), spec.scaffold])
        each_step, self._setup = implied_writes(self._graph, self._handles, training, asked, held)
        self._targets += each_step
        self._targets += [
            op for op in self._graph.authors if self._metrics.variables.intersection(writes(op))
        ]
        # Accumulating gradients, or skipping an overflow, counts a step only now and then.
        self._counts_itself = training and any(
            op.type in _BRANCHES and GLOBAL_STEP in writes(op) for op in self._live_ops()
        )
        if self._counts_itself:
            self._handles[_BATCH_COUNT] = tf.Variable(0, False, name=_BATCH_COUNT)

    def _describe_variables(self) -> None:
        roots = [tensor.op for tensor in self._outputs.values()]
        forward = {op.name for op in ancestors(roots, controls=False)}
        live = self._live_ops()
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
                    random=name in (RANDOM_SEED, _BATCH_COUNT) or "seed_generator_state" in name,
                )

    def _live_ops(self) -> list[Any]:
        tensors = [*self._outputs.values(), *self._metrics.running.values()]
        tensors += [gradient for _, gradient in self._taps.gradients]
        tensors += self._watched.values()
        roots = [*self._targets, *(tensor.op for tensor in tensors)]
        return ancestors(roots, stop_at=lambda x: x.name in self._fed)

    def _function(self, with_state: bool) -> tuple[Any, list[str], list[str]]:
        """(feeds, variables) -> outputs, and then the written variables if `with_state`."""
        live, training = self._live_ops(), self.mode == ModeKeys.TRAIN
        counters = {GLOBAL_STEP, _BATCH_COUNT} if training else set()
        changed = {name for op in live for name in writes(op)} | counters
        moved = [name for name in self.variables if name in changed]
        written = [*moved, *self._rules.own_writes(self.variables, self._taps.gradients)]
        plain = self._outputs | {f"watched/{name}": x for name, x in self._watched.items()}
        fed = [*(feed.name for feed in self._feeds), *self._fed]

        @tf.function(jit_compile=True, autograph=False)
        def step(*arguments: Any) -> list[Any]:
            state = dict(zip(self.variables, arguments[len(fed) :]))
            given = dict(zip(fed, arguments))
            given |= {f"{name}:0": variable.handle for name, variable in state.items()}
            counter = state[_BATCH_COUNT if self._counts_itself else GLOBAL_STEP]
            count = counter.read_value()
            seed = state[RANDOM_SEED].read_value() if RANDOM_SEED in state else None
            before = {name: x.read_value() for name, x in state.items() if self._rules}
            replay = Replay(self._graph, given | self._taps.given(before, self._rules), seed, count)
            replay.run(live)
            if training:  # Once a step, whether or not the train_op counts too.
                counter.assign(count + 1)
            totals = self._local & state.keys()
            results = list(map(replay.value, plain.values()))
            results += [replay.value_now(x, totals) for x in self._metrics.running.values()]
            results += [state[GLOBAL_STEP].read_value()] if self._counts_itself else []
            if self._rules:
                results += self._apply_rules(state, before, moved, replay)
            return results + [state[name].read_value() for name in written if with_state]

        # Each is traced once, but TensorFlow counts all steps as one function, and would warn.
        step._omit_frequent_tracing_warning = True
        counted = [COUNTED_STEPS] if self._counts_itself else []
        return step, [*plain, *self._metrics.running, *counted, *self._rules.summaries], written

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
        missing = [name for name in self.variables if name not in known]
        return known | self._set_up(known, missing)

    def initial_values(self, names: Collection[str]) -> Arrays:
        return self._set_up({}, names, self._handles.keys() - set(names))

    def _set_up(
        self, known: Arrays, names: Collection[str], left_out: Collection[str] = ()
    ) -> Arrays:
        if not names:
            return {}
        feeds = getattr(self.spec.scaffold, "init_feed_dict", None)
        handles = {name: x for name, x in self._handles.items() if name not in left_out}
        with host_session(self._graph, handles, known, feeds) as session:
            for op in self._setup:
                if (written := writes(op)[0]) not in known and written not in left_out:
                    session.run(op)
            values = session.run({name: self._handles[name] for name in names})
        return {name: np.asarray(value) for name, value in values.items()}

    def lower(self) -> tuple[Functions, list[str], list[str]]:
        function, outputs, written = self._function(with_state=True)
        with eagerly(), tf.device("CPU"):
            # Lowering reads only their types, and memory that is never written costs nothing.
            blanks = (
                tf.raw_ops.Empty(shape=v.shape, dtype=v.dtype) for v in self.variables.values()
            )
            state = list(map(tf.Variable, blanks))
            arguments = [*map(tf.constant, self.feeds(self.batch).values()), *state]
            return lower_tensorflow(function, arguments), outputs, written

    def host_runner(self, state: Arrays, device: str | None) -> HostRunner:
        function, outputs, _ = self._function(with_state=False)
        return HostRunner(function, outputs, {name: state[name] for name in self.variables}, device)

    def feeds(self, batch: Batch, fed: Arrays | None = None) -> Arrays:
        if not self._fed:
            return batch.feeds
        return batch.feeds | {f"fed/{name}": (fed or self._fed)[name] for name in self._fed}

    def with_hook_tensors(self, watched: frozenset[str], fed: Arrays) -> "TensorFlowStep":
        step = copy.copy(self)
        step._watched = {name: self._graph.get_tensor_by_name(name) for name in sorted(watched)}
        step._fed = self._open | fed
        return step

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


def _summaries(graph: Any) -> dict[str, Any]:
    found, others = {}, []
    for summary in graph.get_collection(v1.GraphKeys.SUMMARIES):
        if summary.op.type == "ScalarSummary" and summary.graph is graph:
            tag, value = summary.op.inputs
            found[f"summary/{np.asarray(tf.get_static_value(tag)).item().decode()}"] = value
        elif summary.op.type != "MergeSummary":
            others.append(summary.op.name)
    if others:
        log.warning(
            "%d summaries, such as %s, are no scalars or are inside a branch, and are not written. "
            "A SummarySaverHook writes histograms and images.", len(others), others[0],
        )  # fmt: skip
    return found
