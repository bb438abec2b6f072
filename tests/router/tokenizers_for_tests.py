"""Tiny tokenizers of the two kinds that decode differently, and chat templates of each style."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from shardline_router.config import ServedModel

CORPUS = [
    "The cat sat on the mat. 1, 2, 3, 4, 5, 6, 7, 8, 9",
    "Hello there, café 猫 🦊 naïve\n\nUser: what is the weather in Paris?",
    '{"name": "weather", "arguments": {"city": "Paris", "ok": true}}',
] * 3
SPECIAL = ["<unk>", "<s>", "</s>", "[TOOL_CALLS]"]
BOS, EOS = 1, 2

PLAIN_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ opening }}{% endif %}"
)


def tool_template(calls):
    """A template that lists the tools, and writes a message's calls as the Jinja `calls` does."""
    return (
        "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )


TOOL_TEMPLATES = {
    "hermes": tool_template(
        "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
        "{% endfor %}"
    ),
    "mistral": tool_template(
        "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"
        "{% if m.tool_calls[0].id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    ),
    "llama": tool_template(
        '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", '
        '"parameters": {{ f.arguments | tojson }}}'
    ),
    "plain": PLAIN_TEMPLATE,
}


def byte_level():
    """As GPT-2's: every token is a run of bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=350, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentence_piece():
    """As Llama 2's: a BOS, spaces as ▁, the first space dropped, and bytes for the rest."""
    words = ["▁", "▁The", "▁cat", "▁sat", "▁on", "▁the", "▁mat", "▁▁", "é", *"abcdeht.,"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    tokenizer = Tokenizer(models.Unigram([(p, -1.0) for p in pieces], 0, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def write_model(folder, tokenizer, template=PLAIN_TEMPLATE, tags=(), tokenizer_config_path=None):
    """`tags` become tokens that are not special, as Qwen's <tool_call> is."""
    tokenizer.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template})
    )
    return ServedModel(
        id="tests/tiny",
        name="tests/tiny",
        folder=folder,
        sha=None,
        pipeline_tag=None,
        vocab_size=tokenizer.get_vocab_size() + 3,  # models pad their vocabularies
        quantize=None,
        tokenizer_config_path=tokenizer_config_path,
        trust_remote_code=False,
    )
