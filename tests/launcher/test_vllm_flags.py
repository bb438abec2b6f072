"""Command lines of `vllm serve`, with only the program's name changed."""

import shlex

import pytest

from shardline_checkpoint.errors import SetupError
from shardline_launcher.cli import shardline_parser
from shardline_launcher.config.config_file import ConfigFile
from shardline_launcher.config.hardware import place
from shardline_launcher.config.parsing import read_flags
from shardline_launcher.config.settings import settle, settle_file
from shardline_launcher.config.vllm_line import translate
from shardline_proto import vllm_flags
from tests.checkpoints import make_checkpoint

TEMPLATE = "{% for m in messages %}é {{ m.content }}\n{% endfor %}"


def parse(line, **environment):
    return read_flags(shardline_parser().parse_args(["serve", *shlex.split(line)]), environment)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("org/m --host 0.0.0.0 --port 8000", "--model-id org/m --hostname 0.0.0.0 --port 8000"),
        ("--trust-remote-code org/m -p80", "--model-id org/m --trust-remote-code --port 80"),
        ("-p80 org/m", "--model-id org/m --port 80"),
        ("--model org/m -tp 2 -dp=3", "--model-id org/m --num-shard 2 --num-replicas 3"),
        ("--tensor_parallel_size=4 org/a_b", "--model-id org/a_b --num-shard 4"),
        ("--max-model-len 8K", "--max-total-tokens 8192"),
        ("--max-model-len 25.6k", "--max-total-tokens 25600"),
        ("--max-model-len -1 --generation-config auto --no-enforce-eager", ""),
        ("--gpu-memory-utilization 0.9", "--cuda-memory-fraction 0.9"),
        ("--max-num-seqs 16", "--max-batch-size 16"),
        (
            "--max-num-seqs 256 -dp 2",
            "--max-batch-size 256 --num-replicas 2 --max-concurrent-requests 1024",
        ),
        ("--dtype half --kv-cache-dtype fp8", "--dtype float16 --kv-cache-dtype fp8_e4m3fn"),
        ("-q bitsandbytes --enforce-eager", "--quantize bitsandbytes-nf4 --cuda-graphs 0"),
        ("--no-enable-prefix-caching", "--prefix-caching false"),
        ("--generation-config vllm", "--ignore-generation-config"),
        ("--enable-auto-tool-choice m --tool-call-parser hermes -pp 1", "--model-id m"),
        ("m --api-key a b", "--model-id m --api-key a --api-key b"),
        ("""--allowed-origins '["a", "b"]'""", "--cors-allow-origin a --cors-allow-origin b"),
        (
            "m --served-model-name a b c",
            "--model-id m --served-model-name a --served-model-alias b --served-model-alias c",
        ),
        ("--served-model-name a --served-model-name b", "--served-model-name b"),
    ],
)
def test_a_line_means_what_our_own_flags_do(theirs, ours):
    assert parse(theirs) == parse(ours)


def test_values_reach_the_flags_unchanged():
    flags = parse("m --api-key=-a=b --chat-template '--x {{ a_b }}'", MAX_CONCURRENT_REQUESTS="9")
    assert (flags.server.api_key, flags.model.chat_template) == (("-a=b",), "--x {{ a_b }}")
    flags = parse("--max-num-seqs 256", MAX_CONCURRENT_REQUESTS="9")
    assert (flags.limits.max_batch_size, flags.limits.max_concurrent_requests) == (256, 9)


@pytest.mark.parametrize(
    ("line", "hints"),
    [
        ("m --cpu-offload-gb 4 --hf-token s3cret", ["use --quantize", "Set HF_TOKEN"]),
        ("m -cc.mode=3 -O3", ["--compilation-config is vLLM's", "--optimization-level is"]),
        ("m --no-enable-expert-parallel", ["--tensor-parallel-size is the one way"]),
        ("m -pp 2", ["--pipeline-parallel-size may only be 1"]),
        ("m -tp two", ["--tensor-parallel-size must be a whole number"]),
        ("m --max-model-len", ["--max-model-len needs a value"]),
        ("m --enforce-eager=false", ["--enforce-eager takes no value"]),
        ("m --allowed-origins []", ["a JSON list of origins"]),
        ("--config serve.yaml", ["takes a TOML file"]),
        ("--api-key s3cret org/m", ["name the model before it"]),
        ("m --model n", ["a word too many"]),
        ("m --port 1 s3cret", ["a word too many"]),
        ("m --no-such-flag 3", ["unrecognized arguments: --no-such-flag 3"]),
    ],
)
def test_every_fault_of_a_line_is_named_at_once(line, hints, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    said = capsys.readouterr().err
    assert [hint for hint in hints if hint not in said] == []
    assert "s3cret" not in said


def test_the_log_is_told_what_was_renamed_and_what_does_nothing():
    line = translate(["m", "-tp", "2", "--dtype", "half", "--tool-call-parser", "hermes"])
    assert line.renamed == {"--tensor-parallel-size": "--num-shard"}
    assert [each.partition(".")[0] for each in line.warnings] == [
        "--tool-call-parser has no effect"
    ]


def test_each_flag_is_in_one_table_and_each_alias_has_a_target():
    names = [*vllm_flags.ALIASES, *vllm_flags.IDLE, *vllm_flags.HINTS]
    assert len(names) == len(set(names))
    assert set(vllm_flags.SHORT.values()) <= set(names)
    for name, alias in vllm_flags.ALIASES.items():
        line = translate(["m", name, *["1"] * (alias.arity != "none")])
        assert line.errors or any(word.startswith(alias.target) for word in line.words), name


def template_of(model, given):
    flags = parse(f"{model} --device cpu --chat-template {shlex.quote(str(given))}")
    [settings] = settle(flags, place(flags.shards, {})).models.values()
    return settings.router.model.chat_template


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_is_a_file_or_its_text(model, tmp_path, encoding):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding=encoding)
    assert template_of(model, tmp_path / "chat.jinja") == template_of(model, TEMPLATE) == TEMPLATE


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "No such file"), ("empty", "no Jinja template"), ("a.json", "--tokenizer-config")],
)
def test_a_file_that_is_no_template_is_refused(model, tmp_path, name, message):
    (tmp_path / "empty").touch()
    with pytest.raises(SetupError, match=message):
        template_of(model, tmp_path / name)


def test_in_a_config_file(model, tmp_path):
    def settled(alias):
        table = f'model-id = "{model}"\n'
        text = (
            f'[models.a]\n{table}chat-template = "chat.jinja"\nserved-model-alias = ["{alias}"]\n'
        )
        (tmp_path / "c.toml").write_text(f"{text}[models.b]\n{table}")
        return settle_file(parse("--device cpu"), ConfigFile(tmp_path / "c.toml"), {}).models

    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-8")
    assert [each.router.model.chat_template for each in settled("c").values()] == [TEMPLATE, None]
    with pytest.raises(SetupError, match=r"models\.a: the alias b is another model's name"):
        settled("b")
