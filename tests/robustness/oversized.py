"""Inputs past each limit. As a script, it feeds them to waferc under caps on memory and CPU time,
and prints how each ended."""

import json
import os
import resource
import shutil
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.parser

import waferc
from benchmarks.fuzz.files import samples
from estimator_api.cluster.settings import SITE_VARIABLE, site_defaults
from estimator_api.params import read_params
from estimator_api.storage import checkpoints
from passes.contest.kgraph import read_kgraph
from wafer_model.target import resolve_target
from waferc.cli.npz import read_arrays

SPARE_BYTES, CPU_SECONDS = 2**29, 60
HUGE = 2**36
X = np.ones(3, np.float32)
CASES = {}


def refused(message):
    def register(case):
        CASES[case.__name__] = case, message

    return register


def written(name, text="", size=None):
    """With `size`, the rest of the file is a hole, which takes no disk."""
    (path := Path(name)).write_text(text)
    if size:
        os.truncate(path, size)
    return path


def validate_onnx(text):
    header = '<ir_version: 9, opset_import: ["": 19, "local": 1]>'
    waferc.validate(onnx.parser.parse_model(header + text), "8x8")


def validate_jax(function, x=X):
    waferc.validate(function, "8x8", example_inputs=(x,))


def alias_bomb(line):
    lines = (line.format(n=n, many=", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return "a0: &a0 {k: 1}\n" + "\n".join(lines)


def zip_bomb(path, method=zipfile.ZIP_DEFLATED, unpacked=None):
    """Its one array declares far more than it holds."""
    with zipfile.ZipFile(path, "w", method) as archive:
        with archive.open("routes.npy", "w", force_zip64=True) as member:
            header = {"descr": "<i4", "fortran_order": False, "shape": (HUGE,)}
            np.lib.format.write_array_header_1_0(member, header)
        archive.filelist[0].file_size = unpacked or archive.filelist[0].file_size
    return Path(path)


def artifact():
    shutil.rmtree("artifact", ignore_errors=True)
    return Path(shutil.copytree(Path(__file__).parents[1] / "fixtures/inference-1", "artifact"))


def load_sealed(folder):
    waferc.seal(folder)
    waferc.load(folder)


def checkpoint(tensors, metadata, size=0):
    header = json.dumps(tensors | {"__metadata__": {checkpoints.METADATA_KEY: metadata}}).encode()
    (path := Path("model.ckpt-1.safetensors")).write_bytes(
        len(header).to_bytes(8, "little") + header
    )
    os.truncate(path, 8 + len(header) + size)
    checkpoints.locate(path)


@refused("past the limit of 2 GiB")
def onnx_file():
    waferc.validate(written("model.onnx", size=HUGE))


@refused("past the limit of 2,147,483,647 elements")
def onnx_tensor():
    validate_onnx("g (float x) => (y) <int64[2] s = {99999, 99999}> { y = Expand(x, s) }")


@refused("bytes are available")
def onnx_filled_tensor_within_the_limit():
    validate_onnx("""g (float x) => (y) <int64[2] s = {40000, 40000}> {
        c = ConstantOfShape(s)  d = Cos(c)  y = Add(x, d) }""")


@refused("strides and dilations of at most 2,147,483,647")
def onnx_stride():
    pool = f"MaxPool<kernel_shape = [2], strides = [{2**62}]>"
    validate_onnx(f"g (float[1, 2, 9] x) => (y) {{ y = {pool}(x) }}")


@refused("past the limit of 67,108,864 elements")
def onnx_table():
    validate_onnx("g (float[1, 20000, 1] x) => (y) { y = DFT(x) }")


@refused("past the limit of 100,000 nodes")
def onnx_nested_loops():
    inner = "b (int64 j, bool d, float u) => (bool d, float u) {}"
    validate_onnx(f"""g () => (y) <int64 n = {{1000}}, float x = {{1}}> {{
        y = Loop(n, "", x) <body = a (int64 i, bool c, float v) => (bool c, float w) {{
            w = Loop(n, "", v) <body = {inner}> }}> }}""")


@refused("nest past the limit of 32")
def onnx_recursion():
    validate_onnx("""g (float x) => (float y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F(a) => (b) { b = local.F(a) }""")


@refused("past the limit of 2,147,483,647 elements")
def jax_input():
    validate_jax(jnp.sin, jax.ShapeDtypeStruct((2**20, 2**20), np.float32))


@refused("past the limit of 2,147,483,647 elements")
def jax_tensor():
    validate_jax(lambda x: (x[0] + jnp.ones((2**20, 2**20))).sum())


@refused("bytes are available")
def jax_filled_tensor_within_the_limit():
    validate_jax(lambda x: x[0] + jnp.cos(jnp.ones((40000, 40000))) + jnp.eye(40000))


@refused("bytes are available")
def jax_padded_constant_within_the_limit():
    validate_jax(lambda x: x[0] + jnp.pad(np.float32([[1, 2]]), (0, 40000)))


@refused("25 dimensions are past the limit of 24")
def jax_rank():
    validate_jax(jnp.sin, np.ones((1,) * 25, np.float32))


@refused("more than the 65,536 turns")
def jax_loop():
    validate_jax(lambda x: jax.lax.fori_loop(0, 10**9, lambda _, y: -y, x))


@refused("past the limit of 500,000 ops")
def jax_nested_loops():
    def repeated(function):
        return lambda x: jax.lax.fori_loop(0, 4, lambda _, y: function(y), x)

    function = jnp.sin
    for _ in range(10):
        function = repeated(function)
    validate_jax(function)


@refused("past the limit of 500,000 ops")
def jax_calls_that_multiply():
    function = jnp.sin
    for _ in range(10):
        function = jax.jit(lambda x, f=function: f(f(f(f(x)))))
    validate_jax(function)


@refused("nest past the limit of 32")
def jax_nested_calls():
    function = jnp.sin
    for _ in range(40):
        function = jax.jit(lambda x, inner=function: -inner(x))
    validate_jax(function)


@refused("past the limit of 64 MiB")
def ir_file():
    waferc.validate(written("model.mlir", size=HUGE))


@refused("model.mlir:2: brackets nest past the limit of 32")
def ir_nesting():
    waferc.validate(written("model.mlir", "\nfabric.target {name = " + "[" * 10**6))


@refused("no dense attribute")
def ir_splat():
    text = "builtin.module attributes {a = dense<0.0> : tensor<99999x99999xf32>} {}"
    waferc.validate(written("model.mlir", text))


@refused("past the limit of 17,592,186,044,416 elements")
def ir_tensor():
    text = '%0 = nn.input {name = "x"} : tensor<99999x99999x99999xf32>'
    waferc.validate(written("model.mlir", text))


@refused("bytes are available")
def ir_tensor_within_the_limit():
    kind = "tensor<999999x999999xf32>"
    text = f'%0 = nn.input {{name = "x"}} : {kind}\n%1 = nn.exp %0 : {kind}\n'
    waferc.validate(written("model.mlir", text + 'nn.output %1 {name = "y"}'))


@refused("past the limit of 2,147,483,647 elements")
def onnx_outer_sum():
    validate_onnx("g (float[99999, 1] x, float[99999] z) => (y) { y = Add(x, z) }")


@refused("past the limit of 256 MiB")
def artifact_text():
    os.truncate((folder := artifact()) / "programs.json", HUGE)
    waferc.load(folder)


@refused("programs.json is damaged")
def artifact_nesting():
    ((folder := artifact()) / "programs.json").write_text("[" * 10**6)
    load_sealed(folder)


@refused("routes.npz is damaged (unpacked, it is past the limit of 4 GiB)")
def artifact_routes():
    zip_bomb((folder := artifact()) / "routes.npz", unpacked=HUGE)
    load_sealed(folder)


@refused("manifest.json is damaged ('x': the shape [68719476736] is past the limit")
def artifact_tensor():
    path = (folder := artifact()) / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["interface"]["inputs"][0]["shape"] = [HUGE]
    path.write_text(json.dumps(manifest))
    load_sealed(folder)


@refused("a flow is too large")
def artifact_flow():
    path = (folder := artifact()) / "programs.json"
    programs = json.loads(path.read_text())
    programs["phases"][0]["index_maps"][0]["source"]["shape"] = [2**20, 2**20]
    path.write_text(json.dumps(programs))
    load_sealed(folder)


@refused("past the limit of 4 GiB")
def npz_unpacked():
    read_arrays(zip_bomb("feeds.npz", unpacked=HUGE))


@refused("too large for the free memory")
def npz_header():
    read_arrays(zip_bomb("feeds.npz"))


@refused("compression is not NumPy's")
def npz_compression():
    read_arrays(zip_bomb("feeds.npz", zipfile.ZIP_BZIP2))


@refused("past the limit of 2,147,483,647 elements")
def checkpoint_tensor():
    tensor = {"dtype": "U8", "shape": [0, HUGE], "data_offsets": [0, 0]}
    checkpoint({"w": tensor}, '{"version": 1}')


@refused("more memory than is free")
def checkpoint_file():
    checkpoint({"w": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}}, "{}", HUGE)


@refused("damaged, or no checkpoint")
def checkpoint_nesting():
    checkpoint({}, "[" * 10**6)


@refused("past the limit of 1 MiB")
def target_file():
    resolve_target(written("target.json", size=HUGE))


@refused("not valid JSON")
def target_nesting():
    resolve_target(written("target.json", "[" * 10**6))


@refused("less than or equal to 2048")
def target_side():
    resolve_target("99999x99999")


@refused("past the limit of 1 MiB")
def kgraph_file():
    read_kgraph(written("graph.kgraph", size=HUGE))


@refused("past the limit of 4,096 characters")
def kgraph_line():
    read_kgraph(written("graph.kgraph", samples.KGRAPH + "conv[9] " + "x" * 10**6))


@refused("past the limit of 1 MiB")
def params_file():
    read_params(written("params.yaml", size=HUGE))


@refused("with its aliases written out, it is past the limit of 1 MiB")
def params_aliases():
    read_params(written("params.yaml", alias_bomb("a{n}: &a{n} [{many}]")))


@refused("with its aliases written out, it is past the limit of 1 MiB")
def params_merges():
    read_params(written("params.yaml", alias_bomb("a{n}: &a{n} {{<<: [{many}]}}")))


@refused("params.yaml:1: an alias is inside its own anchor")
def params_cycle():
    read_params(written("params.yaml", "a: &a [*a]"))


@refused("nest past the limit of 32")
def params_nesting():
    read_params(written("params.yaml", "a: " + "[" * 10**5))


@refused("nest past the limit of 32")
def params_nesting_through_aliases():
    lines = (f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 2000))
    read_params(written("params.yaml", "a0: &a0 1\n" + "\n".join(lines)))


@refused("with its aliases written out, it is past the limit of 1 MiB")
def site_file_aliases():
    os.environ[SITE_VARIABLE] = str(written("site.yaml", alias_bomb("a{n}: &a{n} [{many}]")))
    site_defaults()


def main():
    os.chdir(sys.argv[1])
    # Libraries and threads take their address space at first use.
    validate_jax(jnp.sin)
    validate_onnx("g (float x) => (float y) { y = Sin(x) }")
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    for name, (case, _) in CASES.items():
        try:
            case()
            ending = "accepted"
        except Exception as error:
            ending = f"{'refused' if isinstance(error, waferc.Error) else repr(error)}: {error}"
        print(json.dumps([name, ending]), flush=True)


if __name__ == "__main__":
    main()
