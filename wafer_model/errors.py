"""The exceptions that users see. Each message names a place, a cause and a remedy."""

# Starts the name of an output that is a check. The rest of the name is its message.
CHECK = "<check> "
_LINE_START, _LINE_END = 700, 300


def _shortened(line: str) -> str:
    if len(line) <= _LINE_START + _LINE_END:
        return line
    return f"{line[:_LINE_START]} ... {line[-_LINE_END:]}"


class Error(Exception):
    """A mistake that the user can mend; the command line prints it without a traceback."""

    def __str__(self) -> str:
        # Messages quote the input, which may be of any length. The place and the remedy stay.
        return "\n".join(map(_shortened, Exception.__str__(self).split("\n")))


class Fault(Error):
    """An artifact asks the wafer for something that it cannot do."""


class ShapeError(Error):
    """An operation's operands or attributes do not fit together."""
