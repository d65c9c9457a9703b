"""Whether a compile rolls its repeated blocks, and whether it recomputes."""

from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from passes.manager.stages import Runner
from passes.options import CompileOptions
from passes.partition.repeats.recompute import RecomputePass, saved_bytes
from passes.partition.repeats.roll import RollPass
from passes.pipeline import run_passes, with_plugins
from wafer_model.target import Target

# A model with a loop is one kernel, so a short recurrence is better left to a pipeline.
_LEAST_RECURRENCE = 16
# The rest of the memory is for the layer at work, and for the copies that tiling makes.
_SHARE_OF_FABRIC = 3
# A longer step would take minutes to refuse a second time.
_MOST_UNROLLED_OPS = 2000


def rolls_by_choice(module: ModuleOp, options: CompileOptions) -> bool:
    """Whether streamed layers are rolled though nobody asked. A loop holds a layer's gradient
    whole, so on a small fabric the layers may fit only as they came."""
    free = options.mode == "streaming" and options.roll == "auto" and options.recompute != "on"
    return free and len(module.ops) <= _MOST_UNROLLED_OPS and bool(RollPass().runs(module))


def with_loops(
    module: ModuleOp, target: Target, options: CompileOptions, runner: Runner
) -> ModuleOp:
    """`module` is left as it is. Replicas and host ops need a model without loops."""
    if options.least_replicas > 1 or any(isinstance(op, nn.HostOp) for op in module.ops):
        return module
    in_turn = options.mode == "streaming" or "on" in (options.roll, options.recompute)
    roll = RollPass() if in_turn else RollPass(_LEAST_RECURRENCE, layers=False)
    if options.roll != "off" and roll.runs(module):
        run_passes(with_plugins([roll]), module := module.clone(), runner)
    memory = target.free_bytes
    room = 0 if options.recompute == "on" else memory // _SHARE_OF_FABRIC
    if options.recompute != "off" and saved_bytes(module) > room:
        recompute = RecomputePass(options.mixed_format)
        run_passes(with_plugins([recompute]), module := module.clone(), runner)
    return module
