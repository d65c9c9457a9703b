"""Functions that run on the host once a step's tensors have their values."""

import functools
from collections.abc import Callable
from typing import Any

from estimator_api.pytorch.context import backend_if_any
from wafer_model.errors import Error


def after_step(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Calls the function now; or in a trace, right after each run of the step."""
    if (backend := backend_if_any()) and backend.recording:
        backend.recording.calls.append((function, args, kwargs))
    else:
        function(*args, **kwargs)


def step_closure(closure: Callable[..., Any]) -> Callable[..., None]:
    """A call waits for the end of the executor's loop body. Pass tensors as arguments."""

    def queue(*args: Any, **kwargs: Any) -> None:
        if (backend := backend_if_any()) and backend.executors:
            backend.executors[-1].closures.append(functools.partial(closure, *args, **kwargs))
        else:
            closure(*args, **kwargs)

    return functools.wraps(closure)(lambda *args, **kwargs: after_step(queue, *args, **kwargs))


def checkpoint_closure(closure: Callable[..., Any]) -> Callable[..., None]:
    """A step closure that runs only on the executor's checkpoint steps."""

    def queue(*args: Any, **kwargs: Any) -> None:
        if not ((backend := backend_if_any()) and backend.executors):
            raise Error(
                f"{closure.__name__}: a checkpoint closure runs only in a DataExecutor's loop. "
                "Call it there, or call cstorch.save directly."
            )
        if (executor := backend.executors[-1]).is_checkpoint_step:
            executor.closures.append(functools.partial(closure, *args, **kwargs))

    return functools.wraps(closure)(lambda *args, **kwargs: after_step(queue, *args, **kwargs))
