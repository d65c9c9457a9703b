"""Turns the name scopes of JAX and TensorFlow into short layer names."""

import functools
import re

_MACHINERY = re.compile(
    r"(?:<[_<].*|while|body|cond|scan|branch_\d+_fun|closed_call|checkpoint|"
    r"rematted_computation|gradients(?:_\d+)?|gradient_tape|(?:Stateful)?PartitionedCall.*|"
    r".*_grad|.*->.*|)"
)


@functools.lru_cache(maxsize=4096)
def split_scope(scope: str) -> tuple[tuple[str, ...], str]:
    """The named scopes around an op, outermost first, and the op's own name."""
    # A jitted function becomes <name>; transformations such as jvp(...) leave what they wrap.
    marked = re.sub(r"jit\(([^()]*)\)", r"<\1>", scope.partition("@")[0])
    *scopes, own = re.sub(r"\w+\(|\)", "", marked).split("/")
    kept = [part for part in scopes if not _MACHINERY.fullmatch(part) and part[0] != "<"]
    return tuple(kept), "" if _MACHINERY.fullmatch(own) else own.strip("<>")
