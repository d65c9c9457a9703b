"""Lets hooks use the model's graph as they would a session's: fetch, feed, assign, add to it.

A fetched tensor of the model becomes an output of the step, and a fed one an input. What remains,
such as summaries, assignments and the hooks' own ops, runs on the host after the step.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from estimator_api.capture.hook_access import HookAccess
from estimator_api.capture.steps import RANDOM_SEED, Arrays, Step
from estimator_api.hooks import LoggingTensorHook, held_by
from estimator_api.loop.messages import log
from estimator_api.tf.between_steps import GraphSession, HostGraph
from estimator_api.tf.graph import ModelGraph, ancestors, tf, writes
from estimator_api.tf.host import host_session
from estimator_api.tf.writes import op_of
from frontends.extras import comes_from
from wafer_model.errors import Error

v1 = tf.compat.v1
_NO_NUMBERS = (tf.resource, tf.string, tf.variant)


class GraphAccess(HookAccess):
    def __init__(
        self,
        graph: ModelGraph,
        step: Step,
        live: list[Any],
        batch_feeds: list[Any],
        open_placeholders: Arrays,
        seed: int,
    ) -> None:
        self._graph, self._step, self._live, self._seed = graph, step, set(live), seed
        self._batch_feeds, self._open = batch_feeds, open_placeholders
        self._model_ops = graph.get_operations()
        self._in_step: set[Any] | None = None
        self._parts: dict[tuple[Any, ...], HostGraph] = {}
        self._reads: dict[str, Any] = {}
        self._fed: Arrays = {}

    def building(self) -> AbstractContextManager[Any]:
        return self._graph.building()

    def running(self, hook: Any) -> AbstractContextManager[Any]:
        # Other hooks may run eager code.
        return self._graph.as_default() if comes_from(hook, "tensorflow") else nullcontext()

    def session_for(self, hook: Any, session: Any) -> Any:
        return GraphSession(session, self._graph) if comes_from(hook, "tensorflow") else session

    def new_variables(self, state: Mapping[str, np.ndarray]) -> tuple[Arrays, set[str]]:
        saved, local = (
            {v.op.name: v for v in self._graph.get_collection(key)}
            for key in (v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.LOCAL_VARIABLES)
        )
        handles = saved | local
        # Outside training, a step also lacks the model's variables that only hooks read.
        missing = handles.keys() - state.keys() - {RANDOM_SEED}
        if not missing:
            return {}, set(local)
        feeds = getattr(self._step.spec.scaffold, "init_feed_dict", None)
        with host_session(self._graph, handles, dict(state), feeds) as session:
            values = session.run({name: handles[name] for name in missing})
        return {name: np.asarray(value) for name, value in values.items()}, set(local)

    def set_up(self, session: Any, fresh: bool) -> None:
        if (scaffold := self._step.spec.scaffold) is None:
            return
        if scaffold.saver is not None:
            log.warning("The scaffold's saver is not used: the estimator saves every variable")
        with self._graph.building():
            for op in [scaffold.init_op if fresh else None, scaffold.local_init_op]:
                if op is not None:
                    session.run(op, scaffold.init_feed_dict)
            if fresh and scaffold.init_fn:
                scaffold.init_fn(GraphSession(session, self._graph))

    def _element(self, fetch: Any) -> Any:
        """This graph's tensor or op, or None."""
        if comes_from(fetch, "keras") and hasattr(fetch, "path"):
            fetch = fetch.value
        if isinstance(fetch, str):
            for name in [fetch] if ":" in fetch else [f"{fetch}:0", fetch]:
                try:
                    return self._readable(self._graph.as_graph_element(name))
                except (KeyError, ValueError):
                    continue
            return None
        if isinstance(fetch, tf.Variable) and getattr(fetch.handle, "graph", None) is self._graph:
            if op_of(fetch, self._graph) is None:
                return self._readable(fetch.handle)
            with self._graph.as_default():  # An assignment's result.
                return fetch._as_graph_element()
        return fetch if not isinstance(fetch, tf.Variable) and op_of(fetch, self._graph) else None

    def _readable(self, element: Any) -> Any:
        """A variable's handle stands for its value after the step."""
        op = getattr(element, "op", element)
        if op.type != "VarHandleOp":
            return element
        if op.name not in self._reads:
            with self._graph.as_default():
                handle = op.outputs[0]
                self._reads[op.name] = tf.raw_ops.ReadVariableOp(
                    resource=handle, dtype=op.get_attr("dtype")
                )
        return self._reads[op.name]

    def owns(self, fetch: Any) -> bool:
        return self._element(fetch) is not None

    def _step_gives(self, element: Any) -> bool:
        """Whether the step has run an op, or could give a tensor with no further effect."""
        if self._in_step is None:
            self._in_step = self._live | {feed.op for feed in self._batch_feeds}
            for op in ancestors(self._model_ops):
                held = op.type != "VarHandleOp" or op.name in self._step.variables
                plain = op.type != "Placeholder" and "PyFunc" not in op.type and not writes(op)
                numeric = all(x.dtype != tf.string for x in op.outputs)
                needs = [*(x.op for x in op.inputs), *op.control_inputs]
                if held and plain and numeric and self._in_step.issuperset(needs):
                    self._in_step.add(op)
        if isinstance(element, tf.Operation):
            return element in self._in_step
        op = element.op
        return op in self._in_step and element.dtype not in _NO_NUMBERS and op.type != "Const"

    def _part(self, fetches: Sequence[Any], with_step: bool, fed: Iterable[str]) -> HostGraph:
        targets, fed = list(map(self._element, fetches)), frozenset(fed)
        key = tuple(x.name for x in targets), with_step, fed
        if key not in self._parts:

            def given(x: Any) -> bool:
                if x.name in fed or getattr(x, "op", x).type == "Placeholder":
                    return not isinstance(x, tf.Operation)
                return with_step and self._step_gives(x)

            self._parts[key] = HostGraph(targets, given)
        return self._parts[key]

    def foreseen(self, hooks: Sequence[Any]) -> set[str]:
        named = [hook.tensors for hook in hooks if isinstance(hook, LoggingTensorHook)]
        names = [x for tensors in named for x in tensors.values() if isinstance(x, str)]
        held = [x for x in held_by(hooks) if not isinstance(x, str)]
        return {name for x in [*held, *names] if self.owns(x) for name in self.watched_for([x])}

    def watched_for(self, fetches: Sequence[Any]) -> Iterable[str]:
        inputs = self._part(fetches, True, ()).inputs
        return [name for name, tensor in inputs.items() if self._step_gives(tensor)]

    def _arrays(self, feed_dict: Mapping[Any, Any]) -> Arrays:
        arrays = {}
        for key, value in feed_dict.items():
            tensor = self._element(key)
            if tensor is None or not tf.is_symbolic_tensor(tensor):
                raise Error(f"feed_dict: {key!r} is no tensor of the model. Feed a placeholder.")
            if any(tensor is read for read in self._reads.values()):
                raise Error(f"feed_dict: {key!r} is a variable. Run an assignment to it instead.")
            array = arrays[tensor.name] = np.asarray(value, tensor.dtype.as_numpy_dtype)
            if not tensor.shape.is_compatible_with(array.shape):
                raise Error(
                    f"feed_dict: {tensor.name} has shape {tensor.shape}, and is fed "
                    f"{list(array.shape)}. Feed its own shape."
                )
        return arrays

    def placeholders(self) -> Arrays:
        return dict(sorted(self._open.items()))

    def fed(self, feed_dicts: Sequence[Mapping[Any, Any]]) -> Arrays:
        self._fed = {}
        for arrays in map(self._arrays, feed_dicts):
            for name in arrays.keys() & self._fed.keys():
                raise Error(f"feed_dict: two hooks feed {name}. Let one of them do it.")
            self._fed |= arrays
        for name in self._open:
            if name not in self._fed:
                raise _unfed(name)
        tensors = map(self._graph.get_tensor_by_name, sorted(self._fed))
        return {x.name: self._fed[x.name] for x in tensors if self._step_gives(x)}

    def run(
        self,
        fetches: Sequence[Any],
        session: Any,
        outputs: Mapping[str, Any] | None,
        feed_dict: Any,
    ) -> list[Any]:
        if outputs is None:
            fed = self._arrays(feed_dict or {})
            batch = session.last_batch or self._step.batch
            inputs = dict(zip((x.name for x in self._batch_feeds), batch.feeds.values()))
            inputs |= self._fed | fed
        else:
            fed = self._fed
            watched = [name for name in outputs if name.startswith("watched/")]
            inputs = {name.removeprefix("watched/"): outputs[name] for name in watched} | fed
        part = self._part(fetches, outputs is not None, fed)
        for name in part.inputs.keys() - inputs.keys():
            raise _unfed(name)
        state = session.read(part.reads)
        results, written = part.run(inputs, state, self._seed, session.batches_run)
        changed = {name: x for name, x in written.items() if not np.array_equal(x, state[name])}
        if changed:
            session.assign(changed)
        return results


def _unfed(name: str) -> Error:
    return Error(
        f"nothing feeds the placeholder {name.removesuffix(':0')}. Pass it in the features, or in "
        "a hook's feed_dict."
    )
