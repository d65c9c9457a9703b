"""Assembles the hand-written kernels in this folder, and runs each on the cycle engine."""

from pathlib import Path

import numpy as np

import waferc


def main() -> None:
    for path in sorted(Path(__file__).parent.glob("*.mlir")):
        program = waferc.assemble(path)
        feeds = {port.name: np.ones(port.shape, port.dtype) for port in program.inputs}
        simulation = program.simulate(feeds, steps=1)
        print(f"{path.name}, with inputs of all ones:")
        for name, value in simulation.outputs.items():
            print(f"  {name} = {np.array2string(value, threshold=8)}")
        for span in simulation.timeline:
            if span.step == 0 and span.kernel == program.report["kernels"][0]["name"]:
                print(f"  cycles {span.start:4} to {span.end:4}: {span.name}")


if __name__ == "__main__":
    main()
