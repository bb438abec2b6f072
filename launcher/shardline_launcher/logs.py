"""The one log format of all the processes."""

import json
import logging
import sys
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from time import gmtime, strftime

# Users' text may reach a message; it must not be able to start a line or move a cursor.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}
_OWN = (
    "shardline_checkpoint",
    "shardline_launcher",
    "shardline_router",
    "shardline_shards",
    "__main__",
)


@dataclass(frozen=True)
class LogSettings:
    level: str = "info"
    as_json: bool = False


class Formatter(logging.Formatter):
    """A record may carry `fields`, a mapping that is written as keys or as name=value pairs,
    and the time at which its event `happened`.
    """

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json
        self._second = -1, ""  # of the last record, and as text

    def format(self, record: logging.LogRecord) -> str:
        time = self._timestamp(getattr(record, "happened", record.created))
        fields = {"message": record.getMessage(), **getattr(record, "fields", {})}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            line = {"timestamp": time, "level": record.levelname, "target": self._process}
            return json.dumps({**line, "fields": fields | ({"traceback": trace} if trace else {})})
        message = fields.pop("message").translate(_ESCAPES)
        pairs = "".join([f" {name}={_encode(value)}" for name, value in fields.items()])
        text = f"{time} {record.levelname:<7} {self._process}: {message}{pairs}"
        return f"{text}\n{trace}" if trace else text

    def _timestamp(self, moment: float) -> str:
        second, millisecond = divmod(int(1000 * moment), 1000)
        if second != self._second[0]:
            self._second = second, strftime("%Y-%m-%dT%H:%M:%S", gmtime(second))
        return f"{self._second[1]}.{millisecond:03}+00:00"


def _encode(value: object) -> str:
    """As JSON. Every request has a line, and json.dumps is slow to start for one value."""
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    if isinstance(value, dict):
        pairs = [f"{_encode(str(key))}: {_encode(each)}" for key, each in value.items()]
        return "{" + ", ".join(pairs) + "}"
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
