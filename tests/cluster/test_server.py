"""`waferc serve` and its client: results, the queue, and what is refused."""

import datetime
import io
import ipaddress
import json
import signal
import socket
import sys
import threading
import zipfile
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np
import onnx
import pytest

import waferc
from wafer_model import isa
from wafer_model.program.instructions import Compute
from wafer_model.records import to_plain
from wafer_model.runtime.store import StorePlan, StoreProgram
from wafer_model.server import connection as connection_module
from wafer_model.server.access import Address, Credentials, parse_address, read_token
from wafer_model.server.inbox import BATCHES_PER_WORKER, Inbox
from wafer_model.server.listener import Certificate
from wafer_model.server.messages import FRAME_BYTES, Message, frames, read_message
from wafer_model.server.system import Limits

X = np.random.default_rng(0).standard_normal((2, 3)).astype(np.float32)


def parsed(body):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {body}')


MODEL = parsed("g (float[2, 3] x) => (float[2, 3] y) { t = Tanh(x) y = Mul(t, x) }")


@pytest.fixture(scope="module")
def program():
    return waferc.compile(MODEL, "12x12")


@pytest.fixture
def assert_serves(program):
    def check(address, credentials=None):
        with waferc.connect(str(address), credentials).job() as job:
            found = job.load(program).run({"x": X})["y"]
        np.testing.assert_array_equal(found, program.run({"x": X})["y"])
        np.testing.assert_allclose(found, np.tanh(X) * X, rtol=1e-5)

    return check


def test_arrays_of_every_kind_survive_the_wire():
    arrays = {
        "scalar": np.float32(3),
        "empty": np.zeros((0, 4), np.int64),
        "odd": np.array([True, False, True]),
        "strided": np.arange(12.0).reshape(3, 4).T,
        "big-endian": np.arange(3, dtype=">i4"),
        "bf16 é": np.array([1.5, -2], ml_dtypes.bfloat16),
        "several frames": np.arange(FRAME_BYTES // 2, dtype=np.int32),
    }
    found = read_message(frames(Message({"op": "x"}, arrays)))
    assert found.fields == {"op": "x"} and list(found.arrays) == list(arrays)
    for name, array in arrays.items():
        assert found.arrays[name].dtype.name == array.dtype.name
        assert found.arrays[name].shape == array.shape and (found.arrays[name] == array).all()


def test_addresses():
    texts = ["wafer-1", " Wafer.site:81 ", "[::1]:7", "::1"]
    expected = ["wafer-1:9000", "Wafer.site:81", "[::1]:7", "[::1]:9000"]
    assert [str(parse_address(text)) for text in texts] == expected
    for text in ("a:b", "a:0", "a:70000", "a b", "unix:/tmp/s", "http://a:1", ""):
        with pytest.raises(waferc.Error, match="is no address"):
            parse_address(text)


def test_compile_and_run_for_a_system(serve, shell):
    address = serve("9x7").address
    onnx.save(MODEL, "m.onnx")
    np.savez("in.npz", x=X)
    assert shell(f"waferc compile m.onnx -o built --cs_ip {address}")[0] == 0
    assert (waferc.load("built").target.width, waferc.load("built").target.height) == (9, 7)
    assert shell(f"waferc run built --input in.npz --output out.npz --cs-ip {address}")[0] == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], np.tanh(X) * X, rtol=1e-5)

    code, said = shell(f"waferc compile m.onnx -o other --cs_ip {address} --target wse3")
    assert code == 1 and "has another fabric, 9x7" in said
    code, said = shell(f"waferc run built --input in.npz -o out.npz --cs_ip {serve('9x8').address}")
    assert code == 1 and "height is 7 in the artifact and 8 here" in said


def test_jobs_take_the_wafer_in_the_order_that_they_ask(serve, wait_until):
    system, order = serve(), []
    remote = waferc.connect(str(system.address))

    def take_a_turn(name):
        with remote.job():
            order.append(name)

    threads = [threading.Thread(target=take_a_turn, args=[name]) for name in "abc"]
    with remote.job():
        for waiting, thread in enumerate(threads, 2):
            thread.start()
            wait_until(lambda waiting=waiting: len(system.queue) == waiting)
        with (
            remote.open_connection() as connection,
            pytest.raises(waferc.Error, match="not have the wafer"),
        ):
            connection.ask("step", program=0)
        assert not order
    for thread in threads:
        thread.join()
    assert order == list("abc")


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_vanished_client_frees_the_wafer(serve, spawn, assert_serves, wait_until, number):
    system = serve()
    holding = f"import waferc, time; j = waferc.connect('{system.address}').job(); time.sleep(600)"
    client = spawn(sys.executable, "-c", holding)
    wait_until(lambda: system.queue)
    client.send_signal(number)
    wait_until(lambda: not system.queue, 30)
    client.kill()
    assert_serves(system.address)


def test_a_closed_line_leaves_no_thread_to_hang_the_exit(serve_command):
    system = waferc.connect(serve_command()[1])
    before = set(threading.enumerate())
    for _ in range(20):
        system.job().close()
        assert not {thread for thread in threading.enumerate() if thread.daemon} - before


