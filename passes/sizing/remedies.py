"""What a user can do about a model that does not fit. Nothing is offered that cannot help."""

from wafer_model.target import PRESETS, Target

LARGER, SMALLER = "a larger --target (`waferc sweep` finds the smallest)", "smaller layers"
LESS_INPUT = "a smaller batch or input"


def can_grow(target: Target, weight_bytes: int = 0) -> bool:
    """Whether the target is less than a whole wafer, and a wafer would hold those weights."""
    wafers = PRESETS.values()
    whole = any(target.width >= x.width and target.height >= x.height for x in wafers)
    return not whole and weight_bytes <= target.sram_bytes * max(x.usable_pes for x in wafers)


def remedy(choices: dict[str, bool]) -> str:
    """Those of `choices` that may help, and what always does."""
    offered = [choice for choice, may_help in choices.items() if may_help]
    return f"Use {', '.join([*offered, 'or ' * bool(offered) + SMALLER])}"
