"""Checks the IR after every stage, by the rules of `passes.manager.legality`."""

from collections.abc import Callable

from codegen.emit import emit_phase
from passes.manager.legality import check_legal
from passes.manager.stages import Instrument, Stage, T
from wafer_model.errors import Error
from waferc.debug.dumps import modules_after


class IllegalIR(Error):
    """A stage left IR that breaks a rule."""

    def __init__(self, stage: Stage, cause: str) -> None:
        super().__init__(f"{stage} left illegal IR: {cause.rstrip('.')}. Mend that stage.")
        self.cause = cause


class VerifyEach(Instrument):
    """Raises IllegalIR after the first stage that breaks a rule."""

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        result = proceed()
        for module in modules_after(stage, result):
            try:
                check_legal(module, stage.name, emit_phase)
            except Error as error:
                raise IllegalIR(stage, str(error)) from None
        return result
