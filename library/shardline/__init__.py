"""Shardline as a library. Only the names here are public: see docs/library.md."""

from shardline._errors import Error, RequestError
from shardline._llm import LLM
from shardline._results import Output, Result, ToolCall

__all__ = ["LLM", "Error", "Output", "RequestError", "Result", "ToolCall"]
