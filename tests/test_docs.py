"""The docs' links resolve, and their examples run as a reader would type them."""

import contextlib
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INDEX = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .*\n)?```(\w*)\n((?s:.*?))^```\n", re.MULTILINE)
# These install, or have targets of their own in the Makefile.
LEFT_OUT = re.compile(r"^(make|source|pip|python (-m )?benchmarks)\b.*\n", re.MULTILINE)
CONTINUES = {"sparsity.md": ROOT / "docs/using/estimator.md"}


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def test_links_resolve():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_index_lists_every_page():
    assert set(PAGES[1:]) - {INDEX} <= {path for path, _ in links(INDEX)}


def test_the_walkthrough_shows_what_each_stage_gives(tmp_path, monkeypatch):
    """Each line of an excerpt stands in the stage's IR, in order. `...` matches any text."""
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall((ROOT / "docs/internals/walkthrough.md").read_text())
    compiling = next(block for _, kind, block in blocks if kind == "python")
    Path("page.py").write_text(compiling)
    runpy.run_path("page.py")
    excerpts = [block.splitlines() for _, kind, block in blocks if kind == "mlir"]
    assert excerpts
    for heading, *shown in excerpts:
        (dump,) = Path("ir").glob(f"???-{heading.removeprefix('// after ')}.mlir")
        text = dump.read_text()
        lines = map(str.strip, text.splitlines())
        for line in shown:
            pattern = re.escape(line.strip()).replace(re.escape("..."), ".*")
            assert any(re.fullmatch(pattern, x) for x in lines), f"{heading}: {line}\n{text}"


def script(page):
    """One shell's worth: the page's commands in order, and then its Python blocks as one file."""
    commands = python = ""
    for source in filter(None, [CONTINUES.get(page.name), page]):
        for left_out, kind, block in BLOCK.findall(source.read_text()):
            if left_out:
                continue
            if kind == "python":
                python += block
            elif kind == "console":
                commands += "".join(re.findall(r"^\$ (.*\n)", block, re.MULTILINE))
            elif kind in ("sh", ""):
                commands += LEFT_OUT.sub("", block)
    if python:
        commands += f"cat > page.py <<'END'\n{python}END\npython page.py\n"
    return commands


# tests/waferc/debug/test_tutorials.py follows the tutorials.
EXAMPLES = [page for page in PAGES if script(page) and not page.name.startswith("tutorial")]


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    commands = script(page)
    if "openssl" in commands and not shutil.which("openssl"):
        pytest.skip("needs openssl")
    if "waferc serve" in commands:
        try:
            socket.create_server(("127.0.0.1", 9000)).close()
        except OSError:
            pytest.skip("port 9000 is taken, and the page would talk to its owner")
    for folder in ("examples", "tests/passes/contest"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("model_dir")
        )
    if "examples/small_onnx/make.py" in prose(page):
        commands = "python examples/small_onnx/make.py\n" + commands
    # A site's own file could send the launchers to its Slurm.
    (tmp_path / "csrun.yaml").write_text("scheduler: local\n")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CSRUN_CONFIG": str(tmp_path / "csrun.yaml"),
    }
    shell = subprocess.Popen(
        ["bash", "-exc", commands], cwd=tmp_path, env=environment, start_new_session=True
    )
    try:
        assert shell.wait(timeout=900) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # a server that the page left running
        shell.wait()
