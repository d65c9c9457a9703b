"""The table of ONNX ops that `waferc ops` prints and docs/using/ops.md holds."""

from collections import defaultdict

from onnx import defs

from frontends.onnx import contrib
from frontends.onnx.definition import Definition
from frontends.onnx.functions import has_body
from frontends.onnx.ops import DEFINITIONS, FAMILIES
from frontends.onnx.schemas import NEWEST_OPSET, OLDEST_OPSET

# Their bodies call an op that only the host can run.
_BODY_NEEDS_HOST = frozenset({"Bernoulli"})


def support_table() -> str:
    """Markdown, made from the importer's own definitions."""
    newest = {
        schema.name: schema
        for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version)
        if not schema.domain
    }
    others = sorted(set(newest) - set(DEFINITIONS))
    expanded = [name for name in others if has_body(newest[name]) and name not in _BODY_NEEDS_HOST]
    lines = [
        "# ONNX ops",
        "",
        f"{len(DEFINITIONS) + len(expanded)} of the {len(newest)} ops of ONNX's default domain run "
        f"on the wafer, in opsets {OLDEST_OPSET} to {NEWEST_OPSET}.",
        "A constant input must be an initializer, or follow from initializers and shapes.",
        "`waferc ops` prints this page.",
        "",
        "| Family | Ops | Constant inputs | Limits |",
        "|---|---|---|---|",
    ]
    for family in FAMILIES:
        rows: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, definition in sorted(family.ops.items()):
            rows[_constant_inputs(definition, newest[name]), definition.note].append(name)
        for (constants, note), names in sorted(rows.items(), key=lambda row: any(row[0])):
            lines.append(f"| {family.name} | {', '.join(names)} | {constants} | {note} |")
    lines += [
        f"| ONNX's function bodies | {', '.join(expanded)} |  | those of the ops in the body |",
        "",
        "## onnxruntime's ops",
        "",
        f"These ops of `{contrib.DOMAIN}` run too, and so do SimplifiedLayerNormalization and",
        "LayerNormalization in any opset of the default domain.",
        "",
        "| Family | Ops | Limits |",
        "|---|---|---|",
        *_contrib_rows(),
        "",
        "## Ops that do not run on the wafer",
        "",
        "These, and the ops of `ai.onnx.ml`, are folded if their inputs are constant. Otherwise",
        "they need `--allow-host`, and results of static shape that are not strings.",
        "",
        ", ".join(name for name in others if name not in expanded),
    ]
    return "\n".join(lines)


def _contrib_rows() -> list[str]:
    rows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for family in contrib.FAMILIES:
        for name, definition in sorted(family.ops.items()):
            rows[family.name, definition.note].append(name)
    return [f"| {family} | {', '.join(names)} | {note} |" for (family, note), names in rows.items()]


def _constant_inputs(definition: Definition, schema: defs.OpSchema) -> str:
    return ", ".join(schema.inputs[index].name for index in definition.constant_inputs)
