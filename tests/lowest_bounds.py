"""Prints pip constraints that pin packages to the lowest versions that pyproject.toml allows.

With no argument these are waferc's own dependencies; with `a,b`, those of these extras.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [name for listed in sys.argv[1:] for name in listed.split(",")]
groups = [project["optional-dependencies"][name] for name in extras] or [project["dependencies"]]
for requirement in (x for group in groups for x in group):
    if bound := re.match(r"([\w.-]+)>=([\w.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
