"""What loss scaling and sparsity add to a training step, around any optimizer in any framework."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from estimator_api.capture.loss_scaling import LossScaling
from estimator_api.capture.steps import GLOBAL_STEP, Arrays, Variable
from estimator_api.sparse import Group, masks
from estimator_api.spec import ModeKeys
from wafer_model.errors import Error

Values = dict[str, Any]
_SCALE, _SKIPPED = "summary/loss_scale", "summary/skipped_step"
_UNSCALED = ContextVar("training without loss scaling", default=False)


@dataclass(frozen=True)
class UpdateRules:
    """`xp` is a module with NumPy's where, minimum, maximum, sum, isfinite and zeros_like."""

    scaling: LossScaling | None = None
    sparsity: Group | None = None
    # Whether the label -1 marks padding, for TensorFlow's cross-entropy.
    padded_labels: bool = False

    def __bool__(self) -> bool:
        return bool(self.scaling or self.sparsity)

    @contextmanager
    def in_force(self, mode: str) -> Iterator[None]:
        """Around a call of model_fn, for `require_scaling`."""
        token = _UNSCALED.set(mode == ModeKeys.TRAIN and self.scaling is None)
        try:
            yield
        finally:
            _UNSCALED.reset(token)

    def add_variables(self, variables: dict[str, Variable]) -> Arrays:
        """Adds the rules' own state to a model's variables, and gives its initial values."""
        state = self.scaling.initial_state() if self.scaling else {}
        if self.sparsity:
            state |= masks.initial_state(self.sparsity, variables)
        for name, value in state.items():
            if name in variables:
                raise Error(f"the estimator needs the variable name {name!r}. Rename yours.")
            variables[name] = Variable(value.shape, value.dtype, optimizer=True, added=True)
        return state

    @property
    def summaries(self) -> list[str]:
        """The outputs that `finish` gives."""
        return [] if not self.scaling else [_SCALE, _SKIPPED] if self.scaling.dynamic else [_SCALE]

    def own_writes(
        self, variables: Mapping[str, Variable], gradients: Sequence[tuple[str, Any]]
    ) -> list[str]:
        """The variables that `finish` writes beyond the optimizer's."""
        kept = dict.fromkeys(masks.gradient_name(name) for name, _ in gradients)
        scale = self.scaling.initial_state() if self.scaling else {}
        return [*(name for name in kept if name in variables), *scale]

    def finish(
        self,
        variables: Mapping[str, Variable],
        state: Mapping[str, Any],
        written: Mapping[str, Any],
        gradients: Sequence[tuple[str, Any]],
        xp: Any,
    ) -> tuple[Values, Values]:
        """The step's summaries and final writes, from the optimizer's and the dense gradients."""
        written, summaries = dict(written), {}
        for name in list(written):
            # Weight decay, momentum or noise could move an element whose gradient is zero.
            written[name] = masked(name, written[name], state, xp)
        dense: Values = {}
        for name, gradient in gradients:
            if (kept := masks.gradient_name(name)) in state:
                dense[kept] = dense[kept] + gradient if kept in dense else gradient
        written |= dense
        if self.scaling:
            summaries[_SCALE] = self.scaling.scale(state, xp)
        if self.scaling and self.scaling.dynamic:
            used = [masked(name, gradient, state, xp) for name, gradient in gradients]
            squares = [xp.sum(gradient * gradient) for gradient in used]
            finite = xp.isfinite(sum(squares[1:], squares[0]))
            for name, value in written.items():
                if not (name == GLOBAL_STEP or variables[name].random or variables[name].local):
                    written[name] = xp.where(finite, value, state[name])
            written |= self.scaling.next_state(state, finite, xp)
            summaries[_SKIPPED] = xp.where(finite, 0.0, 1.0)
        return summaries, written


NO_RULES = UpdateRules()


def require_scaling() -> None:
    """For an optimizer whose section asks for loss scaling, which the estimator must supply."""
    if _UNSCALED.get():
        raise Error(
            "optimizer: loss_scaling_factor is set, and the estimator does not scale. Keep the "
            "section in params['optimizer'], or move the key to CSRunConfig(loss_scaling=...)."
        )


def masked(name: str, value: Any, state: Mapping[str, Any], xp: Any) -> Any:
    """A weight or its gradient, exactly zero outside the weight's mask if it has one."""
    mask = state.get(masks.mask_name(name))
    return value if mask is None else xp.where(mask, value, xp.zeros_like(value))
