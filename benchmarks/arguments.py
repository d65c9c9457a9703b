"""The command line of a benchmark that has named cases."""

import argparse
from collections.abc import Collection

from wafer_model.spelling import suggestion


def case_parser(description: str | None, cases: Collection[str]) -> argparse.ArgumentParser:
    """Its `names` are the cases to run, by default all."""

    def case(name: str) -> str:
        if name not in cases:
            raise argparse.ArgumentTypeError(f"there is no case {name}. {suggestion(name, cases)}")
        return name

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", type=case, default=list(cases), help=f"any of {', '.join(cases)}"
    )
    return parser