def test_workers_deliver_to_the_running_job_only(serve, program, wait_until):
    system = serve()
    remote = waferc.connect(str(system.address))
    with remote.open_connection("Feed") as feed:
        with remote.job() as job:
            loaded, key = job.load(program), job.open_inbox()
            for worker in (2, 0, 1):
                batch = {"x": X.astype(np.float64) * worker}
                assert feed.ask("put", batch, inbox=key, worker=worker, number=0).fields["stored"]
            for worker in range(3):
                expected = program.run({"x": X * worker})["y"]
                np.testing.assert_array_equal(loaded.run_delivered(worker, 0)["y"], expected)
            with pytest.raises(waferc.Error, match="has not delivered batch 0"):
                loaded.run_delivered(1, 0)
        wait_until(lambda: not system.queue)
        with pytest.raises(waferc.Error, match="its job has ended"):
            feed.ask("put", {"x": X}, inbox=key, worker=0, number=1)


def test_a_full_inbox_holds_back_only_the_worker_that_is_ahead():
    inbox = Inbox(2**20)
    assert all(inbox.put(0, number, {"x": X}, 0) for number in range(BATCHES_PER_WORKER))
    assert not inbox.put(0, 100, {"x": X}, 0)
    assert inbox.put(1, 0, {"x": X}, 0)
    assert not inbox.put(1, 1, {"x": np.zeros(2**20, np.uint8)}, 0)
    threading.Timer(0.05, inbox.take, [0, 0]).start()
    assert inbox.put(0, 100, {"x": X}, 60)


