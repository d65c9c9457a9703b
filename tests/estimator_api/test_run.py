"""The run script library: flags, params.yaml and what a run leaves."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import waferc
from estimator_api import Error
from estimator_api.mnist import load_mnist
from estimator_api.params import read_params
from estimator_api.run import main
from estimator_api.settings.run_options import read_options

PARAMS = """\
lr: 1e-2  # Café
optimizer:
  optimizer_type: Adam
  learning_rate: 1E-3
runconfig:
  max_steps: 4e0
  save_checkpoints_steps: 2
  cs_ip: None
"""


@pytest.fixture
def run(small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, params=PARAMS):
        Path("params.yaml").write_text(params, "utf-8")
        inputs = small.input_fn, small.input_fn
        estimator = main(
            small.model_fn, *inputs, default_params="params.yaml", arguments=line.split()
        )
        return estimator, capsys.readouterr().out

    return run


def test_every_mode(run, small):
    estimator, output = run("--mode=train_and_eval -o out")
    assert output.startswith("Evaluation at step 4: loss ")
    kept = yaml.safe_load(Path("out/params.yaml").read_text())
    assert (kept["lr"], kept["runconfig"]["model_dir"]) == (0.01, "out")
    run("-m TRAIN --params out/params.yaml --steps 1")
    steps = [
        line.split()[3]
        for line in run("--mode eval-all --model-dir out --eval_steps 1")[1].splitlines()
    ]
    assert steps == ["2:", "4:", "5:"]
    assert "at step 2" in run("-m eval --checkpoint_path out/model.ckpt-2 --eval_steps=1")[1]
    run("-m predict -o out --device CPU")
    with np.load("out/predict/predictions_5.npz") as predictions:
        np.testing.assert_allclose(predictions["logits"], small.logits(estimator), atol=1e-5)


def test_compile_only_then_train_compiles_once(run):
    assert "valid" in run("--mode=validate_only --target 40x40")[1]
    assert "Samples/s" in run("--mode=compile_only --cs_ip=0.0.0.0 --target 40x40")[1]
    program = run("-m train --compile_only --target 40x40")[0].programs["train"]
    assert program.cached and not program.has_weights
    estimator, output = run("--mode=train --cs_ip=0.0.0.0 --target 40x40")
    assert estimator.programs["train"].cached and "Samples/s" in output
    (folder,) = Path("model_dir").glob("cs_*")
    assert waferc.load(folder).has_weights


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_params_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "params.yaml"
    path.write_bytes(PARAMS.replace("\n", "\t\r\n").encode(encoding))
    options, params = read_options(["--max-steps", "9"], path)
    assert (params["lr"], params["optimizer"]["learning_rate"]) == (0.01, 0.001)
    assert (options.max_steps, options.save_checkpoints_steps, options.cs_ip) == (9, 2, None)


@pytest.mark.parametrize(
    ("line", "old", "new", "message"),
    [
        ("", "max_steps", "max_step", "'max_step' is unknown. Did you mean 'max_steps'?"),
        ("", "runconfig", "run_config", "Did you mean 'runconfig'?"),
        ("", "4e0", "many", "params.yaml: runconfig: max_steps is 'many'"),
        ("", "  cs_ip", "\tcs_ip", "params.yaml:8: found character"),
        ("", "cs_ip: None", "max_steps: 3", "params.yaml:8: 'max_steps' appears twice"),
        ("", PARAMS, "", "holds no sections"),
        ("-p none.yaml", "", "", "none.yaml: No such file"),
        ("-m trian", "", "", "Did you mean 'train'?"),
        ("--max_step=3", "", "", "Did you mean '--max_steps'?"),
        ("--steps -3", "", "", "command line: steps is '-3'"),
        ("-m eval", "", "", "holds no checkpoint"),
        ("--device tpu", "", "", "device: 'tpu' is unknown"),
        ("--cs_ip local --replicas 1009", "", "", "replicas: 1009 replicas cannot share"),
    ],
)
def test_mistakes_get_a_few_lines_and_write_nothing(run, capsys, line, old, new, message):
    with pytest.raises(SystemExit) as stop:
        run(line, PARAMS.replace(old, new))
    error = capsys.readouterr().err
    assert stop.value.code in (1, 2) and message in error and len(error.splitlines()) <= 3
    assert os.listdir() == ["params.yaml"]


def test_a_models_own_misspelt_key_is_pointed_out(tmp_path, caplog):
    (tmp_path / "p.yaml").write_text("model: {dropuot: 0.1, data_dri: x, beta1: 1}")
    model = read_params(tmp_path / "p.yaml")["model"]
    with pytest.raises(Error, match=r"p.yaml: model: 'dropout' is missing. Is 'dropuot' meant"):
        model["dropout"]
    assert model.get("data_dir") is model.get("beta2") is None
    assert len(caplog.messages) == 1 and "'data_dri'" in caplog.text


def test_mnist_from_idx_files(tmp_path):
    images = np.arange(2 * 784).reshape(2, 28, 28).astype(np.uint8)
    header = np.array([0x803, 2, 28, 28], ">u4").tobytes()
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + images.tobytes()))
    labels = tmp_path / "t10k-labels.idx1-ubyte"
    labels.write_bytes(np.array([0x801, 2], ">u4").tobytes() + bytes([7, 3]))
    x, y = load_mnist("test", tmp_path)
    assert np.allclose(x * 255, images.reshape(2, 784)) and y.tolist() == [7, 3]
    labels.write_bytes(labels.read_bytes()[:-1])
    for split, message in (("test", "no whole IDX file"), ("train", "no train-images")):
        with pytest.raises(Error, match=message):
            load_mnist(split, tmp_path)


WITHOUT_EXTRAS = """
import os, sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "flax", "torch"]))
sys.path.insert(0, sys.argv[1])
import numpy as np
import waferc
from conftest import small_model
from estimator_api import CerebrasEstimator, RunConfig, adapters

batches = [(np.ones((2, 5)), np.zeros(2, int))]
CerebrasEstimator(small_model, "m", config=RunConfig(cpus=1)).train(lambda: batches)
print("cpus", len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1)
open("m.keras", "w").close()
in_tensorflow = RunConfig(framework="tf")
for ask in (
    lambda: CerebrasEstimator(small_model, "m", None, in_tensorflow).train(lambda: batches),
    lambda: waferc.compile("m.keras"),
    lambda: adapters.apply_flax(None),
    lambda: adapters.apply_torch(None),
):
    try:
        ask()
    except waferc.Error as error:
        print(str(error).rpartition("run: ")[2])
"""


def test_the_core_needs_no_extra_and_each_extra_names_its_command(tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, Path(__file__).parent]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    extras = ["tensorflow", "tensorflow", "flax", "torch"]
    expected = ["cpus 1", *(f'pip install ".[{extra}]"' for extra in extras)]
    assert output.stdout.splitlines() == expected, output.stderr
