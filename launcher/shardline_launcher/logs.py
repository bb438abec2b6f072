"""The one log format of all the processes."""

import json
import logging
import sys
from datetime import UTC, datetime
from importlib import import_module

from shardline_proto.flags import LogFlags

# Users' text may reach a message; it must not be able to start a line or move a cursor.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}
_OWN = (
    "shardline_checkpoint",
    "shardline_launcher",
    "shardline_router",
    "shardline_shards",
    "__main__",
)


class Formatter(logging.Formatter):
    """A record may carry `fields`, a mapping that is written as keys or as name=value pairs,
    and the time at which its event `happened`.
    """

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(getattr(record, "happened", record.created), UTC)
        time = moment.isoformat(timespec="milliseconds")
        fields = {"message": record.getMessage(), **getattr(record, "fields", {})}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            line = {"timestamp": time, "level": record.levelname, "target": self._process}
            return json.dumps({**line, "fields": fields | ({"traceback": trace} if trace else {})})
        message = fields.pop("message").translate(_ESCAPES)
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        text = f"{time} {record.levelname:<7} {self._process}: {message}{pairs}"
        return f"{text}\n{trace}" if trace else text


def configure(process: str, flags: LogFlags) -> None:
    """Libraries log only their warnings, since their debug output can hold prompts and keys."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter(process, flags.json_output))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _OWN:
        logging.getLogger(name).setLevel(flags.log_level.upper())
    if flags.json_output:  # a download's bar would break the lines
        import_module("huggingface_hub.utils").disable_progress_bars()
