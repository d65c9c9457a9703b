"""The `waferc` command. Imports wait until a command needs them, so that --help is quick."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import waferc
from wafer_model.server.access import is_in_process
from waferc.place_command import place
from waferc.serve_command import serve

app = typer.Typer(
    help="Compile a neural network for a wafer, and run it on a model of that wafer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="An artifact from `waferc compile`.")]
Inputs = Annotated[Path, typer.Option("--input", metavar="IN.npz", help="The inputs, by name.")]
Output = Annotated[
    Path | None, typer.Option("-o", "--output", metavar="DIR", help="Where the artifact goes.")
]
SystemAddress = Annotated[
    str | None,
    typer.Option(metavar="HOST[:PORT]", help="A system from `waferc serve`; or `local`, 0.0.0.0."),
]


def _assignments(
    flag: str, texts: list[str] | None, value: str, example: str
) -> dict[str, list[int]]:
    found = {}
    for text in texts or []:
        if not (match := re.fullmatch(rf"(.+?)\s*=\s*({value})", text.strip())):
            raise waferc.Error(
                f"{flag} {text!r} is not understood. Write it like {flag} {example}."
            )
        found[match[1]] = [int(number) for number in re.findall(r"\d+", match[2])]
    return found


def _writable(output: Path | None) -> Path:
    from wafer_model.artifact import check_replaceable

    if output is None:
        raise waferc.Error("there is nowhere to put the artifact. Add -o DIR.")
    check_replaceable(output)
    return output


def _save(program: "waferc.Program", output: Path) -> None:
    program.save(output)
    print(f"{program.report_text}\nWrote {output}")


@app.command("compile")
def compile_model(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="An .onnx or .keras file, or a SavedModel.")
    ],
    output: Output = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="wse2|wse3|WxH|FILE.json", help="The wafer (default wse2)."),
    ] = None,
    cs_ip: SystemAddress = None,
    validate_only: Annotated[
        bool, typer.Option("--validate-only", help="Check, but do not place.")
    ] = False,
    dim: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="Fix a named dimension.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="INPUT=1x3x224x224", help="Fix an input's shape.")
    ] = None,
    precision: Annotated[
        str, typer.Option(metavar="fp32|mixed", help="mixed: 16-bit operands and flows.")
    ] = "fp32",
    half: Annotated[
        str, typer.Option(metavar="fp16|bfloat16|cbfloat16", help="The format of mixed.")
    ] = "fp16",
    mode: Annotated[
        str,
        typer.Option(
            metavar="auto|pipelined|streaming", help="auto streams weights that do not fit."
        ),
    ] = "auto",
    replicas: Annotated[
        str, typer.Option(metavar="N|auto", help="Copies that share the batch.")
    ] = "1",
    allow_host: Annotated[
        bool, typer.Option("--allow-host", help="Run on the host what cannot be placed.")
    ] = False,
    effort: Annotated[int | None, typer.Option(min=0, help="How hard the placer searches.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the placer.")] = 0,
) -> None:
    """Validate, place and route a model, and write its artifact."""
    if is_in_process(cs_ip):
        fabric = "wse2" if target is None else target
    else:
        fabric = waferc.connect(str(cs_ip)).agreed_target(target)
    dims = _assignments("--dim", dim, r"\d{1,18}", "batch=8")
    settings: dict[str, Any] = {
        "dims": {name: sizes[0] for name, sizes in dims.items()},
        "shapes": _assignments(
            "--shape", shape, r"\d{1,18}(?:\s*[xX,]\s*\d{1,18})*|", "image=1x3x224x224"
        ),
        "precision": precision,
        "half": half,
        "mode": mode,
        "replicas": replicas,
        "allow_host": allow_host,
    }
    if validate_only:
        print(waferc.validate(model, fabric, **settings))
        return
    output = _writable(output)
    settings |= {"seed": seed} | ({} if effort is None else {"effort": effort})
    _save(waferc.compile(model, fabric, **settings), output)


@app.command()
def assemble(
    ir: Annotated[Path, typer.Argument(metavar="FILE.mlir", help="Hand-written fabric and pe IR.")],
    output: Output = None,
) -> None:
    """Build an artifact from hand-written kernels."""
    output = _writable(output)
    _save(waferc.assemble(ir), output)


@app.command()
def run(
    folder: Folder,
    inputs: Inputs,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT.npz", help="Where the outputs go.")
    ],
    engine: Annotated[
        str, typer.Option(metavar="fast|tiles|cycle", help="Fused, PE by PE, or cycle by cycle.")
    ] = "fast",
    cs_ip: SystemAddress = None,
) -> None:
    """Run one step of an artifact on the wafer model."""
    from codegen.report_text import printable
    from waferc.npz import read_arrays, write_arrays

    feeds = read_arrays(inputs)
    if is_in_process(cs_ip):
        outputs = waferc.load(folder).run(feeds, engine.lower())
    elif engine.lower() == "fast":
        system, program = waferc.connect(str(cs_ip)), waferc.load(folder)
        system.check(program.target)
        with system.job() as job:
            outputs = job.load(program).run(feeds)
    else:
        raise waferc.Error(f"--engine {engine}: a system runs the fast engine. Leave out --cs_ip.")
    write_arrays(output, outputs)
    found = ", ".join(
        f"{printable(name)} {x.dtype.name}{list(x.shape)}" for name, x in outputs.items()
    )
    print(f"Wrote {output}: {found}")


@app.command()
def simulate(
    folder: Folder,
    inputs: Inputs,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to time.")] = 4,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Write a trace for Perfetto.")
    ] = None,
    max_cycles: Annotated[
        int | None, typer.Option(min=1, help="Give up after this many cycles.")
    ] = None,
) -> None:
    """Time an artifact on the cycle engine, beside its estimate."""
    from waferc.npz import read_arrays

    feeds, program = read_arrays(inputs), waferc.load(folder)
    simulation = program.simulate(feeds, steps, max_cycles=max_cycles)
    print(f"{simulation}\n\nThe estimate is {program.report['cycles_per_step']:,} cycles per step.")
    if trace:
        simulation.save_trace(trace)
        print(f"Wrote {trace}")


@app.command()
def report(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Print an artifact's compile report."""
    from wafer_model import artifact

    found = artifact.load(folder)
    print(json.dumps(found.report, indent=1) if as_json else found.report_text.rstrip("\n"))


@app.command()
def verify(folder: Folder) -> None:
    """Check an artifact's checksums, rectangles, memory, routes and freedom from deadlock."""
    program = waferc.load(folder)
    program.verify()
    kernels = sum(not kernel.on_host for phase in program.phases for kernel in phase.kernels)
    transfers = sum(len(phase.transfers) for phase in program.phases)
    print(f"{folder} is sound: {kernels} kernel(s) and {transfers} routed transfer(s).")


@app.command()
def ops() -> None:
    """List the ONNX ops, and how each is supported."""
    from waferc.support_table import support_table

    print(support_table())


app.command()(place)
app.command()(serve)


def main() -> None:
    try:
        app(prog_name="waferc")
    except waferc.Error as error:
        from codegen.report_text import printable

        sys.exit("waferc: " + "\n".join(map(printable, str(error).split("\n"))))
