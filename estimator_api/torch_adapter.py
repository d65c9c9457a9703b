"""A PyTorch module inside a JAX model_fn."""

from typing import Any

import jax.numpy as jnp

from estimator_api.variables import (
    get_optional_variable,
    get_variable,
    next_random_key,
    set_variable,
)
from frontends.extras import require


def apply_torch(module: Any, *inputs: Any, training: bool = False, **keywords: Any) -> Any:
    """Calls a PyTorch module in a JAX model_fn. Its gradients are those of PyTorch's autograd.

    Parameters that require a gradient are trained; variables have their state_dict names.
    """
    require("torch")
    from frontends.jax.from_torch import TorchFunction
    from frontends.torch.tensors import held_array

    function, variables = TorchFunction(module, inputs, keywords, training), {}
    for held in function.variables:
        start = held_array(held.tensor)
        # Checkpoints of release 0.1.0 have neither scalars nor integers.
        is_old = start.ndim and jnp.issubdtype(start.dtype, jnp.floating)
        variables[held.name] = (get_variable if is_old else get_optional_variable)(
            held.name, initializer=start, trainable=held.tensor.requires_grad
        )
    result, changed = function(variables, next_random_key)
    for name, value in changed.items():
        set_variable(name, value)
    return result
