import argparse
import json
import logging
import pickle
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from shardline_checkpoint.errors import SetupError
from shardline_launcher import logs
from shardline_launcher.cli import TGI_DEFAULTS, serve_parser
from shardline_launcher.config import manual
from shardline_launcher.config.files import read_pem
from shardline_launcher.config.hardware import place
from shardline_launcher.config.parsing import add_flags, read_flags, without_secrets
from shardline_launcher.config.settings import settle
from shardline_launcher.processes.listeners import bind_address
from shardline_proto import flags as declarations
from tests.checkpoints import make_checkpoint

# Every flag of TGI 3.3.7, with a value that TGI accepts. None marks a switch.
TGI_FLAGS = {
    "model-id": "org/model", "revision": "v2", "validation-workers": "3", "sharded": "true",
    "num-shard": "2", "quantize": "bitsandbytes-nf4", "speculate": "2", "dtype": "bfloat16",
    "kv-cache-dtype": "fp8_e5m2", "trust-remote-code": None, "max-concurrent-requests": "9",
    "max-best-of": "3", "max-stop-sequences": "9", "max-top-n-tokens": "9",
    "max-input-tokens": "99", "max-input-length": "99", "max-total-tokens": "200",
    "waiting-served-ratio": "1.2", "max-batch-prefill-tokens": "300",
    "max-batch-total-tokens": "400", "max-waiting-tokens": "7", "max-batch-size": "10",
    "cuda-graphs": "1,2,4", "hostname": "0.0.0.0", "port": "80", "prometheus-port": "9000",
    "shard-uds-path": "/tmp/tgi", "master-addr": "localhost", "master-port": "29500",
    "huggingface-hub-cache": "/data", "weights-cache-override": "/weights",
    "disable-custom-kernels": None, "cuda-memory-fraction": "0.9", "rope-scaling": "dynamic",
    "rope-factor": "2", "json-output": None, "otlp-endpoint": "http://localhost:4317",
    "otlp-service-name": "tgi", "cors-allow-origin": "https://a.example", "api-key": "secret",
    "watermark-gamma": "0.4", "watermark-delta": "3", "ngrok": None, "ngrok-authtoken": "token",
    "ngrok-edge": "edge", "tokenizer-config-path": "/config.json", "disable-grammar-support": None,
    "env": None, "max-client-batch-size": "8", "lora-adapters": "a,b", "usage-stats": "off",
    "payload-limit": "1000", "enable-prefill-logprobs": None, "graceful-termination-timeout": "5",
}  # fmt: skip


def parse(line="", **environment):
    parser = argparse.ArgumentParser()
    add_flags(parser, "serve")
    return read_flags(parser.parse_args(line.split()), environment)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"))  # 512 positions


@pytest.fixture
def settled(model):
    def settled(line=""):
        flags = parse(f"--model-id {model} --device cpu {line}")
        return settle(flags, place(flags.shards, {}))

    return settled


def test_all_54_flags_of_tgi_parse_from_the_command_line_and_the_environment():
    assert len(TGI_FLAGS) == 54
    for name, value in TGI_FLAGS.items():
        flags = parse(f"--{name} {value or ''}")
        assert flags != parse(), name
        in_environment = parse(**{name.upper().replace("-", "_"): value or "true"})
        assert in_environment == (parse() if name == "env" else flags), name


def test_auto_is_the_default_type(settled):
    [asked], [default] = (
        settled(line).models.values() for line in ("--dtype auto --kv-cache-dtype auto", "")
    )
    assert asked.model == default.model


def test_the_command_line_wins_and_an_empty_variable_is_unset():
    flags = parse("-p 1 --api-key a --api-key b", PORT="2", API_KEY="c", MAX_BATCH_SIZE="")
    assert (flags.server.port, flags.server.api_key) == (1, ("a", "b"))
    assert flags.limits.max_batch_size is None


@pytest.mark.parametrize(
    "environment",
    [
        {"HOSTNAME": "tgi-7d9f8-x2x"},
        {"HOSTNAME": "localhost"},
        {"PROMETHEUS_PORT": "tcp://10.0.0.1:9090"},
        {"LOG_LEVEL": "info,text_generation_router=debug"},
    ],
)
def test_what_a_platform_puts_in_the_environment_changes_nothing(environment):
    assert parse(**environment) == parse()


