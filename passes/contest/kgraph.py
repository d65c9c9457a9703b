"""Read a .kgraph file."""

import codecs
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from passes.contest.kernels import ARGUMENTS, Kernel
from wafer_model.errors import Error
from wafer_model.limits import MOST_FABRIC_SIDE, MOST_KGRAPH_LINE, MOST_SETTINGS_BYTES, read_at_most

_SIZES = ("width", "height", "memlimit")
_WEIGHTS = ("wdeltat", "wlength", "wadapter")
_PORTS = ("input", "output")
# Times and memory of larger kernels would overflow the 64-bit arrays that hold them.
_LARGEST_KERNEL = 2**50

_REFERENCE = r"(\w+)\s*\[\s*([0-9]{1,9})\s*\]"
_SETTING = re.compile(r"(\w+)\s*=\s*(.*)")
_NODE = re.compile(_REFERENCE + r"(.*)")
_END = _REFERENCE + r"\s*(?::\s*\w+\s*)?"
_EDGE = re.compile(rf"{_END}->\s*{_END}(?:,(?!.*->).*)?")
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*('[^']*'|"[^"]*"|\[[^\]]*\]|\S+)""")


@dataclass(frozen=True)
class KernelGraph:
    """Kernels in dependency order; `edges` are pairs of positions in `kernels`."""

    source: str
    kernels: tuple[Kernel, ...]
    edges: tuple[tuple[int, int], ...]
    width: int
    height: int
    memlimit: int
    wdeltat: float
    wlength: float
    wadapter: float


def read_kgraph(path: Path) -> KernelGraph:
    try:
        data = read_at_most(path, MOST_SETTINGS_BYTES, "a kernel graph")
    except OSError as error:
        raise Error(f"{path}: cannot be read ({error.strerror}); check the path") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments hold text outside ASCII, so a legacy encoding does no harm.
    return parse_kgraph(data.decode("utf-16" if wide else "utf-8-sig", "replace"), str(path))


def parse_kgraph(text: str, source: str = "kgraph") -> KernelGraph:
    reader = _Reader(source)
    for line, statement, in_comment in _statements(text, source):
        reader.read(line, statement, in_comment)
    return reader.graph()


