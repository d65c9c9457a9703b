"""Keeps what XLA compiles for the fast engine, so that an artifact's next run starts sooner."""

import contextlib
import os
from pathlib import Path

_LEAST_SECONDS = 0.3


def keep_compiles() -> None:
    """The cache holds machine code, so it is the user's own and never a part of the artifact."""
    import jax

    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "waferc", "xla")
    if jax.config.values["jax_compilation_cache_dir"] is None and folder.is_absolute():
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
