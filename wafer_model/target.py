"""The hardware description shared by the compiler and both engines."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from wafer_model.errors import Error
from wafer_model.limits import MOST_FABRIC_SIDE, MOST_SETTINGS_BYTES, read_at_most
from wafer_model.spelling import suggestion

Origin = Literal["published", "fitted", "assumed", "chosen"]
TARGET_FORMAT = 1
_MOST_CAUSES = 5


def _constant(
    default: float, origin: Origin, meaning: str, least: int = 1, most: float = 1e6
) -> Any:
    return Field(
        default, ge=least, le=most, description=meaning, json_schema_extra={"origin": origin}
    )


class _Description(BaseModel, frozen=True):
    model_config = ConfigDict(extra="forbid")

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_values(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("true or false is no integer")
        return value


class Region(_Description, frozen=True):
    """A rectangle of PEs whose cores and routers are out of service."""

    x: int = Field(ge=0)
    y: int = Field(ge=0)
    width: int = Field(ge=1)
    height: int = Field(ge=1)

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at ({self.x}, {self.y})"


class Target(_Description, frozen=True):
    """A wafer. The defaults describe a WSE-2; docs/using/targets.md gives the sources."""

    name: str = "wse2"
    width: int = _constant(750, "published", "PEs from west to east", most=MOST_FABRIC_SIDE)
    height: int = _constant(994, "published", "PEs from north to south", most=MOST_FABRIC_SIDE)
    sram_bytes: int = _constant(49152, "published", "memory of a PE, code and data", most=2**30)
    clock_hz: int = _constant(850_000_000, "published", "cycles per second", most=1e12)
    colors: int = _constant(24, "published", "routable colors", least=2, most=32)
    ramp_cycles: int = _constant(2, "published", "latency between a core and its router", most=16)
    io_channels: int = _constant(60, "published", "most I/O channels on the east or west edge")
    io_pitch: int = _constant(16, "published", "rows from one I/O channel to the next")
    io_cycles_per_word: int = _constant(4, "published", "a channel's pace, from about 7 Gb/s")
    input_queues: int = _constant(8, "published", "a PE's queues from the fabric", least=2)
    output_queues: int = _constant(6, "published", "a PE's queues to the fabric")
    microthreads: int = _constant(8, "published", "transfers in flight on a PE", least=2, most=32)
    filters: int = _constant(3, "published", "streams of which a PE drops a part for free")
    color_swap: int = _constant(1, "published", "1 if routers change colors", least=0, most=1)
    rearm_cycles: int = _constant(30, "assumed", "resetting a merge before each use", least=0)
    rebind_cycles: int = _constant(0, "assumed", "giving a queue another color", least=0)
    add_rate: int = _constant(2, "published", "fp32 adds or moves per cycle")
    multiply_rate: int = _constant(1, "published", "fp32 multiplies or multiply-adds per cycle")
    half_multiply_rate: int = _constant(2, "published", "16-bit products into fp32 sums per cycle")
    short_multiply_rate: int = _constant(4, "published", "those into 16-bit sums per cycle")
    compare_rate: int = _constant(1, "published", "fp32 maxima per cycle; compares assumed equal")
    convert_rate: int = _constant(1, "published", "conversions per cycle")
    loop_start_cycles: int = _constant(41, "fitted", "start-up of a nested loop", least=0)
    vector_start_cycles: int = _constant(1, "fitted", "start-up of each vector in a loop", least=0)
    issue_cycles: int = _constant(4, "assumed", "start-up of any other instruction", least=0)
    instruction_bytes: int = _constant(32, "assumed", "code size of an instruction", least=0)
    runtime_bytes: int = _constant(2048, "assumed", "a PE's stack and library code", least=0)
    link_bytes_per_second: int = _constant(
        150 * 10**9, "published", "a wafer's link to others and the store, each way", most=1e15
    )
    link_latency_ns: int = _constant(5000, "assumed", "crossing such a link", least=0, most=1e9)
    store_bytes_per_second: int = _constant(
        1200 * 10**9, "assumed", "the weight store's reads and writes together", most=1e15
    )
    fixed_colors: tuple[Annotated[int, Field(ge=0, lt=32)], ...] = Field(
        default=(),
        description="colors on which routers cannot merge",
        json_schema_extra={"origin": "published"},
    )
    unusable: tuple[Region, ...] = ()

    @field_validator("unusable")
    @classmethod
    def _on_the_fabric(
        cls, regions: tuple[Region, ...], info: ValidationInfo
    ) -> tuple[Region, ...]:
        width, height = (info.data.get(side, MOST_FABRIC_SIDE) for side in ("width", "height"))
        for region in regions:
            if region.x + region.width > width or region.y + region.height > height:
                raise ValueError(f"the region {region} leaves the {width}x{height} fabric")
        return regions

    def unusable_mask(self) -> np.ndarray:
        """True at [y, x] for each PE that is out of service."""
        mask = np.zeros((self.height, self.width), bool)
        for region in self.unusable:
            mask[region.y : region.y + region.height, region.x : region.x + region.width] = True
        return mask

    @property
    def usable_pes(self) -> int:
        return self.width * self.height - int(np.count_nonzero(self.unusable_mask()))

    @property
    def free_bytes(self) -> int:
        """What programs may take of the memory of all usable PEs."""
        return self.usable_pes * (self.sram_bytes - self.runtime_bytes)

    @property
    def preset(self) -> "Target":
        """The wafer that this one is derived from. A renamed WSE-3 is known by its switches."""
        return (
            WSE3 if self.name.startswith("wse3") or self.fixed_colors == WSE3.fixed_colors else WSE2
        )

    @property
    def channel_rows(self) -> range:
        """The rows at which the host reaches the east and the west edge."""
        return range(0, self.height, self.io_pitch)[: self.io_channels]

    def origins(self) -> dict[str, Origin]:
        """Where each constant comes from; one that departs from its preset is "chosen"."""
        origins: dict[str, Origin] = {}
        for key, field in Target.model_fields.items():
            if isinstance(extra := field.json_schema_extra, dict):
                kept = getattr(self, key) == getattr(self.preset, key)
                origins[key] = extra["origin"] if kept else "chosen"  # pyright: ignore[reportArgumentType]
        return origins


WSE2 = Target()
WSE3 = Target(
    name="wse3",
    width=755,
    height=1170,
    io_channels=62,
    output_queues=8,
    color_swap=0,
    rebind_cycles=30,
    fixed_colors=(10, 11, 14, 15, 18, 19, 22, 23),
    add_rate=4,
    half_multiply_rate=4,
    short_multiply_rate=8,
    compare_rate=4,
    convert_rate=4,
)
PRESETS = {"wse2": WSE2, "wse3": WSE3}


def resolve_target(target: "str | Path | Target") -> Target:
    """The target named by `wse2`, `wse3`, `WxH` or the path of a JSON file."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | os.PathLike):
        raise Error(
            f"target: a {type(target).__name__} names no wafer. Give a name such as 'wse2' or "
            "'64x32', or a waferc.Target; example_inputs is a keyword."
        )
    text = str(target).strip()
    if text.lower() in PRESETS:
        return PRESETS[text.lower()]
    if size := re.fullmatch(r"(\d{1,9})\s*x\s*(\d{1,9})", text.lower()):
        width, height = int(size[1]), int(size[2])
        return _checked({"name": f"{width}x{height}", "width": width, "height": height}, text)
    if text.lower().endswith(".json") or os.path.isfile(text):
        return _read_target(Path(text))
    raise Error(
        f"target {text!r} is unknown. Use wse2, wse3, a size such as 64x32, or a JSON file."
    )


