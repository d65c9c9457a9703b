"""Weight sparsity. The step applies the masks, and the host chooses them between steps."""

import fnmatch
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from estimator_api.loop.messages import log
from estimator_api.pytorch.closures import after_step
from estimator_api.pytorch.context import current_backend
from estimator_api.sparse.schedules import (
    Constant,
    build,
    make_hyperparam_schedule,
    make_update_schedule,
)
from frontends.torch.slots import joined
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word

Filter = Callable[[str, Tensor], bool]
_DENSE = ("embedding", "norm", "lm_head", "pe_helper")


def default_sparse_param_filter(name: str, param: Tensor) -> bool:
    return param.dim() > 1 and not any(word in name.lower() for word in _DENSE)


def _share_of(count: int, fraction: float) -> int:
    """Rounded down, but not for a product that misses a whole number only by rounding."""
    return math.floor(count * min(max(fraction, 0), 1) + 1e-6)


def _largest(scores: Tensor, count: int) -> Tensor:
    mask = torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device)
    return mask.index_fill(0, scores.flatten().topk(count).indices, True).reshape(scores.shape)


def _top_share(scores: Tensor, sparsity: float) -> Tensor:
    return _largest(scores, _share_of(scores.numel(), 1 - sparsity))


_INIT_METHODS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "random": lambda p, sparsity: _top_share(torch.rand_like(p), sparsity),
    "topk": lambda p, sparsity: _top_share(p.abs(), sparsity),
    "from_zeros": lambda p, sparsity: p != 0,
}


@dataclass(eq=False)
class _Masked:
    name: str
    param: Tensor
    mask: Tensor
    # False until the mask is chosen, or loaded with the model.
    ready: bool = False


class SparsityAlgorithm(ABC):
    """Give it to `model.apply` and to `optimizer.apply`, after compiling the model."""

    def __init__(self) -> None:
        self.sparse_params: dict[str, _Masked] = {}

    @abstractmethod
    def algorithm_for(self, name: str, param: Tensor) -> "_Masking | None": ...

    @abstractmethod
    def _parts(self) -> "list[_Masking]": ...

    @property
    def num_sparse_params(self) -> int:
        return sum(len(part.sparse_params) for part in self._parts())

    def apply(self, target: Any) -> None:
        target.apply(self) if hasattr(target, "modules") else self(target)

    def __call__(self, target: Any) -> None:
        """`Module.apply` calls this with each submodule in turn."""
        backend = current_backend()
        if self not in backend.sparsities:
            backend.sparsities.append(self)
        if isinstance(target, torch.optim.Optimizer):
            for part in self._parts():
                part.follow(target)
            return
        owners = (x for model in backend.models for x in model.named_modules())
        path = next((path for path, module in owners if module is target), None)
        if path is None:
            raise Error("sparsity: this module is not compiled. Call cstorch.compile first.")
        taken = {id(x.param) for part in self._parts() for x in part.sparse_params.values()}
        for key, param in target.named_parameters(recurse=False):
            name = joined(path, key)
            first = next(k for m in backend.models for k, x in m.named_parameters() if x is param)
            dense = id(param) in taken or name != first or getattr(param, "requires_dense", False)
            if not dense and (algorithm := self.algorithm_for(name, param)):
                algorithm.add(target, key, name, param)
        if not path and not self.num_sparse_params:
            log.warning("sparsity: param_filter leaves every weight dense")

    def initialize(self) -> None:
        """Chooses the first masks. It waits for the first step, as weights may be loaded first."""
        for part in self._parts():
            part.choose_first_masks()


