"""Failures that an operator can put right."""


class SetupError(Exception):
    """The model, the flags and the machine do not go together.

    The message names the cause and the remedy, and is shown without a traceback.
    """
