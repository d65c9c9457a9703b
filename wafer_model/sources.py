"""Names the code that made a cached result, so that an edited pass never meets its earlier ones."""

import functools
import hashlib
from pathlib import Path
from types import ModuleType


@functools.cache
def source_digest(*packages: ModuleType) -> str:
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
