"""Loops, which unroll, and branches, which become selects."""

from dialects.diagnostics import limits
from frontends.stablehlo.elementwise import select
from frontends.stablehlo.reader import Op
from frontends.stablehlo.tensors import Context, Handler, Tensor, Unsupported


def _while(context: Context, op: Op, *operands: Tensor) -> list[Tensor]:
    condition, body = op.regions
    carried = list(operands)
    for _ in range(limits.MOST_LOOP_TURNS + 1):
        again = context.run(condition, carried)[0].number
        if again is None:
            raise Unsupported(
                "the number of turns of a while loop depends on data",
                "Give the loop a fixed count, as scan and fori_loop have",
            )
        if not again:
            return carried
        carried = context.run(body, carried)
    raise Unsupported(
        f"a loop takes more than the {limits.MOST_LOOP_TURNS} turns that can be unrolled",
        "Shorten the loop, or write it as ops on whole tensors",
    )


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
