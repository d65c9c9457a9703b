"""The compile report for people."""

import textwrap
from collections import Counter
from typing import Any

from codegen.report.findings import (
    advice_note,
    bound_text,
    cycles_text,
    fullest_kernel,
    memory_text,
    step_parts,
)
from codegen.report.formatting import aligned, duration, percent, printable, rate
from codegen.report.system import system_text

_WIDTH = 100
_DECODING = {
    "tokens_per_second_per_user": ("Tokens/s per user", ""),
    "longest_context": ("Longest context", " tokens, {limit}"),
    "fewest_wafers": ("Fewest wafers", ""),
}
_CONTEXT_LIMITS = {
    "memory": "by an estimate of the memory",
    "positions": "which is all that the model has positions for",
}
_COLUMNS = (
    "kernel",
    "kind",
    "at",
    "size",
    "cycles",
    "compute",
    "own comms",
    "flows",
    "I/O",
    "bytes/PE",
)


def _table(kernels: list[dict[str, Any]], phases: int) -> list[str]:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for k in kernels:
        numbers = (k["cycles"], *k["cycles_by_part"].values(), k["bytes_per_pe"])
        place = (f"{k['phase']}: " if phases > 1 else "") + f"{k['x']},{k['y']}"
        size = f"{k['width']}x{k['height']}"
        rows.append((k["name"], k["kind"], place, size, *(f"{n:,}" for n in numbers)))
    return aligned(rows, left=(0, 1))


def configuration_text(report: dict[str, Any]) -> str:
    precision = f"mixed with {report['half']}" if report["half"] else report["precision"]
    precision += f" and 16-bit sums of {report['short_sums']}" if report.get("short_sums") else ""
    replicas = f", {report['replicas']} replicas" if report["replicas"] > 1 else ""
    replicas += f", {report['wafers']} wafers" if report.get("wafers", 1) > 1 else ""
    if report.get("micro_batch"):
        replicas += f", micro-batches of {report['micro_batch']}"
    replicas += ", layers recomputed" * (report.get("recompute") == "on")
    replicas += ", large tensors in chunks" * (report.get("chunk") == "on")
    if share := report.get("assumed_sparsity"):
        precision += f", {share * 100:g}% of the weights assumed zero"
    aim = ", planned for latency" * (report.get("objective") == "latency")
    return f"{report['mode']}, {precision}{replicas}{aim}"


def _streaming(report: dict[str, Any]) -> list[str]:
    text = (
        f"The weights stream from the host, because {printable(report['mode_reason'])}. The host "
        "keeps them and runs any optimizer."
    )
    return [*textwrap.wrap(text, _WIDTH), ""] if report["mode"] == "streaming" else []


def _bounds(report: dict[str, Any]) -> dict[str, str]:
    facts, routes = {}, report["routes"]
    if bound := bound_text(report):
        facts["Lower bound"] = bound
    if least := routes["manhattan_bound"]:
        facts["Route length"] = (
            f"{routes['length']:,} links, {routes['length'] / least:.2f}x "
            f"the Manhattan bound of {least:,}"
        )
    return facts


def _paragraph(text: str, first: str = "", rest: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
    )


def _breakdown(report: dict[str, Any]) -> list[str]:
    rows = [(part.label, part.cycles, percent(part.share)) for part in step_parts(report)]
    heading = "Where a step's cycles go, as a mean over all usable PEs:"
    return [heading, *(f"  {line}" for line in aligned(rows)), ""] if rows else []


def _advice(report: dict[str, Any]) -> list[str]:
    note = advice_note(report)
    if not report["advice"]:
        return [*_paragraph(f"Advice: {note}"), ""] if note else []
    lines = ["Advice:"]
    for number, advice in enumerate(report["advice"], 1):
        lines += _paragraph(f"{advice['action']}. {advice['text']}", f"  {number}. ", " " * 5)
    return [*lines, *_paragraph(note or "", "  ", "  "), ""]


