"""What hooks may do to a step beyond fetching names. A framework with a graph allows more."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from wafer_model.errors import Error


class HookAccess:
    def building(self) -> AbstractContextManager[Any]:
        """What must be in force when a hook begins."""
        return nullcontext()

    def running(self, hook: Any) -> AbstractContextManager[Any]:
        """What must be in force at a hook's later calls."""
        return nullcontext()

    def session_for(self, hook: Any, session: Any) -> Any:
        return session

    def new_variables(self, state: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], set[str]]:
        """First values of the variables that `state` lacks, and which variables are not saved."""
        return {}, set()

    def set_up(self, session: Any, fresh: bool) -> None:
        """Runs the spec's scaffold."""

    def foreseen(self, hooks: Sequence[Any]) -> set[str]:
        """The tensors that the hooks are likely to fetch. Each later one costs a compile."""
        return set()

    def watched_for(self, fetches: Sequence[Any]) -> Iterable[str]:
        """The tensors that the step must give, for these fetches to be answered."""
        return ()

    def placeholders(self) -> dict[str, np.ndarray]:
        """Zeros for what a hook must feed, so that the step can be compiled before it does."""
        return {}

    def fed(self, feed_dicts: Sequence[Mapping[Any, Any]]) -> dict[str, np.ndarray]:
        """What the hooks feed to one step, by tensor name."""
        if feed_dicts:
            raise Error(
                "a hook gives a feed_dict, and a JAX step has no placeholders. Keep the value in a "
                "variable with trainable=False, and set it with session.assign."
            )
        return {}

    def owns(self, fetch: Any) -> bool:
        return False

    def run(
        self,
        fetches: Sequence[Any],
        session: Any,
        outputs: Mapping[str, Any] | None,
        feed_dict: Any,
    ) -> list[Any]:
        """Answers fetches that it `owns`: from a step's `outputs`, or else between steps."""
        return []
