"""`tf.estimator.export`, as far as a model_fn uses it. Only a SavedModel would read these."""

from dataclasses import dataclass
from typing import Any


class ExportOutput:
    pass


@dataclass
class PredictOutput(ExportOutput):
    outputs: Any


@dataclass
class ClassificationOutput(ExportOutput):
    scores: Any = None
    classes: Any = None


@dataclass
class RegressionOutput(ExportOutput):
    value: Any
