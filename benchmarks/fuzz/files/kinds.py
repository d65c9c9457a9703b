"""Each kind of file: how to make a sound one, how to damage it, and how a user would use it."""

import dataclasses
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import yaml

import waferc
from benchmarks.fuzz.cases import Dice
from benchmarks.fuzz.files import foreign, samples
from benchmarks.fuzz.files.damage import spoiled_arrays, spoiled_bytes, spoiled_text, spoiled_tree
from dialects.text import module_text
from estimator_api import run
from estimator_api.optimizers import make_optimizer
from estimator_api.storage import checkpoints
from frontends.onnx import import_onnx
from passes.contest.kgraph import read_kgraph
from passes.contest.solution import solve_graph
from wafer_model.artifact import folder as artifact
from waferc.cli.npz import read_arrays, write_arrays

_KERNELS = Path(__file__).parents[3] / "examples/kernels/gemv_grid.mlir"
_LOOPS = _KERNELS.with_name("summa.mlir")
_MOST_FED = 10**5


class Kind(NamedTuple):
    """Each function takes the path of the file or folder. With `checksummed`, no damage passes."""

    name: str
    make: Callable[[Path], Any]
    damage: Callable[[Dice, Path], Any]
    use: Callable[[Path], Any]
    checksummed: bool = False


def _damage_file(dice: Dice, path: Path) -> None:
    """Mostly in a way that leaves the format's outer syntax whole."""
    contents = path.read_bytes()
    if dice.chance(0.25) or path.suffix in (".onnx", ".txt", ".mdl"):
        path.write_bytes(spoiled_bytes(dice, contents))
    elif path.suffix == ".json":
        path.write_text(json.dumps(spoiled_tree(dice, json.loads(contents))))
    elif path.suffix == ".yaml" and dice.chance(0.8):
        path.write_text(yaml.safe_dump(spoiled_tree(dice, yaml.safe_load(contents))))
    elif path.suffix == ".npz":
        write_arrays(path, spoiled_arrays(dice, dict(np.load(io.BytesIO(contents)))))
    elif path.suffix == ".safetensors":
        safetensors.numpy.save_file(spoiled_arrays(dice, safetensors.numpy.load(contents)), path)
    else:
        path.write_bytes(spoiled_text(dice, contents))


def _damage_bytes(dice: Dice, folder: Path) -> None:
    # The manifest's checksum is of its values, so a change to its spacing may pass.
    path = dice.pick(sorted(set(folder.iterdir()) - {folder / artifact.MANIFEST}))
    path.write_bytes(spoiled_bytes(dice, path.read_bytes()))


def _edit_artifact(dice: Dice, folder: Path) -> None:
    names = (*artifact.FILES, artifact.MAPS, *[artifact.PROGRAMS, artifact.MANIFEST] * 4)
    _damage_file(dice, folder / dice.pick(names))
    waferc.seal(folder)


def _use_artifact(folder: Path) -> None:
    program = waferc.load(folder)
    program.verify()
    if all(np.prod(port.shape, dtype=float) <= _MOST_FED for port in program.inputs):
        for engine in ("tiles", "fast"):
            program.run(samples.feeds_for(program), engine)
    program.save(folder)


def _train(folder: Path) -> None:
    samples.estimator(folder).train(samples.input_fn, steps=2)
    for path in set(folder.iterdir()) - set(checkpoints.paths_in(folder)):
        path.unlink()


def _edit_checkpoint(dice: Dice, folder: Path) -> None:
    """With a checksum to match, as a tool of the user's own would write it."""
    sound = checkpoints.load(path := checkpoints.paths_in(folder)[0])
    header = {"version": 1, "position": dataclasses.asdict(sound.position), "final": sound.final}
    header, variables = json.loads(json.dumps(header)), sound.variables
    if dice.chance():
        header = spoiled_tree(dice, header)
    else:
        variables = spoiled_arrays(dice, variables)
    if isinstance(header, dict):
        header["checksum"] = checkpoints.checksum(variables, header)
    safetensors.numpy.save_file(variables, path, {checkpoints.METADATA_KEY: json.dumps(header)})


