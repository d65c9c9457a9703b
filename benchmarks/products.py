"""Seeded products of awkward sizes that take up to half of a fabric's memory, on two engines."""

import argparse
import sys
from typing import NamedTuple

import numpy as np

import waferc
from benchmarks.random_graphs import relative_error
from dialects.nn import Builder, TensorSpec
from wafer_model.target import WSE2, WSE3, Target

TOLERANCE, _WORD = 1e-4, 4


class Product(NamedTuple):
    """[batch, m, k] times [batch, k, n], whose second operand is fed or is a `constant`."""

    target: Target
    batch: int
    m: int
    k: int
    n: int
    constant: bool

    @property
    def memory_share(self) -> float:
        words = self.batch * (self.m * self.k + self.k * self.n + self.m * self.n)
        return _WORD * words / (self.target.usable_pes * self.target.sram_bytes)


def draw(seed: int, most_side: int) -> Product:
    """The sizes differ by factors of up to thousands, and the tensors fill 30% to 50%."""
    rng = np.random.default_rng(seed)
    width, height = rng.integers(1, most_side + 1, 2).tolist()
    target = (WSE3 if seed % 3 == 0 else WSE2).model_copy(update={"width": width, "height": height})
    batch, ratios = int(rng.choice([1, 1, 1, 3, 7])), np.exp(rng.uniform(0, 9, 3) * rng.random())
    share, constant = rng.uniform(0.3, 0.5), bool(rng.integers(2))
    sizes = (np.ceil(scale * ratios / ratios.max()) for scale in np.geomspace(1e7, 1, 3000))
    products = (Product(target, batch, *map(int, each), constant) for each in sizes)  # pyright: ignore
    return next(product for product in products if product.memory_share < share)


def check(product: Product, engine: str = "tiles") -> float:
    """The larger error of the fast engine and another, against NumPy in float64."""
    target, batch, m, k, n, constant = product
    rng, b = np.random.default_rng(0), Builder()
    x, y = (rng.standard_normal(shape, np.float32) for shape in ((batch, m, k), (batch, k, n)))
    feeds = {"x": x} if constant else {"x": x, "y": y}
    left, *right = (b.input(name, TensorSpec(a.shape, "float32")) for name, a in feeds.items())
    b.output("z", b.contract("bmk,bkn->bmn", left, *(right or [b.constant(y)])))
    program, expected = waferc.compile(b.module, target, mode="pipelined"), x.astype(float) @ y
    return max(relative_error(program.run(feeds, each)["z"], expected) for each in ("fast", engine))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--products", type=int, default=200)
    parser.add_argument("--most-side", type=int, default=13, help="of a fabric, in PEs")
    options, failures = parser.parse_args(), 0
    for seed in range(options.first, options.first + options.products):
        product = draw(seed, options.most_side)
        try:
            outcome = "" if (error := check(product)) <= TOLERANCE else f"is wrong by {error:.1e}"
        except waferc.Error as refusal:
            outcome = str(refusal)
        if outcome:
            failures, (target, *sizes) = failures + 1, product
            print(
                f"{seed}: {sizes} on {target.width}x{target.height} of a {target.name}, "
                f"{product.memory_share:.0%} full: {outcome}",
                flush=True,
            )
    print(f"{failures} of {options.products} products failed.")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
