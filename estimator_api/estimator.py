"""CerebrasEstimator: trains, evaluates and predicts with one model_fn."""

import contextlib
import functools
import itertools
import math
import numbers
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import jax
import numpy as np

from estimator_api.capture.calling import call_model_fn
from estimator_api.capture.framework import Capturer
from estimator_api.capture.steps import GLOBAL_STEP, Arrays, Step
from estimator_api.capture.update_rules import NO_RULES, UpdateRules
from estimator_api.cluster.analyzer import InputAnalysis, analyze
from estimator_api.cluster.remote_wafer import RemoteWafer
from estimator_api.cluster.roles import WorkerInput, bound_input, input_source, job_call
from estimator_api.config import RunConfig, as_cs_config
from estimator_api.loop.cpus import limit_cpus
from estimator_api.loop.inputs import Batch, InputSource, Position
from estimator_api.loop.messages import describe_evaluation, log, results_log
from estimator_api.loop.session import Session, begun_hooks
from estimator_api.loop.systems import System, choose_system, choose_wafer
from estimator_api.loop.training import Sparsifier, SparsifierHook, Training
from estimator_api.metrics import Totals
from estimator_api.settings.training import step_options, update_rules
from estimator_api.sparse.masks import MaskUpdates
from estimator_api.spec import EstimatorSpec, ModeKeys, checked_spec, mode_named
from estimator_api.storage import checkpoints
from estimator_api.storage.checkpoints import Checkpoint
from estimator_api.storage.events import EventWriter
from estimator_api.storage.warm_start import WarmStart, fresh_state, restored_state
from frontends.trees import with_leaves
from wafer_model.errors import Error
from wafer_model.spelling import suggestion

InputFn = Callable[..., Any]
PathLike = str | os.PathLike[str]