def test_a_wrong_token_is_refused(serve, assert_serves, monkeypatch):
    Path("token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    address = serve(token=read_token("token")).address
    with pytest.raises(waferc.Error, match=r"refused a client without a token.*WAFERC_TOKEN"):
        waferc.connect(str(address))
    with pytest.raises(waferc.Error, match="refused a wrong token"):
        waferc.connect(str(address), Credentials("barley"))
    monkeypatch.setenv("WAFERC_TOKEN", "sesame")
    assert_serves(address)


def framed(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    sizes = (16 + len(text) + len(body), len(text))
    return b"".join(size.to_bytes(8, "little") for size in sizes) + text + body


def holding(*entry):
    return {"fields": {"op": "describe"}, "arrays": [entry]}


def test_bad_messages_are_refused_and_the_server_goes_on(serve, assert_serves):
    address = serve(limits=Limits(message_bytes=2**20)).address
    malformed = [
        b"",
        b"not a message of this protocol",
        framed(b"{"),
        framed(b"[" * 100_000),
        framed([]),
        framed({"fields": {"op": 3}, "arrays": []}),
        framed({"fields": {"op": "dance"}, "arrays": []}),
        framed({"fields": {"op": "describe"}, "arrays": []}, b"left over"),
        framed(holding("x", "float32", [4]), bytes(16))[:-1],
        framed(holding("x", "object", [1]), bytes(16)),
        framed(holding("x", "float32", [-1]), bytes(16)),
        framed(holding("x", "float32", [2**40, 2**40]), bytes(16)),
    ]
    oversized = [framed(holding("x", "uint8", [2**21]), bytes(2**21)), bytes(FRAME_BYTES + 1)]
    cases = [(frame, "1", "INVALID_ARGUMENT") for frame in malformed]
    cases += [(frame, "1", "RESOURCE_EXHAUSTED") for frame in oversized]
    cases += [(b"", "2", "FAILED_PRECONDITION")]
    with grpc.insecure_channel(str(address), [("grpc.enable_http_proxy", 0)]) as channel:
        for frame, version, code in cases:
            call = channel.stream_stream("/waferc/Job")
            with pytest.raises(grpc.RpcError) as refusal:
                list(call(iter([frame]), metadata=[("waferc-protocol", version)]))
            assert refusal.value.code().name == code, frame[:60]
    with (
        waferc.connect(str(address)).open_connection() as connection,
        pytest.raises(waferc.Error, match=r"refused a message: it has 8,.* the limit is 1,048,576"),
    ):
        connection.ask("load", {"x": np.zeros(2**23, np.uint8)})
    assert_serves(address)


def announce_a_huge_array(folder):
    header = io.BytesIO()
    described = {"descr": "<i4", "fortran_order": False, "shape": (2**40, 9)}
    np.lib.format.write_array_header_1_0(header, described)
    with zipfile.ZipFile(folder / "routes.npz", "w") as archive:
        archive.writestr("routes.npy", header.getvalue())


def editing_programs(change):
    def edit(folder):
        programs = json.loads((folder / "programs.json").read_text())
        change(programs["phases"][0])
        (folder / "programs.json").write_text(json.dumps(programs))

    return edit


def drop_a_route(folder):
    np.savez(folder / "routes.npz", routes=np.load(folder / "routes.npz")["routes"][1:])


def in_first(table, change):
    return editing_programs(lambda phase: change(phase[table][0])), "needs at least"


def compute_a_huge_tensor_in_the_store(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    grow = Compute(isa.Pad((0, 0), tuple(HUGE), (0, 0), 0), ("x",), "huge")
    manifest["interface"]["store"] = to_plain(StorePlan(StoreProgram((grow,), ("huge",))))
    (folder / "manifest.json").write_text(json.dumps(manifest))


# Within the limit on any tensor, so that it is the server that refuses.
HUGE = [40_000, 50_000]
EDITS = {
    "array": (announce_a_huge_array, "needs at least"),
    "buffer": in_first("kernels", lambda kernel: kernel["buffers"][0].update(shape=HUGE)),
    "kernel": in_first("kernels", lambda kernel: kernel.update(height=10**12)),
    "map": in_first("index_maps", lambda found: found["source"].update(shape=HUGE)),
    "store": (compute_a_huge_tensor_in_the_store, "needs at least"),
    "archive": (lambda folder: (folder / "routes.npz").write_text("PK?"), "routes.npz is damaged"),
    "route": (drop_a_route, "router"),
    "checksum": (None, "the artifact's compile_report.txt does not match its checksum"),
    "fabric": (
        lambda folder: waferc.compile(MODEL, "12x9").save(folder),
        "height is 9 in the artifact",
    ),
}


@pytest.mark.parametrize(("edit", "message"), EDITS.values(), ids=EDITS)
def test_the_server_checks_each_artifact(serve, program, assert_serves, tmp_path, edit, message):
    program.save(folder := tmp_path / "artifact")
    if edit:
        edit(folder)
        waferc.seal(folder)
    else:
        (folder / "compile_report.txt").write_text("edited")
    files = {path.name: np.fromfile(path, np.uint8) for path in folder.iterdir()}
    address = serve(limits=Limits(job_bytes=2**30)).address
    with waferc.connect(str(address)).open_connection() as connection:
        connection.ask("acquire")
        with pytest.raises(waferc.Error, match=message):
            connection.ask("load", files)
        with pytest.raises(waferc.Error, match="Send those and no others"):
            connection.ask("load", files | {"extra": files["manifest.json"]})
    assert_serves(address)


def test_host_ops_are_refused(serve):
    model = parsed("g (float[2, 3, 3] x) => (float[2] y) { t = Tanh(x) [volume] y = Det(t) }")
    hosted = waferc.compile(model, "12x12", allow_host=True)
    with (
        waferc.connect(str(serve().address)).job() as job,
        pytest.raises(waferc.Error, match=r"1 host op\(s\), first 'volume'"),
    ):
        job.load(hosted)


def test_tls(serve, assert_serves):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=wafer"), datetime.timedelta(1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, chain, secret = serialization.Encoding.PEM, Path("cert.pem"), Path("key.pem")
    chain.write_bytes(
        draft.add_extension(hosts, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    secret.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    address = serve(token="t", certificate=Certificate(chain, secret)).address
    with pytest.raises(waferc.Error, match="WAFERC_TLS_CA is set if it uses TLS"):
        waferc.connect(str(address), Credentials("t"))
    assert_serves(address, Credentials("t", chain.read_bytes()))
    with pytest.raises(waferc.Error, match="no certificate with its key"):
        serve(certificate=Certificate(chain, chain))


def test_only_loopback_is_served_without_a_token(serve):
    assert not any(Address(host).is_loopback for host in ("0.0.0.0", "::", "node7", ""))
    # The name is refused before it is looked up, so nothing is bound.
    with pytest.raises(waferc.Error, match="needs a token"):
        serve(address=Address("wafer.invalid", 0))


def test_the_serve_command(serve_command, run, assert_serves):
    server, address = serve_command("--target", "12x12")
    assert_serves(address)
    code, said = run("waferc", "serve", "--port", address.partition(":")[2])
    assert code == 1 and "Address already in use" in said and "Traceback" not in said
    with waferc.connect(address).job() as job:
        server.terminate()
        assert server.wait(60) == 0
        with pytest.raises(waferc.Error, match=f"the system at {address}: the connection is lost"):
            job.open_inbox()


def test_an_unreachable_system_is_named(monkeypatch):
    assert connection_module.CONNECT_SECONDS < 10
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(waferc.Error, match=f"{address}: it cannot be reached .nothing listens"):
            waferc.connect(address)
        # Now the port takes connections, and never answers.
        port.listen()
        monkeypatch.setattr(connection_module, "CONNECT_SECONDS", 0.2)
        with pytest.raises(waferc.Error, match=r"no answer in 0\.2 s"):
            waferc.connect(address)


def test_a_wse3_serves_an_artifact_of_format_1(serve, shell):
    stored = Path(__file__).parent.parent / "fixtures" / "wse3-1"
    old = waferc.load(stored).target
    fabric = {"base": "wse3", "width": old.width, "height": old.height}
    Path("fabric.json").write_text(json.dumps(fabric))
    line = f"waferc run {stored} --input {stored}.inputs.npz -o out.npz"
    assert shell(f"{line} --cs_ip {serve('fabric.json').address}")[0] == 0
    for name, wanted in np.load("out.npz").items():
        np.testing.assert_allclose(
            wanted, waferc.load(stored).run(np.load(f"{stored}.inputs.npz"))[name]
        )