def _run_script(path: Path) -> None:
    def model_fn(features: Any, labels: Any, mode: str, params: Any) -> Any:
        spec = samples.model_fn(features, labels, mode, params)
        return dataclasses.replace(spec, train_op=make_optimizer(params["optimizer"]))

    flags = ["-p", str(path), "-o", str(path.parent / "out"), "--validate_only"]
    run.main(model_fn, samples.input_fn, arguments=flags)


def _artifacts(name: str, compile_: Callable[[], waferc.Program]) -> dict[str, Kind]:
    edited = Kind("artifact", lambda path: compile_().save(path), _edit_artifact, _use_artifact)
    return {f"resealed-{name}": edited}


def _text_file(name: str, text: Callable[[], str], use: Callable[[Path], Any]) -> Kind:
    return Kind(name, lambda path: path.write_text(text()), _damage_file, use)


KINDS: dict[str, Kind] = {
    "artifact": Kind(
        "artifact", lambda path: samples.inference().save(path), _damage_bytes, waferc.load, True
    ),
    **_artifacts("inference", samples.inference),
    **_artifacts("training", samples.streamed_training),
    **_artifacts("host-op", samples.with_a_host_op),
    **_artifacts("loops", lambda: waferc.assemble(_LOOPS)),
    **_artifacts("relays", samples.wse3),
    **_artifacts("shared-batch", samples.shared_batch),
    **_artifacts("chain", samples.wafer_chain),
    "checkpoint": Kind("model_dir", _train, _damage_bytes, _train, True),
    "resealed-checkpoint": Kind("model_dir", _train, _edit_checkpoint, _train),
    "pytorch-checkpoint": Kind("saved", foreign.save_pytorch, _damage_bytes, foreign.load_pytorch),
    "hdf5": Kind("model.mdl", foreign.copy_hdf5, _damage_file, foreign.load_hdf5),
    "edited-hdf5": Kind("model.mdl", foreign.copy_hdf5, foreign.edit_hdf5, foreign.load_hdf5),
    "tensorflow-checkpoint": Kind(
        "saved", foreign.save_tensorflow, _damage_bytes, foreign.load_tensorflow
    ),
    "config": _text_file(
        "config.json",
        lambda: json.dumps(samples.CONFIG),
        lambda path: waferc.plan(
            path, "4x4", task="prefill", batch=1, sequence=3, mode="pipelined"
        ),
    ),
    "target": _text_file(
        "target.json",
        lambda: json.dumps(samples.TARGET),
        lambda path: waferc.compile(samples.convolutional_model(), path).verify(),
    ),
    "kgraph": _text_file(
        "graph.kgraph", lambda: samples.KGRAPH, lambda path: solve_graph(read_kgraph(path), 0, 0)
    ),
    "params": _text_file("params.yaml", lambda: samples.PARAMS, _run_script),
    "model-ir": _text_file(
        "model.mlir",
        lambda: module_text(import_onnx(samples.convolutional_model())),
        lambda path: waferc.validate(path, "8x8"),
    ),
    "kernel-ir": _text_file("kernels.mlir", _KERNELS.read_text, waferc.assemble),
    "loop-ir": _text_file("kernels.mlir", _LOOPS.read_text, waferc.assemble),
    "onnx": Kind(
        "model.onnx",
        lambda path: path.write_bytes(samples.convolutional_model().SerializeToString()),
        _damage_file,
        lambda path: waferc.validate(path, "8x8"),
    ),
    "npz": Kind(
        "feeds.npz",
        lambda path: np.savez_compressed(path, x=samples.whole_numbers(40, 9)),
        _damage_file,
        read_arrays,
    ),
}
