"""Measures the report page of a real network on a whole WSE-2, with the IR of every stage."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

import waferc
from benchmarks import browser
from benchmarks.onnx_networks import NETWORKS, network

MOST_BYTES, MOST_SECONDS, OPENINGS = 5_000_000, 2, 5


def _compile(name: str, folder: Path) -> None:
    model, dims, _ = network(name)
    onnx.save(model, folder / "model.onnx")
    pins = [f"--dim={dim}={size}" for dim, size in dims.items()]
    line = ["compile", "model.onnx", "-o", name, "--dump-ir", "ir", *pins]
    subprocess.run(
        [sys.executable, "-m", "waferc", *line], cwd=folder, check=True, stdout=subprocess.DEVNULL
    )


def _openings(file: Path, complaints: list[str]) -> tuple[list[float], list[float]]:
    """Seconds on the clock, and the CPU seconds of the tab's process, which vary less with load."""
    waits, work = [], []
    with browser.chromium() as chromium:
        for _ in range(OPENINGS):
            page = browser.watched_page(chromium, file, complaints)
            tools = page.context.new_cdp_session(page)
            tools.send("Performance.enable")
            start = time.perf_counter()
            browser.open_report(page, file)
            waits.append(time.perf_counter() - start)
            metrics = tools.send("Performance.getMetrics")["metrics"]
            work += [metric["value"] for metric in metrics if metric["name"] == "ProcessTime"]
            page.close()
    return waits, work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="resnet50", choices=NETWORKS)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the files here")
    args = parser.parse_args()
    if not browser.find_chromium():
        sys.exit(browser.MISSING)
    complaints: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        _compile(args.name, folder)
        start, file = time.perf_counter(), folder / "report.html"
        waferc.save_report(folder / args.name, html=file, ir=folder / "ir")
        writing, size = time.perf_counter() - start, file.stat().st_size
        stages = [path.stat().st_size for path in (folder / "ir").glob("*.mlir")]
        times, work = _openings(file, complaints)
    print(f"{args.name}: {len(stages)} stages hold {sum(stages) / 1e6:.1f} MB of IR")
    print(f"page: {size / 1e6:.2f} MB (limit {MOST_BYTES / 1e6:g} MB), written in {writing:.1f} s")
    print(
        f"time to open: median {statistics.median(times):.2f} s, at most {max(times):.2f} s "
        f"of {OPENINGS} (limit {MOST_SECONDS} s)"
    )
    print(f"the tab's CPU time: median {statistics.median(work):.2f} s")
    print(f"console messages and requests: {complaints or 'none'}")
    sys.exit(size > MOST_BYTES or statistics.median(times) > MOST_SECONDS or bool(complaints))


if __name__ == "__main__":
    main()