def _first_token(report: dict[str, Any]) -> dict[str, str]:
    seconds = report.get("seconds_to_first_token")
    return {"Time to first token": duration(seconds)} if seconds else {}


def _plan(report: dict[str, Any]) -> dict[str, str]:
    if "tokens_per_second" not in report:
        return {}
    parts = kernel["bytes_by_part"] if (kernel := fullest_kernel(report)) else {}
    limit = _CONTEXT_LIMITS.get(report.get("context_limit", ""))
    roles = report.get("stored_bytes", {}).items()
    stored = ", ".join(f"{size:,} {role.replace('_', ' ')}s" for role, size in roles)
    weights = "streamed" if report["mode"] == "streaming" else "resident"
    return {
        "Model": f"{printable(report['architecture'])}, {report['parameters']:,} parameters",
        "Verdict": f"It fits, with {weights} weights",
        "Step": f"{report['task']} on {report['batch']:,} x {report['sequence']:,} tokens",
        "Tokens/s": rate(report["tokens_per_second"]),
        **_first_token(report),
        **{
            label: f"{report[key]:,.0f}{unit.format(limit=limit)}"
            for key, (label, unit) in _DECODING.items()
            if report.get(key) is not None
        },
        "Bytes of a PE": ", ".join(
            f"{size:,} {part.replace('_', ' ')}" for part, size in parts.items() if size
        ),
        **({"Bytes in the store": stored} if stored else {}),
    }


def _state(report: dict[str, Any]) -> dict[str, str]:
    counts = Counter(report.get("state_roles", {}).values())
    held = ", ".join(f"{count:,} {role.replace('_', ' ')}" for role, count in counts.items())
    facts = {"State tensors": held} if held else {}
    if report.get("serial"):
        facts["Rate"] = "serial: each step feeds on the one before"
    return facts


def format_report(report: dict[str, Any]) -> str:
    if "fault" in report:
        return f"No estimate, because of a {printable(report['fault'])}\n"
    target = report["target"]
    active, pes = report["active_pes"], report["usable_pes"]
    latency, memory = report["first_step_cycles"], memory_text(report)
    facts = {
        **_plan(report),
        "Efficiency": f"{percent(report['efficiency'])} of the peak, with "
        f"{report['multiply_adds']:,} multiply-adds a step",
        "Samples/s": rate(report["samples_per_second"]),
        "Latency": f"{latency:,} cycles ({duration(latency / target['clock_hz'])}) until the first "
        f"step is out; the bound is {cycles_text(report['first_step_bound'])}",
        "Compute Samples/s": rate(report["compute_samples_per_second"]),
        "Transmission Samples/s": rate(report["transmission_samples_per_second"]),
        "Cycles per step": f"{report['cycles_per_step']:,} for a batch of {report['batch']:,}",
        **_state(report),
        "Active PEs": f"{active:,} of {pes:,} ({percent(active / pes)})",
        "Compute Utilization": f"{percent(report['utilization'])} of the active PEs' cycles are "
        "the model's own arithmetic",
        **_bounds(report),
        **system_text(report),
    }
    lines = [
        f"waferc compile report: {configuration_text(report)}, "
        f"on {printable(target['name'])} ({target['width']}x{target['height']} PEs "
        f"of {target['sram_bytes']:,} bytes, {target['clock_hz'] / 1e6:g} MHz)",
        "Speeds are estimates for this model of the wafer, not measurements of hardware.",
        "",
        *(f"{label + ':':<24}{value}" for label, value in facts.items()),
        "",
        *_breakdown(report),
        *_paragraph(f"Bottleneck: {report['bottleneck']['text']}"),
        *(_paragraph(f"Memory: {memory}") if memory else []),
        "",
        *_streaming(report),
        *_advice(report),
        *_table(report["kernels"], report["phases"]),
    ]
    if report["host_ops"]:
        lines += ["", "Run on the host, whose time the speeds above leave out:"]
        lines += [
            printable(f"  {op['name']} ({op['op']}): {op['reason']}") for op in report["host_ops"]
        ]
    return "\n".join(lines) + "\n"
