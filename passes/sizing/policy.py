"""What the tiler is told: its memory, its colors, and how sparingly to use the memory."""

from typing import Literal, NamedTuple

Dataflow = Literal["auto", "result", "activations", "weights"]


class MemoryPlan(NamedTuple):
    """The shares of a PE's memory that copies of weights may take, and of what is free an op's
    own buffers; and the cycles that a byte which outlasts its op is worth. Unless it is `roomy`,
    flows have no memory for second legs, or to run beside work."""

    weights: float
    buffers: float
    byte_price: float
    roomy: bool = True


MEMORY_PLANS = (
    MemoryPlan(0.5, 0.75, 0),
    MemoryPlan(0.15, 0.5, 0.5),
    MemoryPlan(0, 0.7, 30),
    MemoryPlan(0, 0.1, 1000),
    MemoryPlan(0, 0.1, 1000, False),
)
# Where dimensions have their places, a copy of a weight saves little.
TOKEN_MEMORY_PLANS = MEMORY_PLANS[2:4]


class Policy(NamedTuple):
    """`budget` is the bytes for code and buffers. If steps `overlap`, a stage receives first
    and sends last. In a stage that `saves_colors`, collectives are chains on whole lines.
    Code that does not fit may come `overlay` instructions at a time. A step that `decodes` is
    all short products, one after another.
    """

    budget: int
    overlap: bool
    dataflow: Dataflow = "auto"
    saves_colors: bool = False
    hides_flows: bool = True
    overlay: int = 0
    decodes: bool = False
