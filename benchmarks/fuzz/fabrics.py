"""Random fabrics, and the arithmetic that says whether one could hold a model at all."""

from typing import Any

from xdsl.dialects.builtin import ModuleOp

import waferc
from benchmarks.fuzz.cases import Dice
from dialects import nn
from passes.analysis.usable import largest_rectangles
from passes.partition.peak import peak_bytes
from wafer_model.target import WSE3

_SIDES = (1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 19, 24, 37)
_COLORS = (16, 16, 17, 20, 24, 24, 24, 32)
_TRIES = 200


def _any_fabric(dice: Dice) -> waferc.Target:
    width, height, unusable = dice.pick(_SIDES), dice.pick(_SIDES), []
    for _ in range(dice.between(1, 1 + width * height // 25) * dice.chance(0.35)):
        across, down = dice.between(1, min(width // 3, 4)), dice.between(1, min(height // 3, 4))
        x, y = dice.between(0, width - across), dice.between(0, height - down)
        unusable.append({"x": x, "y": y, "width": across, "height": down})
    fields = {
        "sram_bytes": dice.pick((5000, 9000, 20000, 49152, 49152)),
        "colors": dice.pick(_COLORS),
        "io_pitch": dice.pick((1, 2, 5, 16)),
    }
    if dice.chance():
        # Tiny memories and free start-ups spread even small tensors over many PEs.
        fields |= dict.fromkeys(("runtime_bytes", "loop_start_cycles", "issue_cycles"), 0)
        fields |= {"sram_bytes": dice.pick((600, 1500, 4000)), "instruction_bytes": 4}
    if dice.chance(0.35):
        fields |= WSE3.model_dump(exclude_defaults=True, exclude={"width", "height"})
    return waferc.Target.model_validate(
        {"width": width, "height": height, "unusable": unusable, **fields}
    )


def fabric_for(dice: Dice, simplified: ModuleOp, settings: dict[str, Any]) -> waferc.Target:
    """One with an I/O channel, whose largest rectangle has the bytes for an instruction an op on
    each PE, and for the most tensors that are alive at once. Weights that may stream are free."""
    ops, replicas = list(simplified.ops), settings.get("replicas")
    instructions = sum(isinstance(op, nn.ComputeOp) for op in ops)
    weights = sum(op.weight.spec.nbytes for op in ops if isinstance(op, nn.DataOp))
    copies = replicas if isinstance(replicas, int) else int(settings.get("mode") == "pipelined")
    data = peak_bytes(simplified) + (copies - 1) * weights
    for _ in range(_TRIES):
        target = _any_fabric(dice)
        if target.unusable_mask()[list(target.channel_rows)][:, [0, -1]].all():
            continue
        pes = max(width * height for width, height in largest_rectangles(target))
        code = instructions * target.instruction_bytes
        if target.runtime_bytes + code + data / pes <= target.sram_bytes:
            return target
    raise AssertionError(f"no fabric holds {instructions} ops and {data} bytes")
