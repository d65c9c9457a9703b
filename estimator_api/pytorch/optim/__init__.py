"""Optimizers whose state exists from the start, and schedules that the step itself computes."""

from estimator_api.pytorch.optim import lr_scheduler
from estimator_api.pytorch.optim.adam import Adam, Adamax, AdamW, Lamb, NAdam, RAdam
from estimator_api.pytorch.optim.adaptive import Adadelta, Adafactor, Adagrad, RMSprop, Rprop
from estimator_api.pytorch.optim.optimizer import Optimizer
from estimator_api.pytorch.optim.sgd import ASGD, SGD, Lion, Muon

__all__ = [
    "ASGD", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Lamb", "Lion",
    "Muon", "NAdam", "Optimizer", "RAdam", "RMSprop", "Rprop", "lr_scheduler",
]  # fmt: skip
