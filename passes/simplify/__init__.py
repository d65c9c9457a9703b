"""Passes from nn to simpler nn.

Floats are data: no pass looks at a float constant's value, so the result's structure, which keys
the compile cache, stays the same when a weight or a learning rate changes.
"""

from xdsl.passes import ModulePass

from passes.simplify.broadcasts import SinkBroadcasts
from passes.simplify.cleanup import FoldConstants, RemoveDeadCode, ShareSubexpressions
from passes.simplify.contractions import FoldViewsIntoContractions
from passes.simplify.factoring import FactorAxes
from passes.simplify.layouts import ChooseLayouts
from passes.simplify.random_bits import FuseRandomBits
from passes.simplify.rotations import SwapHalves
from passes.simplify.scales import FoldScales
from passes.simplify.siblings import FuseSiblings
from passes.simplify.views import MergeViews

SIMPLIFY: tuple[ModulePass, ...] = (
    RemoveDeadCode(),
    FoldConstants(),
    SinkBroadcasts(),
    MergeViews(),
    FoldViewsIntoContractions(),
    ChooseLayouts(),
    FoldViewsIntoContractions(),
    ShareSubexpressions(),
    FuseRandomBits(),
    FoldScales(),
)
# For a simplified step that decodes a token, whose time goes into collectives and flows.
DECODING: tuple[ModulePass, ...] = (
    SwapHalves(),
    FactorAxes(),
    RemoveDeadCode(),
    ShareSubexpressions(),
    FuseSiblings(),
    FactorAxes(),
    RemoveDeadCode(),
)
