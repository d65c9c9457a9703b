"""Why an op has no nn form. An importer adds the place, and records a problem."""


class Refusal(Exception):
    """The model is at fault."""

    def __init__(self, cause: str, remedy: str = "Mend the model or export it again") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


class Unsupported(Refusal):
    """The op is valid, but PEs cannot compute it; the host may."""

    def __init__(self, cause: str, remedy: str = "Use only what `waferc ops` lists") -> None:
        super().__init__(cause, remedy)


class AlreadyReported(Exception):
    """An op cannot be imported because an earlier one could not."""


def dynamic_shape() -> Unsupported:
    return Unsupported(
        "a tensor's shape depends on data",
        "Keep shapes fixed: mask with `where` in place of boolean_mask, unique or nonzero",
    )
