"""The exceptions that users see. Each message names a place, a cause and a remedy."""


class Error(Exception):
    """A mistake that the user can mend; the command line prints it without a traceback."""


class Fault(Error):
    """An artifact asks the wafer for something that it cannot do."""


class ShapeError(Error):
    """An operation's operands or attributes do not fit together."""
