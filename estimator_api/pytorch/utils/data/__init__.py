"""The loader of batches, and the executor that loops over them."""

from estimator_api.pytorch.utils.data.executor import DataExecutor
from estimator_api.pytorch.utils.data.loader import DataLoader, RestartableDataLoader

__all__ = ["DataExecutor", "DataLoader", "RestartableDataLoader"]
