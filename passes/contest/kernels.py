"""The contest's kernels and what a tiling of one costs."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

# The arguments of each kind of kernel, in the order that a .paint file lists them.
ARGUMENTS = {"conv": "HWCKRSTU", "dblock": "HWF", "cblock": "HWF"}
# Each share of the output channels takes this many columns of PEs.
COLUMNS_PER_SHARE = 3


class Convolution(NamedTuple):
    """An H x W image of C channels, K filters of R x S, and the stride T."""

    H: int
    W: int
    C: int
    K: int
    R: int = 1
    S: int = 1
    T: int = 1

    @property
    def weights(self) -> int:
        return self.C * self.K * self.R * self.S

    @property
    def activations(self) -> int:
        return (self.W + self.S - 1) * (self.H + self.R - 1) * self.K


class Tiling(NamedTuple):
    """Into how many shares H and W are cut, and the C and K of each of the kernel's parts."""

    h: int
    w: int
    cs: tuple[int, ...]
    ks: tuple[int, ...]

    @property
    def size(self) -> tuple[int, int]:
        """Width and height before rotation."""
        return COLUMNS_PER_SHARE * sum(self.ks), self.h * self.w * (max(self.cs) + 1)


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    arguments: tuple[int, ...]
    line: int = 0

    @property
    def parts(self) -> tuple[Convolution, ...]:
        """The convolutions that stand side by side in this kernel."""
        if self.kind == "conv":
            return (Convolution(*self.arguments[:7]),)
        rows, columns, wide = self.arguments
        narrow = wide // 4
        if self.kind == "dblock":
            return (
                Convolution(rows, columns, wide, narrow),
                Convolution(rows, columns, narrow, narrow, 3, 3),
                Convolution(rows, columns, narrow, wide),
            )
        return (
            Convolution(rows, columns, wide // 2, narrow),
            Convolution(rows, columns, narrow, narrow, 3, 3, T=2),
            Convolution(rows // 2, columns // 2, narrow, wide),
            Convolution(rows, columns, wide // 2, wide, T=2),
        )

    def time(self, tiling: Tiling) -> Fraction:
        def of(part: Convolution, c: int, k: int) -> Fraction:
            steps = part.R * part.S
            for extent, shares in zip(part[:4], (tiling.h, tiling.w, c, k)):
                steps *= (extent + shares - 1) // shares
            return Fraction(steps, part.T**2)

        return max(map(of, self.parts, tiling.cs, tiling.ks))

    def memory(self, tiling: Tiling) -> int:
        tiles = tiling.h * tiling.w
        return max(
            (part.weights * tiles + part.activations * c) // (tiles * c * k)
            for part, c, k in zip(self.parts, tiling.cs, tiling.ks)
        )