def test_a_hostname_is_bound_only_if_it_is_an_address():
    names = (None, "::1", "localhost", "tgi")
    assert [bind_address(name, "default") for name in names] == [
        *("default", "::1", "127.0.0.1", "default")
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-batch-size 0", "--max-batch-size must be a whole number from 1 .* not '0'"),
        ("--validation-workers 0", "--validation-workers must be"),
        ("--step-timeout nan", "--step-timeout must be a number above 0"),
        ("--quantize exl9", "--quantize must be one of int4, .* not 'exl9'"),
        ("--lora-adapters a=b,a=c", "two adapters are named a"),
        ("--max-loras 2", "need --lora-adapters or --enable-lora"),
        ("--kv-cache-dtype int8", "--kv-cache-dtype must be one of auto, fp8_e4m3fn, fp8_e5m2"),
        ("--max-input-tokens 9 --max-input-length 9", "older name"),
        ("--max-input-tokens 9 --max-total-tokens 9", r"\(9\) must be below --max-total-tokens"),
        ("--max-total-tokens 99 --max-batch-total-tokens 98", r"\(99\) must be at most"),
        ("--max-batch-prefill-tokens 99 --max-batch-total-tokens 98", r"\(99\) must be at most"),
        ("--max-total-tokens 513", r"\(513\) is above the model's context of 512"),
        ("--max-input-tokens 512", "above the model's context of 512"),
        ("--sharded true", "needs at least 2 shards"),
        ("--collectives nccl", "--collectives nccl needs --device cuda"),
        ("--api-key-file /no/such/file", "No such file"),
    ],
)
def test_a_mistake_is_refused_by_name(settled, line, message):
    with pytest.raises(SetupError, match=message):
        settled(line)


def test_a_mistake_in_the_environment_names_its_variable():
    with pytest.raises(SetupError, match=r"NUM_SHARD \(--num-shard\) must be .* not 'two'"):
        parse(NUM_SHARD="two")


def test_a_harmless_flag_warns_once(settled, caplog):
    settled("--master-port 29501 --usage-stats off")
    assert [message.split()[0] for message in caplog.messages] == ["--master-port", "--usage-stats"]


