"""--chat-template, which holds a file's name or the template itself."""

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import from_home
from shardline_launcher.config.files import read_text


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def read_template(given: str | None) -> str | None:
    if given is None or is_template(given):
        return given
    path = from_home(given)
    if path.suffix == ".json":
        raise SetupError(f"--chat-template takes Jinja: give {path} as --tokenizer-config-path")
    if not is_template(text := read_text("--chat-template", path)):
        raise SetupError(f"--chat-template {path} holds no Jinja template")
    return text
