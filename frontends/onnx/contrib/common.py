"""What onnxruntime's ops share."""

from frontends.refusals import Unsupported


def require_unused(*inputs: object, **options: object) -> None:
    """Refuses by name an option that is turned on, among those that have no form here."""
    if any(item is not None for item in inputs):
        raise Unsupported("it has an optional input that is not supported")
    for name, value in options.items():
        if value not in (None, 0, "NONE"):
            raise Unsupported(f"its {name} is not supported")
