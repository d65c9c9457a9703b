"""Gives waferc's dialects and passes to stock `xdsl-opt`, through the entry point xdsl.universe."""

from xdsl.universe import Universe

from dialects.text import DIALECTS
from passes.pipeline import OPTIONAL, PIPELINE

UNIVERSE = Universe(
    all_dialects={dialect.name: (lambda dialect=dialect: dialect) for dialect in DIALECTS},
    all_passes={step.name: (lambda step=step: type(step)) for step in (*PIPELINE, *OPTIONAL)},
)