class _Masking(SparsityAlgorithm, ABC):
    def __init__(self, sparsity: Any, init_method: str = "random") -> None:
        super().__init__()
        self.sparsity = make_hyperparam_schedule(sparsity, "sparsity")
        if not 0 <= (first := self.sparsity(0)) < 1:
            raise Error(f"sparsity is {first:g}. Give a fraction from 0 to below 1.")
        self._first_mask = chosen_word(init_method, _INIT_METHODS, "init_method")
        self._optimizer: Any = None
        self._pruned = False

    def algorithm_for(self, name: str, param: Tensor) -> "_Masking | None":
        return self

    def _parts(self) -> "list[_Masking]":
        return [self]

    def add(self, module: torch.nn.Module, key: str, name: str, param: Tensor) -> None:
        if name in self.sparse_params:
            raise Error(f"sparsity: two models have a weight {name}. Configure one for each model.")
        module.register_buffer(f"{key}_mask", mask := torch.ones_like(param, dtype=torch.bool))
        masked = self.sparse_params[name] = _Masked(name, param, mask)
        if param.requires_grad:
            param.register_hook(functools.partial(self._masked_gradient, masked))

        def on_load(_: Any, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
            masked.ready |= f"{prefix}{key}_mask" in state
            self._pruned = False

        module.register_load_state_dict_pre_hook(on_load)
        self._pruned = False

    def _masked_gradient(self, masked: _Masked, gradient: Tensor) -> Tensor:
        return torch.where(masked.mask, gradient, 0)

    def _starts_sparse(self) -> bool:
        return True

    @torch.no_grad()
    def choose_first_masks(self) -> None:
        for masked in () if self._pruned else self.sparse_params.values():
            if not masked.ready and self._starts_sparse():
                masked.mask.copy_(self._first_mask(masked.param, self.sparsity(0)))
            masked.ready = True
            masked.param.mul_(masked.mask)
        self._pruned = True

    def follow(self, optimizer: Any) -> None:
        if self._optimizer is None:
            self._optimizer = optimizer
            optimizer.register_step_post_hook(lambda *_: self._after_update())
        elif optimizer is not self._optimizer:
            raise Error("sparsity: it already follows another optimizer. Configure one for each.")

    @torch.no_grad()
    def _after_update(self) -> None:
        for masked in self.sparse_params.values():
            if masked.param.grad is not None:
                masked.param.mul_(masked.mask)

    def state_dict(self) -> Any:
        return {}

    def load_state_dict(self, state_dict: Any) -> None:
        """The masks are in the model's state."""


class Static(_Masking):
    """The first masks stay."""

    def __init__(self, sparsity: float, init_method: str = "random") -> None:
        super().__init__(sparsity, init_method)
        if not isinstance(self.sparsity, Constant):
            raise Error("sparsity is a schedule, and Static keeps one mask. Choose GMP.")


class DynamicSparsityAlgorithm(_Masking, ABC):
    """Weights are dense until the first step that `update` names."""

    def __init__(self, sparsity: Any, update: Any = None, init_method: str = "random") -> None:
        super().__init__(sparsity, init_method)
        self.update_schedule, self.step = make_update_schedule(update), 0
        # The updates so far, the first masks aside.
        self._updates = 0

    @abstractmethod
    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor: ...

    def _starts_sparse(self) -> bool:
        return self.update_schedule(0)

    def add(self, module: torch.nn.Module, key: str, name: str, param: Tensor) -> None:
        super().add(module, key, name, param)
        current_backend().varying.add(self.sparse_params[name].mask)

    def _after_update(self) -> None:
        super()._after_update()
        trained = [name for name, x in self.sparse_params.items() if x.param.grad is not None]
        applied = getattr(self._optimizer, "applied", torch.tensor(True))
        after_step(self._advance, trained, applied.clone())

    @torch.no_grad()
    def _advance(self, names: list[str], applied: Tensor) -> None:
        self.step += int(applied)
        if not (applied and self.update_schedule(self.step)):
            return
        sparsity = self.sparsity(self.step, self._updates + self._starts_sparse())
        for masked in map(self.sparse_params.__getitem__, names):
            new = self.update_mask(masked.param, masked.mask, sparsity)
            # An element that regrows must not inherit the momentum of its earlier life.
            for slot in (masked.param, *self._optimizer.state.get(masked.param, {}).values()):
                if torch.is_tensor(slot) and slot.shape == new.shape:
                    slot.mul_(new & masked.mask)
            masked.mask.copy_(new)
        self._updates += 1

    def state_dict(self) -> Any:
        return {"step": torch.tensor(self.step)}

    def load_state_dict(self, state_dict: Any) -> None:
        self.step = int(state_dict["step"])
        self._updates = sum(map(self.update_schedule, range(1, self.step + 1)))


class GMP(DynamicSparsityAlgorithm):
    """Gradual magnitude pruning: each update keeps the largest elements."""

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        return _top_share(p.abs(), sparsity)


class SET(DynamicSparsityAlgorithm):
    """Sparse evolutionary training: drops the smallest elements, and regrows at random."""

    def __init__(
        self, sparsity: Any, update: Any = None, init_method: str = "random",
        drop_fraction: Any = 0.3,
    ) -> None:  # fmt: skip
        super().__init__(sparsity, update, init_method)
        self.drop_fraction = make_hyperparam_schedule(drop_fraction, "drop_fraction")

    def _regrow_score(self, p: Tensor) -> Tensor:
        return torch.rand_like(p)

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        wanted = _share_of(p.numel(), 1 - sparsity)
        staying = _share_of(int(mask.sum()), 1 - self.drop_fraction(self.step, self._updates))
        kept = _largest(p.abs(), staying)
        return kept | _largest(
            self._regrow_score(p).masked_fill(kept, -1), max(wanted - staying, 0)
        )


class RigL(SET):
    """Drops the smallest elements, and regrows those with the largest gradient."""

    @functools.cached_property
    def _gradients(self) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """For each weight: its gradient before masking, and whether an update has used that."""
        return {}

    def add(self, module: torch.nn.Module, key: str, name: str, param: Tensor) -> None:
        super().add(module, key, name, param)
        self._gradients[param] = torch.zeros_like(param), torch.tensor(False, device=param.device)

    def _masked_gradient(self, masked: _Masked, gradient: Tensor) -> Tensor:
        total, used = self._gradients[masked.param]
        total.masked_fill_(used, 0).add_(gradient)
        used.fill_(False)
        return super()._masked_gradient(masked, gradient)

    def _after_update(self) -> None:
        for _, used in self._gradients.values():
            used.fill_(True)
        super()._after_update()

    def _regrow_score(self, p: Tensor) -> Tensor:
        return self._gradients[p][0].abs()


def _matching(patterns: Any) -> Filter:
    listed = [patterns] if isinstance(patterns, str) else list(patterns)
    return lambda name, _: any(fnmatch.fnmatchcase(name, pattern) for pattern in listed)


class Group(SparsityAlgorithm):
    """Algorithms for different weights. Of those whose filters take a weight, the first has it."""

    def __init__(self, groups: Mapping[Any, _Masking] | None = None) -> None:
        super().__init__()
        self._groups: list[tuple[Filter, _Masking]] = []
        for filter, algorithm in (groups or {}).items():
            self.add(filter, algorithm)

    def add(self, filter: Any, algorithm: _Masking) -> None:
        """`filter` is a function of a name and a parameter, or shell patterns of names."""
        takes: Any = filter if callable(filter) else _matching(filter)
        self._groups.append((takes, algorithm))

    def __getitem__(self, index: int) -> _Masking:
        return self._groups[index][1]

    def algorithm_for(self, name: str, param: Tensor) -> _Masking | None:
        return next((algorithm for takes, algorithm in self._groups if takes(name, param)), None)

    def _parts(self) -> list[_Masking]:
        return list(dict.fromkeys(algorithm for _, algorithm in self._groups))

    def state_dict(self) -> list[Any]:
        return [algorithm.state_dict() for _, algorithm in self._groups]

    def load_state_dict(self, state_dict: Any) -> None:
        states = [state_dict] if isinstance(state_dict, Mapping) else state_dict
        if len(states) != len(self._groups):
            raise Error("sparsity: the saved state has other groups. Use the same configuration.")
        for (_, algorithm), state in zip(self._groups, states):
            algorithm.load_state_dict(state)


_ALGORITHMS = {kind.__name__: kind for kind in (Static, GMP, SET, RigL)}


def configure(config: Any) -> Group:
    """From a sparsity, a dict with an `algorithm` and its arguments, or a list of those."""
    group = Group()
    for part in config if isinstance(config, list | tuple) else [config]:
        keys = dict(part) if isinstance(part, Mapping) else {"sparsity": part}
        kind = chosen_word(keys.pop("algorithm", "static"), _ALGORITHMS, "sparsity: algorithm")
        chosen = keys.pop("param_filter", None) or default_sparse_param_filter
        if "schedule" in keys:
            keys["sparsity"] = keys.pop("schedule")
        group.add(chosen, build(kind, keys, "sparsity"))
    return group
