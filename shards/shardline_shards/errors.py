"""Failures that an operator can put right."""


class SetupError(Exception):
    """The model, the flags and the machine do not go together.

    The message names the cause and the remedy, and is shown without a traceback.
    """


# torch raises a plain RuntimeError for most of these.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "alloc_failed", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError)
