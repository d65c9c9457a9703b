"""Weight sparsity, for `train(sparsifier=...)` and the `sparsity` section of params.yaml."""

from estimator_api.sparse.algorithms import (
    GMP,
    SET,
    Group,
    MaskedWeight,
    RigL,
    SparsityAlgorithm,
    Static,
    configure,
)
from estimator_api.sparse.filters import default_filter
from estimator_api.sparse.schedules import (
    Constant,
    Cosine,
    Cycling,
    Exp,
    FreqSchedule,
    HyperParameterSchedule,
    Lambda,
    Linear,
    ListSchedule,
    Power,
    UpdateSchedule,
    make_hyperparam_schedule,
    make_update_schedule,
)

__all__ = [
    "GMP", "SET", "Constant", "Cosine", "Cycling", "Exp", "FreqSchedule", "Group",
    "HyperParameterSchedule", "Lambda", "Linear", "ListSchedule", "MaskedWeight", "Power", "RigL",
    "SparsityAlgorithm", "Static", "UpdateSchedule", "configure", "default_filter",
    "make_hyperparam_schedule", "make_update_schedule",
]  # fmt: skip
