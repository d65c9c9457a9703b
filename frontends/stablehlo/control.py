"""Loops, which stay loops or else unroll, and branches, which become selects."""

from dialects.diagnostics import limits
from dialects.nn import Value
from frontends.loops import MustUnroll, Turn, roll
from frontends.refusals import AlreadyReported, Unsupported
from frontends.stablehlo.elementwise import select
from frontends.stablehlo.reader import Op, Region
from frontends.stablehlo.tensors import Context, Handler, Tensor


def _while(context: Context, op: Op, *operands: Tensor) -> list[Tensor]:
    condition, body = op.regions

    def with_changes(changes: dict[int, Value]) -> list[Tensor]:
        return [Tensor.of(changes[at]) if at in changes else x for at, x in enumerate(operands)]

    def turn(changes: dict[int, Value]) -> Turn:
        given = with_changes(changes)
        try:
            results = context.run(body, given)
            (again,) = context.run(condition, results)
        except AlreadyReported:
            raise MustUnroll from None
        changed = [at for at, x in enumerate(results) if x is not given[at]]
        if any(given[at].high or results[at].high or operands[at].high for at in changed):
            raise MustUnroll
        return Turn({at: results[at].dense for at in changed}, again.compact)

    (entered,) = context.run(condition, operands)
    looped = roll(context.builder, entered.compact, lambda at: operands[at].dense, turn)
    return with_changes(looped.changes) if looped else _unrolled(context, op, *operands)


def _unrolled(context: Context, op: Op, *operands: Tensor) -> list[Tensor]:
    """Where data may end the loop early, every turn runs, and selects keep the last that counts."""
    condition, body = op.regions
    carried = results = list(operands)
    running: Tensor | None = None
    for _ in range(limits.MOST_LOOP_TURNS + 1):
        (again,) = context.run(condition, carried)
        if context.builder.follows_a_turn(again.compact):
            raise MustUnroll  # The loop around this one, whose turn says when this one ends.
        if again.number is None:
            if running is None and not _is_bounded(context, condition, carried):
                raise Unsupported(
                    "the number of turns of a while loop depends on data",
                    "Bound it with a counter, as in `(i < 100) & (error > limit)`",
                )
            both = running and context.builder.map("and", running.compact, again.compact)
            running = Tensor.of(both, ()) if both else again
        elif not again.number:
            return results
        carried = context.run(body, carried)
        results = _either(context, running, carried, results) if running else carried
    raise Unsupported(
        f"a loop takes more than the {limits.MOST_TURNS:,} turns that a PE counts, or must be "
        f"unrolled for more than {limits.MOST_LOOP_TURNS:,}",
        "Shorten the loop, or write it as ops on whole tensors",
    )


def _is_bounded(context: Context, condition: Region, carried: list[Tensor]) -> bool:
    """Whether a known integer, once it has gone far enough up or down, ends the loop by itself."""
    for at, x in enumerate(carried):
        for far in (2**30, -(2**30)) if x.dtype == "int32" and x.number is not None else ():
            moved = Tensor.of(context.builder.scalar(far, x.dtype), x.shape)
            if (
                context.run(condition, [*carried[:at], moved, *carried[at + 1 :]])[0].number
                is False
            ):
                return True
    return False


def _if(context: Context, op: Op, condition: Tensor) -> list[Tensor]:
    if condition.number is not None:
        return context.run(op.regions[0 if condition.number else 1], [])
    taken, otherwise = (context.run(branch, []) for branch in op.regions)
    return _either(context, condition, taken, otherwise)


def _case(context: Context, op: Op, index: Tensor) -> list[Tensor]:
    if index.number is not None:
        return context.run(
            op.regions[index.number if 0 <= index.number < len(op.regions) else -1], []
        )
    results = context.run(op.regions[-1], [])
    for number, branch in enumerate(op.regions[:-1]):
        chosen = Tensor.of(context.builder.map("eq", index.compact, number))
        results = _either(context, chosen, context.run(branch, []), results)
    return results


def _either(
    context: Context, condition: Tensor, taken: list[Tensor], otherwise: list[Tensor]
) -> list[Tensor]:
    return [x if x is y else select(context, condition, x, y) for x, y in zip(taken, otherwise)]


HANDLERS: dict[str, Handler] = {"while": _while, "if": _if, "case": _case}