class CerebrasEstimator:
    """A step runs on the wafer if the config has a `cs_ip` and the call has `use_cs`."""

    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model_dir: PathLike | None = None,
        compile_dir: PathLike | None = None,
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: WarmStart | None = None,
        use_cs: None = None,
    ) -> None:
        if use_cs is not None:
            raise Error(
                "CerebrasEstimator: use_cs is no argument of the constructor. Pass it to train, "
                "evaluate or predict, and name the system with CSRunConfig(cs_ip=...)."
            )
        if not callable(model_fn):
            raise Error(
                "model_fn: it is no function. Give one of (features, labels, mode, params)."
            )
        self.model_fn, self.config = model_fn, as_cs_config(config)
        self.params = {} if params is None else params
        folder = model_dir or self.config.model_dir
        if folder is None:
            folder = tempfile.mkdtemp(prefix="model_dir_")
            log.warning("No model_dir is given, so checkpoints go to %s", folder)
        self._folder = Path(folder).expanduser()
        self._cache = Path(compile_dir).expanduser() if compile_dir else self._folder
        for path in (self._folder, self._cache):
            if path.exists() and not path.is_dir():
                raise Error(f"{path}: it is a file. Give a folder as model_dir and compile_dir.")
        self._warm_start = warm_start_from
        self._capturer = Capturer(self.config.framework, self.config.seed)
        # For each mode, the program that last ran on the wafer or was compiled for it.
        self.programs: dict[str, Any] = {}
        if self.config.cpus is not None:
            limit_cpus(self.config.cpus)

    @property
    def model_dir(self) -> str:
        return str(self._folder)

    @job_call()
    def compile(
        self,
        input_fn: InputFn,
        validate_only: bool = False,
        mode: str = ModeKeys.TRAIN,
        sparsifier: Sparsifier | None = None,
        no_weights: bool = False,
    ) -> Any:
        """Gives the program, which later runs reuse; or with `validate_only`, the verdict.

        With that or `no_weights`, a model that has no saved weights is not given any.
        """
        mode, wafer = mode_named(mode), choose_wafer(self.config, self._cache)
        step = self._first_step(input_fn, mode, sparsifier)
        checkpoint = checkpoints.newest(self._folder)
        if (validate_only or no_weights) and checkpoint is None and self._warm_start is None:
            state = step.without_weights()
        else:
            state = self._state(step, checkpoint)
        watched = step.access.foreseen(begun_hooks(step, ()))
        step = step.with_hook_tensors(frozenset(watched), step.access.placeholders())
        if validate_only:
            verdict = wafer.validate(step, state)
            results_log.info("%s", verdict)
            return verdict
        self.programs[mode] = wafer.load(step, state)
        results_log.info("%s", self.programs[mode].report_text)
        return self.programs[mode]

    @job_call()
    def analyze_input(self, input_fn: InputFn, mode: str = ModeKeys.TRAIN) -> InputAnalysis:
        """input_fn's rate beside the wafer's estimate, and the workers that would close the gap."""
        self.compile(input_fn, mode=mode)  # A subclass's may give nothing.
        rate = self.programs[mode_named(mode)].report["samples_per_second"]
        return analyze(bound_input(self, input_fn, mode_named(mode)), self.config.seed, rate)

    @job_call(ModeKeys.TRAIN)
    def train(
        self,
        input_fn: InputFn,
        hooks: Sequence[Any] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Sequence[Any] | None = None,
        use_cs: bool = True,
        sparsifier: Sparsifier | None = None,
    ) -> Self:
        """`steps` adds and `max_steps` is a total. Training also stops where the input ends."""
        if steps is not None and max_steps is not None:
            raise Error("train: steps and max_steps are both given. Give one of them.")
        more, total = _limit("steps", steps), _limit("max_steps", max_steps)
        hooks, saving_listeners = (
            _listed("hooks", hooks),
            _listed("saving_listeners", saving_listeners),
        )
        rules = update_rules(self.config, self.params, sparsifier)
        if callable(sparsifier):
            hooks = [SparsifierHook(sparsifier), *hooks]
        with checkpoints.only_trainer(self._folder):
            self._train(input_fn, hooks, more, total, saving_listeners, use_cs, rules)
        return self

    def _train(
        self,
        input_fn: InputFn,
        hooks: Sequence[Any],
        more: float,
        total: float,
        listeners: Sequence[Any],
        use_cs: bool,
        rules: UpdateRules,
    ) -> None:
        checkpoints.remove_partial_files(self._folder)
        checkpoint = checkpoints.newest(self._folder, set_aside=True)
        done = checkpoint.step if checkpoint else 0
        if done >= total:
            log.info("Nothing to train: the newest checkpoint is at step %d already", done)
            return
        if rules.sparsity and (last := min(done + more, total)) < math.inf:
            rules.sparsity.check_until(int(last))
        if checkpoint:
            log.info("Resuming from %s", checkpoint.path)
        system = choose_system(self.config, use_cs, self._cache)
        source = input_source(self, input_fn, ModeKeys.TRAIN)
        new_pass = Position(0, self.config.seed + done)
        batches = source.batches(checkpoint.position if checkpoint else new_pass)
        first = next(batches, None)
        if first is None and checkpoint and checkpoint.final:
            batches = source.batches(new_pass)
            first = next(batches, None)
        if first is None:
            assert checkpoint is not None
            log.info("The input ended after step %d", done)
            ended = Checkpoint(checkpoint.variables, checkpoint.position, final=True)
            checkpoints.save(self._folder, ended, None)
            return
        with self._session(
            source, first, ModeKeys.TRAIN, checkpoint, hooks, system, rules
        ) as session:
            training = Training(session, self.config, self._folder, listeners)
            # A warm start may have brought a global step along.
            last_step = min(session.global_step + more, total)
            training.run(source, itertools.chain([first], batches), last_step)
            if report := getattr(session.runner, "report_text", None):
                results_log.info("%s", report)

    @job_call(ModeKeys.EVAL)
    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Sequence[Any] | None = None,
        checkpoint_path: PathLike | None = None,
        name: str | None = None,
        use_cs: bool = False,
    ) -> dict[str, Any]:
        """The loss and each metric over all samples, and the checkpoint's `global_step`."""
        limit, totals = _limit("steps", steps), Totals()
        opened = self._open(input_fn, ModeKeys.EVAL, checkpoint_path, hooks, use_cs)
        with opened as (session, batches):
            for count, batch in enumerate(batches, 1):
                totals.add(session.step(batch), batch.size)
                if count >= limit or session.stop_requested:
                    break
            session.close()
        results = totals.results()
        EventWriter(Path(self.eval_dir(name))).scalars(session.global_step, results)
        results_log.info("%s", describe_evaluation(session.global_step, results))
        return results | {GLOBAL_STEP: session.global_step}

    @job_call(ModeKeys.PREDICT)
    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Sequence[str] | str | None = None,
        hooks: Sequence[Any] | None = None,
        checkpoint_path: PathLike | None = None,
        yield_single_examples: bool = True,
        num_samples: int | None = None,
        use_cs: bool = False,
    ) -> Iterator[Any]:
        """Yields predictions in the structure that model_fn gave them."""
        left = _limit("num_samples", num_samples)
        opened = self._open(input_fn, ModeKeys.PREDICT, checkpoint_path, hooks, use_cs)
        with opened as (session, batches):
            structure = _chosen(session.spec.predictions, predict_keys)
            for batch in batches:
                found = with_leaves(structure, session.step(batch), "predictions")
                size = int(min(batch.size, left))
                if yield_single_examples or size < batch.size:
                    _require_row_per_sample(found, batch.size)
                if yield_single_examples:
                    yield from (_rows(found, row) for row in range(size))
                else:
                    yield found if size == batch.size else _rows(found, slice(size))
                left -= size
                if not left or session.stop_requested:
                    break
            session.close()

    @job_call()
    def export_artifact(
        self, export_dir: PathLike, input_fn: InputFn, checkpoint_path: PathLike | None = None
    ) -> Any:
        """Saves the predict step with its weights, for `waferc run` and `waferc.load`.

        Inputs and outputs take the keys of features and predictions, if those are dicts.
        """
        checkpoint = self._checkpoint(checkpoint_path) or self._trained()
        step = self._first_step(input_fn, ModeKeys.PREDICT)
        state = self._state(step, checkpoint)
        wafer = choose_wafer(self.config, self._cache)
        program = wafer.load(step, state, lambda name: name.partition("/")[2] or name)
        program.save(export_dir)
        return program

    def export_saved_model(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Error(
            "export_saved_model: waferc writes no SavedModel. Call export_artifact(folder, "
            "input_fn), or read the weights with get_variable_value."
        )

    def latest_checkpoint(self) -> str | None:
        checkpoint = checkpoints.newest(self._folder)
        return checkpoint and str(checkpoint.path)

    def eval_dir(self, name: str | None = None) -> str:
        return str(self._folder / (f"eval_{name}" if name else "eval"))

    def get_variable_names(self) -> list[str]:
        return sorted(self._trained().variables)

    def get_variable_value(self, name: str) -> np.ndarray:
        variables = self._trained().variables
        if name not in variables:
            raise Error(
                f"{self._folder}: no variable is named {name!r}. {suggestion(name, variables)}"
            )
        return variables[name]

    def _trained(self) -> Checkpoint:
        if checkpoint := checkpoints.newest(self._folder):
            return checkpoint
        raise Error(f"{self._folder}: it holds no checkpoint. Train the model first.")

    def _checkpoint(self, path: PathLike | None) -> Checkpoint | None:
        return checkpoints.locate(path) if path else checkpoints.newest(self._folder)

    def _capture(
        self, source: InputSource, mode: str, rules: UpdateRules, batch: Batch, first: bool = False
    ) -> Step:
        def model(features: Any, labels: Any) -> EstimatorSpec:
            rest = {"mode": mode, "params": self.params, "config": self.config}
            spec = call_model_fn(self.model_fn, features=features, labels=labels, **rest)
            return checked_spec(spec, mode)

        options = step_options(self.config, self.params, mode, batch.size, first)
        step = self._capturer.capture(model, batch, mode, rules, source.from_tensorflow)
        step.compile_options = options
        return step

    def _state(self, step: Step, checkpoint: Checkpoint | None) -> Arrays:
        return (
            restored_state(step, checkpoint) if checkpoint else fresh_state(step, self._warm_start)
        )

    def _first_step(
        self,
        input_fn: InputFn,
        mode: str,
        sparsifier: Sparsifier | None = None,
    ) -> Step:
        training = mode == ModeKeys.TRAIN
        rules = update_rules(self.config, self.params, sparsifier) if training else NO_RULES
        source = bound_input(self, input_fn, mode).source()
        batch = next(source.batches(Position(0, self.config.seed)))
        return self._capture(source, mode, rules, batch, first=True)

    @contextlib.contextmanager
    def _session(
        self,
        source: InputSource,
        batch: Batch,
        mode: str,
        checkpoint: Checkpoint | None,
        hooks: Sequence[Any],
        system: System,
        rules: UpdateRules = NO_RULES,
    ) -> Iterator[Session]:
        """Holds a remote system's wafer for as long as the session is in use."""
        capture = functools.partial(self._capture, source, mode, rules)
        step = capture(batch, first=True)
        if rules.sparsity:
            hooks = [MaskUpdates(rules.sparsity, step, self.config.seed), *hooks]
        try:
            state = self._state(step, checkpoint)
            session = Session(capture, step, state, system, hooks, fresh=checkpoint is None)
            if hasattr(session.runner, "report"):
                self.programs[mode] = session.runner
            if isinstance(system, RemoteWafer) and isinstance(source, WorkerInput):
                source.deliver_to(*system.open_inbox())
            yield session
        finally:
            if isinstance(system, RemoteWafer):
                system.close()

    @contextlib.contextmanager
    def _open(
        self,
        input_fn: InputFn,
        mode: str,
        checkpoint_path: PathLike | None,
        hooks: Sequence[Any] | None,
        use_cs: bool,
    ) -> Iterator[tuple[Session, Iterator[Batch]]]:
        hooks = _listed("hooks", hooks)
        checkpoint = self._checkpoint(checkpoint_path)
        if checkpoint is None and self._warm_start is None:
            log.warning(
                "%s holds no checkpoint, so the model has its initial weights", self._folder
            )
        system = choose_system(self.config, use_cs, self._cache)
        source = input_source(self, input_fn, mode)
        batches = source.batches(Position(0, self.config.seed))
        first = next(batches)
        with self._session(source, first, mode, checkpoint, hooks, system) as session:
            yield session, itertools.chain([first], batches)


def _limit(name: str, count: int | None) -> float:
    if count is None:
        return math.inf
    if not isinstance(count, numbers.Real) or count < 1 or count % 1:
        raise Error(f"{name}: {count!r} is no count. Give a whole number of 1 or more, or None.")
    return count


def _listed(name: str, given: Iterable[Any] | None) -> list[Any]:
    if given is not None and not isinstance(given, Iterable):
        remedy = "Write steps=N" if isinstance(given, numbers.Real) else f"Write {name}=[...]"
        raise Error(f"{name}: this {type(given).__name__} is no list. {remedy}.")
    return list(given or ())


def _chosen(predictions: Any, keys: Sequence[str] | str | None) -> Any:
    if keys is None:
        return predictions
    if not isinstance(predictions, Mapping):
        raise Error("predict_keys: the predictions are no dict. Leave predict_keys out.")
    keys = [keys] if isinstance(keys, str) else keys
    for key in keys:
        if key not in predictions:
            raise Error(f"predict_keys: {key!r} is not predicted. {suggestion(key, predictions)}")
    return {key: predictions[key] for key in keys}


def _rows(tree: Any, rows: int | slice) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)


def _require_row_per_sample(tree: Any, size: int) -> None:
    for array in jax.tree.leaves(tree):
        if array.shape[:1] != (size,):
            raise Error(
                f"predict: a prediction has shape {list(array.shape)} for a batch of {size}. Put "
                "the batch first, or pass yield_single_examples=False."
            )
