"""The `waferc` command. Imports wait until a command needs them, so that --help is quick."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import waferc
from wafer_model.server.access import is_in_process
from waferc.cli import debug_commands, report_commands
from waferc.cli.flags import new_app
from waferc.cli.generate_command import generate
from waferc.cli.options import (
    Advice,
    Bindings,
    Diff,
    Dims,
    DumpFolder,
    Folder,
    Inputs,
    Model,
    Output,
    PrintAfter,
    PrintBefore,
    Shapes,
    StopAfter,
    SystemAddress,
    TargetName,
    TimePasses,
    VerifyEach,
    given_options,
    with_compile_flags,
)
from waferc.cli.place_command import place
from waferc.cli.plan_command import plan
from waferc.cli.serve_command import serve

app = new_app()


def _print_version(asked: bool) -> None:
    if asked:
        print(f"waferc {waferc.__version__}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile a neural network for a wafer, and run it on a model of that wafer."""


def _writable(output: Path | None) -> Path:
    from wafer_model.artifact.folder import check_replaceable

    if output is None:
        raise waferc.Error("there is nowhere to put the artifact. Add -o DIR.")
    check_replaceable(output)
    return output


def _save(program: "waferc.Program", output: Path) -> None:
    program.save(output)
    print(f"{program.report_text}\nWrote {output}")
    if not program.has_weights:
        dense = " Its speeds are for weights with no zeros." if program.streams else ""
        print(f"It holds no weights, so it cannot run.{dense}")


def _advice(flag: bool | None) -> bool | Literal["auto"]:
    return "auto" if flag is None else flag


def _snapshot_path(output: Path | None) -> Path:
    if output is None:
        raise waferc.Error("there is nowhere to put the snapshot. Add -o DIR.")
    return output


def _stopped(stage: str, output: Path | None) -> None:
    print(f"Stopped after {stage}. Go on with: waferc resume {shlex.quote(str(output))} -o DIR")


@app.command("compile")
@with_compile_flags()
def compile_model(
    context: typer.Context,
    model: Model,
    output: Output = None,
    target: TargetName = None,
    cs_ip: SystemAddress = None,
    validate_only: Annotated[
        bool, typer.Option("--validate-only", help="Check, but do not place.")
    ] = False,
    no_weights: Annotated[
        bool, typer.Option("--no-weights", help="Compile from shapes alone, for the report.")
    ] = False,
    dim: Dims = None,
    shape: Shapes = None,
    bind: Bindings = None,
    *,
    advice: Advice = None,
    dump_ir: DumpFolder = None,
    print_before: PrintBefore = None,
    print_after: PrintAfter = None,
    diff: Diff = False,
    time_passes: TimePasses = False,
    verify_each: VerifyEach = False,
    stop_after: StopAfter = None,
    **_: Any,
) -> None:
    """Validate, place and route a model, and write its artifact."""
    from waferc.cli.instruments import instruments_for
    from waferc.compiler.snapshot import saved_options

    options = saved_options(model) | given_options(context)
    options["no_weights"] = no_weights
    if not is_in_process(cs_ip):
        options["target"] = waferc.connect(str(cs_ip)).agreed_target(target)
    if validate_only and stop_after is not None:
        raise waferc.Error("--validate-only writes no snapshot. Leave it or --stop-after out.")
    with instruments_for(context.params) as instruments:
        options["instruments"] = instruments
        if validate_only:
            print(waferc.validate(model, **options))
        elif stop_after is not None:
            waferc.debug.stop_after(stop_after, model, _snapshot_path(output), **options)
            _stopped(stop_after, output)
        else:
            output = _writable(output)
            # A system has one fabric, and advice may be to take another.
            wanted = _advice(advice) if is_in_process(cs_ip) else bool(advice)
            _save(waferc.compile(model, advice=wanted, **options), output)


@app.command()
def resume(
    context: typer.Context,
    snapshot: Annotated[
        Path, typer.Argument(metavar="SNAPSHOT", help="From --stop-after, reduce or a crash.")
    ],
    output: Output = None,
    advice: Advice = None,
    dump_ir: DumpFolder = None,
    print_before: PrintBefore = None,
    print_after: PrintAfter = None,
    diff: Diff = False,
    time_passes: TimePasses = False,
    verify_each: VerifyEach = False,
    stop_after: StopAfter = None,
) -> None:
    """Finish a stopped compile, or replay a reproducer."""
    from waferc.cli.instruments import instruments_for

    with instruments_for(context.params) as instruments:
        if stop_after is not None:
            waferc.debug.advance(snapshot, stop_after, _snapshot_path(output), instruments)
            _stopped(stop_after, output)
        else:
            output = _writable(output)
            _save(waferc.debug.resume(snapshot, instruments, _advice(advice)), output)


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
    trap_nan: Annotated[
        bool, typer.Option("--trap-nan", help="Name the layer that makes a NaN or overflows.")
    ] = False,
) -> None:
    """Run one step of an artifact on the wafer model."""
    from codegen.report.formatting import printable
    from waferc.cli.npz import read_arrays, write_arrays
    from waferc.cli.run_cache import load_with_cache

    feeds = read_arrays(inputs)
    if is_in_process(cs_ip):
        outputs = load_with_cache(folder).run(feeds, engine.lower(), trap_nan=trap_nan)
    elif engine.lower() == "fast":
        system, program = waferc.connect(str(cs_ip)), waferc.load(folder)
        system.check(program)
        if trap_nan:
            program.trap_nan(feeds)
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
    from waferc.cli.npz import read_arrays

    feeds, program = read_arrays(inputs), waferc.load(folder)
    simulation = program.simulate(feeds, steps, max_cycles=max_cycles)
    print(f"{simulation}\n\nThe estimate is {program.report['cycles_per_step']:,} cycles per step.")
    if trace:
        simulation.save_trace(trace)
        print(f"Wrote {trace}")


@app.command()
def verify(folder: Folder) -> None:
    """Check an artifact's files, memory, loops, queues, routes and freedom from deadlock."""
    from waferc.tools.checklist import checked, excused

    program = waferc.load(folder)
    program.verify()
    kernels = sum(not kernel.on_host for phase in program.phases for kernel in phase.kernels)
    transfers = sum(len(phase.transfers) for phase in program.phases)
    heading = f"{folder} is sound: {kernels} kernel(s) and {transfers} routed transfer(s)."
    print(heading, *checked(program.phases, program.target), sep="\n  ")
    if excuses := excused(program.phases, program.target):
        heading = "It runs here, but is excused from these rules. Compile it again to obey them."
        print(heading, *excuses, sep="\n  ")


@app.command()
def ops() -> None:
    """List the ONNX ops, and how each is supported."""
    from waferc.tools.support_table import support_table

    print(support_table())


report_commands.register(app)
debug_commands.register(app)
app.command()(plan)
app.command()(generate)
app.command()(place)
app.command()(serve)


def _message(text: str) -> str:
    from codegen.report.formatting import printable

    return "waferc: " + "\n".join(map(printable, text.split("\n")))


def main() -> None:
    try:
        app(prog_name="waferc")
    except waferc.Error as error:
        sys.exit(_message(str(error)))
    except Exception as error:
        if not (report := getattr(error, "waferc_report", None)):
            raise
        print(_message(report), file=sys.stderr)
        sys.exit(os.EX_SOFTWARE)