def _keyed_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for spelling, value in pairs:
        if (key := spelling.strip().lower()) in fields:
            raise ValueError(f"{key!r} appears twice")
        fields[key] = value
    return fields


def _read_target(path: Path) -> Target:
    try:
        fields = json.loads(
            read_at_most(path, MOST_SETTINGS_BYTES, "a target file"), object_pairs_hook=_keyed_once
        )
    except OSError as error:
        raise Error(f"{path}: {error.strerror}. Check the path of the target file.") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path}: not valid JSON ({error}). Correct the target file.") from None
    if not isinstance(fields, dict):
        raise Error(f'{path}: a target is a JSON object, such as {{"width": 64, "height": 32}}.')
    if (version := fields.pop("version", TARGET_FORMAT)) not in (TARGET_FORMAT, str(TARGET_FORMAT)):
        raise Error(f"{path}: target format {version!r} is unknown. Upgrade waferc.")
    base = str(fields.pop("base", "wse2")).strip().lower()
    if base not in PRESETS:
        raise Error(f"{path}: base {base!r} is unknown. Use wse2 or wse3.")
    named = {"name": f"{base}:{path.stem}"}
    return _checked(PRESETS[base].model_dump() | named | fields, str(path))


def _bad_region(path: tuple[int | str, ...], kind: str, message: str) -> str:
    place = "unusable" + "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path[1:])
    if "leaves the" in message:
        return f"{place}: {message.removeprefix('Value error, ')}"
    if len(path) > 2 and kind not in ("missing", "extra_forbidden"):
        return f"{place}: {message.lower()}"
    cause = {"missing": "is missing", "extra_forbidden": "is unknown"}.get(kind, "is malformed")
    return f'{place} {cause} (write [{{"x": 4, "y": 0, "width": 2, "height": 3}}, ...])'


def _checked(fields: dict[str, Any], place: str) -> Target:
    try:
        return Target(**fields)
    except ValidationError as error:
        causes = []
        for detail in error.errors():
            key = str(detail["loc"][0])
            if key == "unusable":
                causes.append(_bad_region(detail["loc"], detail["type"], detail["msg"]))
            elif detail["type"] == "extra_forbidden":
                hint = suggestion(key, Target.model_fields, "See docs/using/targets.md")
                causes.append(f"unknown key {key!r} ({hint})")
            else:
                causes.append(f"{key} is {detail['input']!r}: {detail['msg'].lower()}")
        raise Error(
            f"target {place}: {'; '.join(list(dict.fromkeys(causes))[:_MOST_CAUSES])}."
        ) from None
