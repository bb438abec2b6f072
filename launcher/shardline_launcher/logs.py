"""The one log format of all the processes."""

import json
import logging
import sys
from dataclasses import dataclass
from datetime import UTC, datetime

# Users' text may reach a message; it must not be able to start a line or move a cursor.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}
_OWN = ("shardline_launcher", "shardline_router", "shardline_shards", "__main__")


@dataclass(frozen=True)
class LogSettings:
    level: str = "info"
    as_json: bool = False


class Formatter(logging.Formatter):
    """A record may carry `fields`, a mapping that is written as keys or as name=value pairs."""

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"message": record.getMessage(), **getattr(record, "fields", {})}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            line = {"timestamp": time, "level": record.levelname, "target": self._process}
            return json.dumps({**line, "fields": fields | ({"traceback": trace} if trace else {})})
        message = fields.pop("message").translate(_ESCAPES)
        pairs = "".join([f" {name}={_encode(value)}" for name, value in fields.items()])
        text = f"{time} {record.levelname:<7} {self._process}: {message}{pairs}"
        return f"{text}\n{trace}" if trace else text


def _encode(value: object) -> str:
    """As JSON. Every request has a line, and json.dumps is slow to start for one number."""
    return repr(value) if type(value) in (int, float) else json.dumps(value)


def configure(process: str, settings: LogSettings) -> None:
    """Libraries log only their warnings, since their debug output can hold prompts and keys."""
    # The format has no use for these, and finding them is most of what a record costs.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter(process, settings.as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _OWN:
        logging.getLogger(name).setLevel(settings.level.upper())
