"""A user's script whose samples carry their own numbers. Usage: SCENARIO CS_IP [STEPS]

Each task notes its process in TASK.pid, and the chief notes each step's samples in used.txt.
"""

import collections
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import optax

from estimator_api import (
    CerebrasEstimator,
    CSRunConfig,
    Error,
    EstimatorSpec,
    ModeKeys,
    SessionRunArgs,
    SessionRunHook,
    get_variable,
    is_chief,
    metrics,
    summary_scalar,
)

BATCH, SAMPLES = 4, 100
TASK = os.environ.get("CSRUN_TASK") or os.environ.get("SLURM_PROCID", "0")
Features = collections.namedtuple("Features", ["number", "more"])


def model_fn(features, labels, mode, params):
    guess = features.more["x"] @ get_variable("w", (2, 1))
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"number": features.number + 0 * guess[:, 0]})
    for row in range(len(labels)):
        summary_scalar(f"sample{row}", features.number[row].astype("float32"))
    loss = ((guess[:, 0] - labels) ** 2).mean()
    mean = metrics.mean(features.number.astype("float32"))
    return EstimatorSpec(mode, loss=loss, train_op=optax.sgd(0.01), eval_metric_ops={"mean": mean})


def batches_of(numbers):
    for start in range(0, len(numbers), BATCH):
        chosen = numbers[start : start + BATCH]
        x = np.stack([np.sin(chosen), np.cos(chosen)], 1)
        yield Features(chosen, {"x": x}), x.sum(1)


def one_epoch(input_context):
    """Shards of 36, 32 and 32 samples, read at uneven speeds."""
    order = np.random.default_rng(input_context.seed).permutation(SAMPLES).reshape(-1, BATCH)
    for batch in batches_of(order[input_context.index :: input_context.count].ravel()):
        time.sleep(np.random.default_rng().random() / 100)
        yield batch


def in_blocks(input_context):
    return batches_of(np.array_split(np.arange(50), input_context.count)[input_context.index])


def unsharded():
    return batches_of(np.random.permutation(SAMPLES))


def unseeded():
    return batches_of(np.random.default_rng().permutation(SAMPLES))


def counting(input_context):
    for batch in range(input_context.index, 10**6, input_context.count):
        yield from batches_of(batch * BATCH + np.arange(BATCH))


def failing(input_context):
    yield from batches_of(np.arange(BATCH) + input_context.index)
    if input_context.index == 1:
        raise OSError("the disk is gone")


class NoteSamples(SessionRunHook):
    def __init__(self, pause=0.0):
        self.pause, self.seen = pause, []

    def before_run(self, run_context):
        return SessionRunArgs([f"sample{row}" for row in range(BATCH)])

    def after_run(self, run_context, run_values):
        self.seen += map(int, run_values.results)
        with open("used.txt", "a") as file:
            print(run_context.session.global_step, *map(int, run_values.results), file=file)
        time.sleep(self.pause)


def estimator(name):
    config = CSRunConfig(sys.argv[2], cs_config={"target": "12x12"}, save_checkpoints_steps=5)
    return CerebrasEstimator(model_fn, name, "compiles", config)


def samples_used(name, input_fn, **limits):
    hook = NoteSamples()
    estimator(name).train(input_fn, [hook], **limits)
    return hook.seen


def failure_of(name, input_fn):
    try:
        estimator(name).train(input_fn)
    except Error as error:
        return str(error)


def survey():
    found = {
        "sharded": samples_used("a", one_epoch),
        "resumed": samples_used("b", one_epoch, steps=7) + samples_used("b", one_epoch),
        "skipping": samples_used("c", unsharded),
        "skipping resumed": samples_used("d", unsharded, steps=8) + samples_used("d", unsharded),
        "unseeded": failure_of("e", unseeded),
        "failing": failure_of("f", failing),
        "evaluation": estimator("a").evaluate(one_epoch, use_cs=True),
    }
    Path(f"evaluation{TASK}.json").write_text(json.dumps(found["evaluation"]))
    predictions = estimator("a").predict(in_blocks, use_cs=True)
    found["predictions"] = [int(each["number"]) for each in predictions]
    found["without workers"] = samples_used("g", one_epoch)
    assert is_chief()
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    Path(f"{TASK}.pid").write_text(str(os.getpid()))
    try:
        if sys.argv[1] == "survey":
            survey()
        else:
            estimator("m").train(counting, [NoteSamples(0.01)], max_steps=int(sys.argv[3]))
    except Error as error:
        sys.exit(f"error: {error}")
