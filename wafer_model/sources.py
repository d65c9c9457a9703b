"""Names the code that made a cached result, so that an edited pass never meets its earlier ones."""

import functools
import hashlib
import importlib
from pathlib import Path


@functools.cache
def source_digest(*packages: str) -> str:
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(Path(importlib.import_module(package).__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
