"""Failures that an operator can put right."""


class SetupError(Exception):
    """The model, the flags and the machine do not go together.

    The message names the cause and the remedy, and is shown without a traceback.
    """


class RefusedOption(SetupError):
    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def first_line(error: Exception) -> str:
    """A library's complaint, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