def _statements(text: str, source: str) -> Iterator[tuple[int, str, bool]]:
    """(line, text, whether in a comment). The header is a comment, so comments are kept."""
    opened = 0
    for line, content in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if len(content) > MOST_KGRAPH_LINE:
            raise Error(
                f"{source}:{line}: this line is past the limit of {MOST_KGRAPH_LINE:,} characters; "
                "write one node or edge on each"
            )
        code = ""
        for piece in re.split(r"(\(\*|\*\))", content):
            if piece == "(*":
                opened = opened or line
            elif piece == "*)" and opened:
                opened = 0
            elif opened:
                yield line, piece.strip(), True
            else:
                code += " " + piece
        if code := code.strip(" \t\x1a").strip():
            yield line, code, False
    if opened:
        raise Error(f"{source}:{opened}: this comment never ends; close it with *)")


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.settings: dict[str, float] = {}
        self.node_lines: dict[int, int] = {}
        self.name_lines: dict[str, int] = {}
        self.kernels: dict[int, Kernel] = {}
        self.edges: list[tuple[int, int, int]] = []
        self.references: list[tuple[int, str, int]] = []

    def error(self, line: int, message: str) -> Error:
        return Error(f"{self.source}:{line}: {message}")

    def read(self, line: int, text: str, in_comment: bool) -> None:
        setting = _SETTING.fullmatch(text)
        if setting and setting[1].lower() in _SIZES + _WEIGHTS:
            self.read_setting(line, setting[1].lower(), setting[2])
        elif in_comment:
            return
        elif edge := _EDGE.fullmatch(text):
            self.edges.append((line, int(edge[2]), int(edge[4])))
            self.references += [(line, edge[end].lower(), int(edge[end + 1])) for end in (1, 3)]
        elif "->" not in text and (node := _NODE.fullmatch(text)):
            self.read_node(line, node[1].lower(), int(node[2]), node[3])
        else:
            raise self.error(
                line,
                f"cannot read {text[:50]!r}; write a node as dblock[1] f=64 h=7 w=7 name='k1' "
                "and an edge as dblock[1]:y -> dblock[2]:x",
            )

    def read_setting(self, line: int, key: str, text: str) -> None:
        if key in _SIZES:
            value = self.count(line, key, text)
            if key != "memlimit" and value > MOST_FABRIC_SIDE:
                raise self.error(
                    line, f"{key}={value} is too large; use {MOST_FABRIC_SIDE} or less"
                )
        elif re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?|\.[0-9]+", text):
            value = float(text)
        else:
            raise self.error(line, f"{key} is {text!r}; write a number that is 0 or more")
        if self.settings.setdefault(key, value) != value:
            raise self.error(line, f"{key} already has another value; keep one of them")

    def count(self, line: int, key: str, text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or int(text) < 1:
            raise self.error(
                line, f"{key} is {text!r}; write a whole number of 1 to 12 digits, not 0"
            )
        return int(text)

    def read_node(self, line: int, kind: str, index: int, text: str) -> None:
        if index in self.node_lines:
            first = self.node_lines[index]
            raise self.error(line, f"node {index} is already on line {first}; renumber one")
        self.node_lines[index] = line
        if kind in _PORTS:
            return
        if kind not in ARGUMENTS:
            raise self.error(line, f"unknown kernel {kind!r}; use {', '.join(ARGUMENTS)}")
        if stray := _ATTRIBUTE.sub("", text).strip():
            raise self.error(line, f"cannot read {stray[:50]!r}; write attributes as KEY=VALUE")
        given: dict[str, str] = {}
        for key, value in _ATTRIBUTE.findall(text):
            # The contest's own files name some nodes twice; the last name counts.
            if key.upper() != "NAME" and given.get(key.upper(), value) != value:
                raise self.error(line, f"{key} has two values; keep one of them")
            given[key.upper()] = value
        name = given.get("NAME", f"k{index}").strip("'\"")
        if not re.fullmatch(r"\w+", name):
            raise self.error(
                line, f"the name {name!r} cannot go in a .paint; use letters, digits and _"
            )
        if (first := self.name_lines.setdefault(name, line)) != line:
            raise self.error(line, f"the name {name} is already on line {first}; rename one")
        if missing := [key for key in ARGUMENTS[kind] if key not in given]:
            raise self.error(line, f"{name} lacks {', '.join(missing)}; add {missing[0]}=NUMBER")
        arguments = tuple(self.count(line, key, given[key]) for key in ARGUMENTS[kind])
        kernel = self.kernels[index] = Kernel(name, kind, arguments, line)
        if min(min(part) for part in kernel.parts) < 1:
            raise self.error(
                line, f"{name} has an empty part; use f >= 4, and h, w >= 2 in a cblock"
            )
        if max(math.prod(part) for part in kernel.parts) > _LARGEST_KERNEL:
            raise self.error(line, f"{name} is too large to place; check its sizes")

    def graph(self) -> KernelGraph:
        if not self.kernels:
            raise Error(f"{self.source}: has no kernels; add a conv, dblock or cblock node")
        if missing := [key for key in _SIZES + _WEIGHTS if key not in self.settings]:
            raise Error(
                f"{self.source}: the header lacks {', '.join(missing)}; "
                f"add a line {missing[0]}=NUMBER between (* and *)"
            )
        for line, kind, index in self.references:
            if index not in self.node_lines and kind not in _PORTS:
                raise self.error(line, f"{kind}[{index}] is not defined; add it or drop this edge")
        inner = [edge for edge in self.edges if set(edge[1:]) <= self.kernels.keys()]
        position = {index: place for place, index in enumerate(self.order(inner))}
        width, height, memlimit = (int(self.settings[key]) for key in _SIZES)
        wdeltat, wlength, wadapter = (self.settings[key] for key in _WEIGHTS)
        return KernelGraph(
            self.source,
            tuple(self.kernels[index] for index in position),
            tuple(sorted((position[source], position[sink]) for _, source, sink in inner)),
            width,
            height,
            memlimit,
            wdeltat,
            wlength,
            wadapter,
        )

    def order(self, edges: list[tuple[int, int, int]]) -> list[int]:
        """A dependency order that finishes one branch before it starts the next."""
        sinks: dict[int, list[int]] = {index: [] for index in self.kernels}
        waiting = dict.fromkeys(self.kernels, 0)
        for _, source, sink in edges:
            sinks[source].append(sink)
            waiting[sink] += 1
        ready = sorted((index for index in waiting if not waiting[index]), reverse=True)
        order = []
        while ready:
            order.append(ready.pop())
            for sink in sorted(sinks[order[-1]], reverse=True):
                waiting[sink] -= 1
                if not waiting[sink]:
                    ready.append(sink)
        if len(order) < len(self.kernels):
            raise self.cycle([edge for edge in edges if waiting[edge[1]]])
        return order

    def cycle(self, stuck: list[tuple[int, int, int]]) -> Error:
        feeder = {sink: (line, source) for line, source, sink in stuck}
        path = [stuck[0][2]]
        while path[-1] not in path[:-1]:
            path.append(feeder[path[-1]][1])
        loop = path[path.index(path[-1]) :][::-1]
        names = [self.kernels[index].name for index in loop]
        shown = " -> ".join(names if len(names) <= 8 else [*names[:4], "...", *names[-3:]])
        line = max(feeder[index][0] for index in loop)
        return self.error(line, f"the kernels form a cycle, {shown}; remove one of its edges")
