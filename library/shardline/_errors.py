"""What the library raises."""


class Error(Exception):
    """The engine could not start, or has stopped."""


class RequestError(Error):
    """The engine refused a request, or failed on it. It goes on serving others."""
