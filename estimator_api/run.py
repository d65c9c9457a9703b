"""A run script in one call: flags, params.yaml, every mode, progress and results."""

import contextlib
import io
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from estimator_api.cluster.roles import feed_if_worker
from estimator_api.estimator import CerebrasEstimator, InputFn
from estimator_api.hooks import SessionRunContext, SessionRunHook, SessionRunValues
from estimator_api.loop.messages import TerminalHandler, describe_evaluation, log, results_log
from estimator_api.params import plain
from estimator_api.settings.run_options import RunOptions, read_options
from estimator_api.spec import EstimatorSpec, ModeKeys
from estimator_api.storage import checkpoints
from frontends.trees import named_leaves
from wafer_model.errors import Error
from wafer_model.files import write_atomically


def main(
    model_fn: Callable[..., EstimatorSpec],
    train_input_fn: InputFn | None = None,
    eval_input_fn: InputFn | None = None,
    predict_input_fn: InputFn | None = None,
    *,
    default_params: str | os.PathLike[str] | None = None,
    arguments: Sequence[str] | None = None,
) -> CerebrasEstimator:
    """Does what the command line asks. A user's mistake exits with a short message.

    `default_params` is by default configs/params.yaml beside the script.
    """
    beside_script = Path(sys.argv[0]).parent / "configs" / "params.yaml"
    inputs = {
        ModeKeys.TRAIN: train_input_fn,
        ModeKeys.EVAL: eval_input_fn,
        ModeKeys.PREDICT: predict_input_fn or eval_input_fn,
    }
    try:
        with _logging_to_terminal():
            options, params = read_options(arguments, Path(default_params or beside_script))
            estimator = CerebrasEstimator(
                model_fn,
                compile_dir=options.compile_dir,
                config=options.config(),
                params=params,
                warm_start_from=options.checkpoint_path,
            )
            feed_if_worker(estimator, inputs)
            _Run(estimator, options, inputs).run()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(getattr(error, "status", 1)) from None
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        raise SystemExit(130) from None
    return estimator


@dataclass
class _Run:
    estimator: CerebrasEstimator
    options: RunOptions
    inputs: Mapping[str, InputFn | None]

    def run(self) -> None:
        options = self.options
        modes = {
            "train": [ModeKeys.TRAIN],
            "train_and_eval": [ModeKeys.TRAIN, ModeKeys.EVAL],
            "predict": [ModeKeys.PREDICT],
        }.get(options.mode, [ModeKeys.EVAL])
        input_fns = [self._input(mode) for mode in modes]
        if options.validate_only or options.compile_only:
            for mode, input_fn in zip(modes, input_fns):
                result = self.estimator.compile(
                    input_fn, options.validate_only, mode, no_weights=True
                )
                print(result if options.validate_only else result.report_text)
            return
        if ModeKeys.TRAIN in modes:
            self._train()
        if options.mode == "predict":
            self._predict()
        elif ModeKeys.EVAL in modes:
            for path in self._checkpoints_to_evaluate():
                self._evaluate(path)

    @property
    def _folder(self) -> Path:
        return Path(self.estimator.model_dir)

    def _input(self, mode: str) -> InputFn:
        if (input_fn := self.inputs[mode]) is None:
            raise Error(f"mode {self.options.mode}: the script gives main no input_fn for {mode}.")
        return input_fn

    def _keep_params(self, folder: Path) -> None:
        text = yaml.safe_dump(plain(self.estimator.params), sort_keys=False)
        write_atomically(folder / "params.yaml", text.encode())

    def _train(self) -> None:
        options = self.options
        with _Progress("train", options.steps, options.max_steps) as progress:
            self.estimator.train(
                self._input(ModeKeys.TRAIN),
                [progress, _OnStart(lambda: self._keep_params(self._folder))],
                options.steps,
                options.max_steps,
            )
        if program := self.estimator.programs.get(ModeKeys.TRAIN):
            print(program.report_text)

    def _checkpoints_to_evaluate(self) -> Sequence[Any]:
        if self.options.mode == "train_and_eval":
            return [None]
        paths = checkpoints.paths_in(self._folder)
        if not paths and (self.options.mode == "eval_all" or not self.options.checkpoint_path):
            raise Error(
                f"{self._folder}: it holds no checkpoint. Train first, or give --model_dir or "
                "--checkpoint_path."
            )
        return paths if self.options.mode == "eval_all" else [self.options.checkpoint_path]

    def _evaluate(self, path: Any) -> None:
        steps = self.options.eval_steps
        try:
            with _Progress("eval", steps) as progress:
                results = self.estimator.evaluate(
                    self._input(ModeKeys.EVAL), steps, [progress], path, use_cs=True
                )
        except checkpoints.DamagedCheckpoint as error:
            if self.options.mode != "eval_all":
                raise
            log.warning("%s", error)
            return
        self._keep_params(Path(self.estimator.eval_dir()))
        print(describe_evaluation(results.pop("global_step"), results))

    def _predict(self) -> None:
        (path,) = self._checkpoints_to_evaluate()
        checkpoint = checkpoints.locate(path or self._folder)
        with _Progress("predict", self.options.eval_steps) as progress:
            batches = self.estimator.predict(
                self._input(ModeKeys.PREDICT),
                hooks=[progress],
                checkpoint_path=checkpoint.path,
                yield_single_examples=False,
                use_cs=True,
            )
            found = [
                named_leaves(batch, "" if isinstance(batch, Mapping) else "predictions")
                for batch in itertools.islice(batches, self.options.eval_steps)
            ]
        try:
            joined: dict[str, Any] = {
                name: np.concatenate([np.atleast_1d(batch[name]) for batch in found])
                for name in found[0]
            }
        except ValueError:
            raise Error("predict: the batches' results differ in shape. Pad the input.") from None
        contents = io.BytesIO()
        np.savez(contents, **joined)
        output = self._folder / "predict" / f"predictions_{checkpoint.step}.npz"
        write_atomically(output, contents.getvalue())
        self._keep_params(output.parent)
        print(f"Wrote {len(next(iter(joined.values())))} predictions to {output}")


class _OnStart(SessionRunHook):
    """Acts once the model has compiled, so that a refused run changes no file."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._action()


class _Progress(SessionRunHook):
    """A progress bar on a terminal. It counts `steps`, or up to `last_step`."""

    def __init__(self, title: str, steps: int | None, last_step: int | None = None) -> None:
        console = Console(stderr=True)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        self._bar = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task(f"{title}: compiling", total=None)
        self._title, self._steps, self._last_step = title, steps, last_step

    def __enter__(self) -> "_Progress":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def after_create_session(self, session: Any, coord: Any) -> None:
        done = session.global_step if self._last_step else 0
        total = self._last_step or self._steps
        self._bar.reset(self._task, total=total, completed=done, description=self._title)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self._bar.advance(self._task)


@contextlib.contextmanager
def _logging_to_terminal() -> Iterator[None]:
    handler, level, propagate = TerminalHandler(), log.level, log.propagate
    handler.addFilter(lambda record: record.name != results_log.name)  # Those go to stdout.
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
