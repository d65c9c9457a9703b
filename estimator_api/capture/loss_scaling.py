"""Loss scaling: its settings, and the rule that moves a dynamic scale, for any array library."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pydantic

from estimator_api.params import checked
from wafer_model.errors import Error
from wafer_model.spelling import closest, suggestion

SCOPE = "loss_scale"
SCALE, STEPS, OVERFLOWS = f"{SCOPE}/scale", f"{SCOPE}/steps", f"{SCOPE}/overflows"
_DYNAMIC = ("dynamic", "tf_dynamic")
# A scale and its reciprocal must both be normal float32 numbers.
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126
_Scale = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class LossScaling(pydantic.BaseModel):
    """The keys that the `optimizer` section has for it."""

    loss_scaling_factor: Any = 1.0
    initial_loss_scale: _Scale = 2.0**15
    min_loss_scale: _Scale = 2.0**-14
    max_loss_scale: _Scale = 2.0**15
    # The counts are float32, which makes this limit data too; they are exact up to 2**24.
    steps_per_increase: Annotated[int, pydantic.Field(gt=0, le=2**24)] = 2000
    overflow_tolerance: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.05

    @property
    def dynamic(self) -> bool:
        return self.loss_scaling_factor in _DYNAMIC

    def initial_state(self) -> dict[str, np.ndarray]:
        values = {SCALE: self.initial_loss_scale, STEPS: 0, OVERFLOWS: 0} if self.dynamic else {}
        return {name: np.array(value, np.float32) for name, value in values.items()}

    def scale(self, state: Mapping[str, Any], xp: Any) -> Any:
        """This step's scale. A checkpoint's may lie outside limits that have changed since."""
        return self._limited(state[SCALE], xp) if self.dynamic else self.loss_scaling_factor

    def next_state(self, state: Mapping[str, Any], finite: Any, xp: Any) -> dict[str, Any]:
        scale, steps = self.scale(state, xp), state[STEPS] + 1.0
        overflows = xp.where(finite, state[OVERFLOWS], state[OVERFLOWS] + 1.0)
        if self.loss_scaling_factor == "tf_dynamic":
            halve = ~finite
        else:
            halve = overflows / steps > self.overflow_tolerance
        changed = halve | (steps >= float(self.steps_per_increase))
        moved = self._limited(xp.where(halve, scale * 0.5, scale * 2.0), xp)
        return {
            SCALE: xp.where(changed, moved, scale),
            STEPS: xp.where(changed, 0.0, steps),
            OVERFLOWS: xp.where(changed, 0.0, overflows),
        }

    def _limited(self, scale: Any, xp: Any) -> Any:
        return xp.minimum(xp.maximum(scale, self.min_loss_scale), self.max_loss_scale)


def read_loss_scaling(setting: Any, place: str) -> LossScaling | None:
    """From a factor, or a mapping of the keys. A factor of 1 gives None."""
    if setting is None:
        return None
    keys = setting if isinstance(setting, Mapping) else {"loss_scaling_factor": setting}
    found = checked(LossScaling, keys, place)
    place = getattr(keys, "place", place)
    found.loss_scaling_factor = _factor(found.loss_scaling_factor, f"{place}: loss_scaling_factor")
    for key in ("loss_scaling_factor", "initial_loss_scale", "min_loss_scale", "max_loss_scale"):
        value = getattr(found, key)
        if value not in _DYNAMIC and not _SMALLEST <= value <= _LARGEST:
            raise Error(f"{place}: {key} is {value:g}. Give a number from 2**-126 to 2**126.")
    low, high = found.min_loss_scale, found.max_loss_scale
    if low > high:
        raise Error(f"{place}: min_loss_scale {low:g} is above max_loss_scale {high:g}. Swap them.")
    if "initial_loss_scale" not in found.model_fields_set:
        found.initial_loss_scale = min(max(found.initial_loss_scale, low), high)
    if not low <= found.initial_loss_scale <= high:
        raise Error(
            f"{place}: initial_loss_scale is {found.initial_loss_scale:g}. Keep it between "
            f"min_loss_scale ({low:g}) and max_loss_scale ({high:g}), or move those."
        )
    return None if found.loss_scaling_factor == 1 else found


def loss_scaling_of(optimizer: Any) -> LossScaling | None:
    """From an `optimizer` section. A key close to one of ours is kept, to be refused."""
    if not isinstance(optimizer, Mapping):
        return None
    ours = {key: x for key, x in optimizer.items() if closest(key, LossScaling.model_fields, 0.85)}
    return read_loss_scaling(ours, getattr(optimizer, "place", "optimizer"))


def _factor(value: Any, place: str) -> float | str:
    word = str(value).strip().lower()
    try:
        return word if word in _DYNAMIC else float(word)
    except ValueError:
        remedy = suggestion(word, _DYNAMIC, "Give a number, dynamic or tf_dynamic.")
        raise Error(f"{place}: {value!r} is unknown. {remedy}") from None
