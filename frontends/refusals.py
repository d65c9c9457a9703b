"""Why an op or a value has no nn form."""

NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


class AlreadyReported(Exception):
    """A region needs a value whose op has been refused."""


def dynamic_shape() -> Unsupported:
    return Unsupported(
        "a tensor's shape depends on data",
        "Keep shapes fixed: mask with `where` in place of boolean_mask, unique or nonzero",
    )
