"""Reads a batch's requests, one line at a time."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic_core import from_json

from shardline._errors import Error
from shardline._requests import CHAT, GENERATE
from shardline._results import Json

ROUTES = (CHAT.path, GENERATE.path, "/v1/responses", "/v1/messages", "/v1/embeddings", "/rerank")


class Line(NamedTuple):
    number: int  # as an editor shows it
    ordinal: int  # among those that are not blank, from 1
    text: str


class Request(NamedTuple):
    custom_id: object
    path: str
    body: Json


class BadLine(Exception):
    def __init__(self, message: str, custom_id: object) -> None:
        super().__init__(message)
        self.custom_id = custom_id


@dataclass(frozen=True)
class InputFile:
    path: Path
    options: Json  # for each request that lacks them
    chats: bool  # a bare prompt is a message from the user

    def lines(self) -> Iterator[Line]:
        """Each call reads the file again. A byte that is not UTF-8 spoils only its own line."""
        if self.path.exists() and not self.path.is_file():
            raise Error(f"{self.path} must be a file, which can be read more than once")
        try:
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.read(4))
            with self.path.open(encoding=encoding, errors="surrogateescape") as file:
                ordinal = 0
                for number, line in enumerate(file, 1):
                    # Files that were joined have a byte-order mark at each joint.
                    if (text := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                        ordinal += 1
                        yield Line(number, ordinal, text)
        except UnicodeDecodeError:
            raise Error(f"{self.path} is neither UTF-8 nor UTF-16") from None

    def result_id(self, line: Line) -> str:
        """It follows from all that decides the request, so a resumed run can tell its own."""
        key = json.dumps([line.ordinal, line.text, self.options, self.chats], sort_keys=True)
        return "batch_req_" + hashlib.sha256(key.encode()).hexdigest()[:24]

    def request(self, line: Line) -> Request:
        custom_id: object = f"request-{line.ordinal}"
        try:
            data = self._parse(line.text)
            custom_id = data.pop("custom_id", custom_id)
            path, body = _batch_line(data) if {"body", "url"} & data.keys() else self._plain(data)
            if (body := self.options | body).get("stream"):
                raise ValueError("a batch cannot have `stream`")
        except ValueError as error:
            raise BadLine(str(error), custom_id) from None
        return Request(custom_id, path, body)

    def _parse(self, text: str) -> Json:
        try:
            raw = text.encode()
        except UnicodeEncodeError:
            raise ValueError("it is not UTF-8") from None
        try:
            data = text if self.path.suffix.lower() == ".txt" else from_json(raw)
            json.dumps(data, allow_nan=False)  # 1e999 is read as infinite
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            raise ValueError(f"it is not JSON ({cause}). Plain text needs a .txt file") from None
        if not isinstance(data, dict | str):
            raise ValueError("it must be a JSON object or string")
        return {"prompt": data} if isinstance(data, str) else data

    def _plain(self, body: Json) -> tuple[str, Json]:
        if self.chats and isinstance(body.get("prompt"), str):
            body = CHAT.body(body.pop("prompt"), body)
        if not {"messages", "prompt"} & body.keys():
            raise ValueError("it needs `url` and `body`, or `messages`, or `prompt`")
        return CHAT.path if "messages" in body else GENERATE.path, body


def _batch_line(data: Json) -> tuple[str, Json]:
    if data.get("method", "POST") != "POST":
        raise ValueError("`method` must be POST")
    if data.get("url") not in ROUTES:
        raise ValueError(f"`url` must be one of {', '.join(ROUTES)}")
    if not isinstance(data.get("body"), dict):
        raise ValueError("`body` must be an object")
    return data["url"], data["body"]
