"""The bodies that /docs offers to send. None names a model, so each suits any server."""

from collections.abc import Mapping

_QUESTION = "What is the capital of France?"
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_CHAT = {"messages": _MESSAGES, "max_tokens": 64}
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
_WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": _CITY}
_PROMPT = "The capital of France is"
_GENERATE = {"inputs": _PROMPT, "parameters": {"max_new_tokens": 16}}
_TEXT_INPUT = {"text_input": _PROMPT, "parameters": {"max_tokens": 16}}
_TENSOR = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [_PROMPT]}
_RERANK = {"query": _QUESTION, "texts": ["Rome is in Italy.", "Paris is the capital of France."]}

# By path, and then by title.
EXAMPLES: Mapping[str, Mapping[str, object]] = {
    "/v1/chat/completions": {
        "A question": _CHAT,
        "A stream": {**_CHAT, "stream": True},
        "JSON that matches a schema": {
            **_CHAT,
            "response_format": {"type": "json_schema", "json_schema": {"schema": _CITY}},
        },
        "A call to a tool": {
            "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
            "tools": [{"type": "function", "function": _WEATHER}],
            "tool_choice": "required",
            "max_tokens": 64,
        },
    },
    "/v1/completions": {
        "A prompt": {"prompt": _PROMPT, "max_tokens": 16},
        "The logprobs of a prompt": {
            "prompt": _PROMPT,
            "max_tokens": 0,
            "echo": True,
            "logprobs": 1,
        },
    },
    "/v1/responses": {"A question": {"input": _QUESTION, "max_output_tokens": 64}},
    "/v1/responses/input_tokens": {"A question": {"input": _QUESTION}},
    "/v1/messages": {"A question": _CHAT},
    "/v1/messages/count_tokens": {"A question": {"messages": _MESSAGES}},
    "/v1/embeddings": {"Two texts": {"input": ["A cat sleeps.", "A kitten naps."]}},
    "/rerank": {"Two texts": _RERANK},
    "/v1/rerank": {"Two texts": _RERANK},
    "/v2/rerank": {"Two texts": {"query": _QUESTION, "documents": _RERANK["texts"]}},
    "/predict": {"A text": {"inputs": "I like it."}},
    "/": {"A prompt": _GENERATE},
    "/generate": {"A prompt": _GENERATE},
    "/generate_stream": {"A prompt": _GENERATE},
    "/tokenize": {"A prompt": {"inputs": _PROMPT}},
    "/detokenize": {"Three ids": {"tokens": [100, 101, 102]}},
    "/v1/load_lora_adapter": {"A folder": {"lora_name": "sql", "lora_path": "/adapters/sql"}},
    "/v1/unload_lora_adapter": {"An adapter": {"lora_name": "sql"}},
    "/update_weights_from_disk": {"A folder": {"model_path": "/checkpoints/step-100"}},
    "/chat_tokenize": {"A question": {"messages": _MESSAGES}},
    "/invocations": {"A prompt": _GENERATE, "A question": _CHAT},
    "/v2/models/{model}/infer": {
        "A prompt": {"inputs": [_TENSOR], "parameters": {"max_tokens": 16}}
    },
    "/v2/models/{model}/generate": {"A prompt": _TEXT_INPUT},
    "/v2/models/{model}/generate_stream": {"A prompt": _TEXT_INPUT},
}