@pytest.mark.parametrize(
    ("line", "derived"),
    [
        ("", (511, 512, 4096)),
        ("--max-total-tokens 100", (99, 100, 4096)),
        ("--max-input-length 50", (50, 512, 4096)),
        ("--max-batch-total-tokens 300", (299, 300, 300)),
    ],
)
def test_limits_that_are_not_given_follow_from_the_rest(settled, line, derived):
    (model,) = settled(line).models.values()
    limits = model.router.limits
    assert derived == (
        *(limits.max_input_tokens, limits.max_total_tokens, limits.max_batch_prefill_tokens),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_key_file_is_read_as_people_save_it(settled, tmp_path, encoding):
    (tmp_path / "keys").write_bytes("one \r\n\r\n# the team\r\ntwo".encode(encoding))
    api = settled(f"--api-key zero --api-key-file {tmp_path}/keys").api
    assert api.api_keys == ("zero", "one", "two")


def test_an_empty_key_file_does_not_leave_the_server_open(settled, tmp_path):
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(SetupError, match="holds no key"):
        settled(f"--api-key-file {tmp_path}/keys")


WITH_OTHER_DECLARATIONS = """
import sys
from shardline_proto import flags
exec(sys.stdin.read(), vars(flags))
from shardline_launcher.cli import shardline_parser
from shardline_launcher.config import hardware, parsing, settings
asked = parsing.read_flags(shardline_parser().parse_args(), {"NEW_SERVER": "3"})
settled = settings.settle(asked, hardware.place(asked.shards, {}))
((name, model),) = settled.models.items()
router, shard = settled.router({name: ()}), model.shard(0, "", "")
served = router.models[name]
print(served.model.new_model, served.engine.new_shards, shard.new_shards, router.api.new_server)
"""


def test_a_flag_that_is_only_declared_reaches_its_processes(model):
    source = Path(declarations.__file__).read_text()
    for section in ("Model", "Shards", "Server"):
        title = f'    """{section}"""\n'
        source = source.replace(title, f'{title}    new_{section.lower()}: int = flag(PORT, "")\n')
    line = f"serve --model-id {model} --device cpu --new-model 1 --new-shards 2"
    command = [sys.executable, "-c", WITH_OTHER_DECLARATIONS, *line.split()]
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    assert run.stdout == "1 2 2 3\n", run.stderr


def test_secrets_reach_no_shard_and_no_repr(settled, tmp_path):
    (tmp_path / "keys").write_text("s3cret-file")
    line = f"--api-key s3cret-key --api-key-file {tmp_path}/keys --ngrok-authtoken s3cret-token"
    settings = settled(line)
    ((name, model),) = settings.models.items()
    router = settings.router({name: ()})
    assert b"s3cret" not in pickle.dumps(model.shard(0, "", ""))
    assert b"s3cret-key" in pickle.dumps(router) and b"s3cret-token" not in pickle.dumps(router)
    assert "s3cret" not in repr([settings, router, declarations.HostFlags(shard_secret="s3cret")])
    environment = dict.fromkeys(("API_KEY", "SHARD_SECRET", "NGROK_AUTHTOKEN", "HF_HOME"), "x")
    assert without_secrets(environment) == {"HF_HOME": "x"}


def test_text_cannot_forge_a_log_line():
    text = "a\nERROR b\x1b[2J\u2028"
    record = logging.makeLogRecord({"msg": text, "levelname": "INFO", "fields": {"id": text}})
    assert logs.Formatter("router", as_json=False).format(record).isprintable()
    line = logs.Formatter("router", as_json=True).format(record)
    assert line.isprintable() and json.loads(line)["fields"] == {"message": text, "id": text}


@pytest.mark.parametrize("value", [1, 0.25, True, None, 'é"\n', [1], {"a\n": {2: 1e-7}}, {}])
def test_a_field_is_written_as_json(value):
    record = logging.makeLogRecord({"msg": "", "levelname": "INFO", "fields": {"x": value}})
    assert logs.Formatter("router", as_json=False).format(record).endswith(f"x={json.dumps(value)}")


def test_a_line_has_the_time_of_its_event():
    formatter = logs.Formatter("router", as_json=True)
    for moment in (0.0, 1798761599.0625, 1798761599.875, 1798761600.0, 1798761599.5):
        expected = datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
        for name in ("created", "happened"):
            line = formatter.format(logging.makeLogRecord({name: moment}))
            assert json.loads(line)["timestamp"] == expected


def test_the_manual_has_the_current_flags():
    page = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    assert page.partition(manual.MARKER)[2] == manual.tables(), "run `make docs`"


def test_an_empty_certificate_file_is_refused(tmp_path):
    (tmp_path / "ca.pem").touch()
    with pytest.raises(SetupError, match=r"--shard-tls-ca .*ca.pem is not in PEM form"):
        read_pem("--shard-tls-ca", tmp_path / "ca.pem")


def test_the_standard_variable_names_the_service_unless_a_flag_does():
    def name(line="", **environment):
        return parse(line, **environment).server.otlp_service_name

    assert name(OTEL_SERVICE_NAME="") == "text-generation-inference.router"
    assert name(OTEL_SERVICE_NAME="a") == "a"
    assert name(OTEL_SERVICE_NAME="a", OTLP_SERVICE_NAME="b") == "b"
    assert name("--otlp-service-name c", OTEL_SERVICE_NAME="a") == "c"


def test_only_tgis_command_keeps_tgis_limits_on_a_request():
    def limits(api):
        return api.max_stop_sequences, api.max_top_n_tokens, api.max_client_batch_size

    arguments = serve_parser("tgi", print, TGI_DEFAULTS).parse_args([])
    assert limits(read_flags(arguments, {}).server) == (4, 5, 4)
    assert limits(read_flags(arguments, {}, {"max_top_n_tokens": 9}).server) == (4, 9, 4)
    assert limits(parse().server) == (32, 20, 128)
    assert parse().server.max_client_batch_size <= parse().limits.max_concurrent_requests
