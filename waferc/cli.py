"""The `waferc` command. Imports wait until a command needs them, so that --help is quick."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import waferc
from wafer_model.server.access import is_in_process
from waferc import report_commands
from waferc.cli_options import (
    AllowHost,
    Dims,
    Folder,
    HalfFormat,
    Inputs,
    Mode,
    Model,
    Output,
    Precision,
    Replicas,
    Shapes,
    SystemAddress,
    TargetName,
    pinned_sizes,
)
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
    model: Model,
    output: Output = None,
    target: TargetName = None,
    cs_ip: SystemAddress = None,
    validate_only: Annotated[
        bool, typer.Option("--validate-only", help="Check, but do not place.")
    ] = False,
    dim: Dims = None,
    shape: Shapes = None,
    precision: Precision = "fp32",
    half: HalfFormat = "fp16",
    mode: Mode = "auto",
    replicas: Replicas = "1",
    allow_host: AllowHost = False,
    effort: Annotated[int | None, typer.Option(min=0, help="How hard the placer searches.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the placer.")] = 0,
) -> None:
    """Validate, place and route a model, and write its artifact."""
    if is_in_process(cs_ip):
        fabric = "wse2" if target is None else target
    else:
        fabric = waferc.connect(str(cs_ip)).agreed_target(target)
    settings: dict[str, Any] = {
        **pinned_sizes(dim, shape),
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


report_commands.register(app)
app.command()(place)
app.command()(serve)


def main() -> None:
    try:
        app(prog_name="waferc")
    except waferc.Error as error:
        from codegen.report_text import printable

        sys.exit("waferc: " + "\n".join(map(printable, str(error).split("\n"))))
