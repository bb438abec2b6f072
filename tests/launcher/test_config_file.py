import argparse
from pathlib import Path

import pytest

from shardline_checkpoint.errors import SetupError
from shardline_launcher.config import hardware
from shardline_launcher.config.config_file import ConfigFile
from shardline_launcher.config.parsing import add_flags, read_flags
from shardline_launcher.config.settings import settle_file
from shardline_router.signature import TensorSpec
from tests import gguf_files
from tests.checkpoints import make_checkpoint
from tests.encoder_checkpoints import make_embedder

scratch = gguf_files.scratch
EMBED = '[models.embed]\nmodel-id = "embedder"\n'
FUNCTION = (
    '[pipelines.f]\nfunction = "code.py:f"\ninputs = { x = "FP32" }\noutputs = { y = "BYTES" }\n'
)
# The form in which this file was first released. Whatever is added later, it keeps its meaning.
FIRST_FORM = """
port = 8080
api-key = ["one", "two"]
queue-timeout = 30

[models.embed]
model-id = "embedder"
max-batch-size = 400
max-queue-delay-ms = 2.5

[models.chat]
model-id = "./generator"
cuda-graphs = [1, 2]
prefix-caching = false

[pipelines.f]
function = "code.py:f"
inputs = { x = { datatype = "FP32", dims = [-1] } }
outputs = { y = "BYTES" }
max-batch-size = 16

[pipelines.all]
outputs = ["y", "text"]
[[pipelines.all.steps]]
model = "f"
input-map = { x = "embedding" }
[[pipelines.all.steps]]
model = "embed"
[[pipelines.all.steps]]
model = "chat"
output-map = { text_output = "text" }
parameters = { max_tokens = 5 }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    make_embedder(folder / "embedder")
    make_checkpoint(folder / "generator")
    functions = ["async def f(inputs, call)", "def plain(inputs, call)", "async def one(inputs)"]
    (folder / "code.py").write_text("".join(f"{head}: ...\n" for head in functions))
    return folder


@pytest.fixture
def load(folder):
    def load(text, line="", encoding="utf-8", **environment):
        (folder / "s.toml").write_bytes(text.encode(encoding))
        add_flags(parser := argparse.ArgumentParser(), "serve")
        file = ConfigFile(folder / "s.toml")
        flags = read_flags(parser.parse_args(line.split()), environment, file.settings)
        return settle_file(flags, file, environment)

    return load


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_the_first_form_of_the_file(load, folder, newline, encoding):
    settings = load(FIRST_FORM.replace("\n", newline), encoding=encoding)
    assert (settings.flags.server.port, settings.api.api_keys) == (8080, ("one", "two"))
    embed, chat = settings.models["embed"], settings.models["chat"]
    limits = embed.router.limits
    assert (limits.max_batch_size, limits.max_queue_delay, limits.queue_timeout) == (
        400,
        0.0025,
        30,
    )
    assert chat.checkpoint.folder == folder / "generator"
    assert (chat.flags.shards.cuda_graphs, chat.router.engine.prefix_caching) == ((1, 2), False)
    assert settings.pipelines["f"].limits.max_batch_size == 16
    text = TensorSpec("BYTES")
    assert settings.pipelines["all"].signature == ({"text_input": text}, {"y": text, "text": text})


def test_the_command_line_and_the_environment_win_at_the_top_but_not_in_a_table(load):
    settings = load(FIRST_FORM, "--port 1 --max-batch-size 7", QUEUE_TIMEOUT="5")
    limits = [model.router.limits for model in settings.models.values()]
    assert settings.flags.server.port == 1
    assert [(each.max_batch_size, each.queue_timeout) for each in limits] == [(400, 5), (7, 5)]
    assert settings.pipelines["all"].limits.max_batch_size is None


def test_a_step_s_parameters_may_be_spelled_like_the_other_keys(load):
    settings = load(FIRST_FORM.replace("max_tokens", "max-tokens"))
    assert settings.pipelines["all"].body[2].parameters == {"max_tokens": 5}


def steps(*tables):
    return f"{EMBED}{FUNCTION}[pipelines.p]\nsteps = [{', '.join(tables)}]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "is empty"),
        ("[models.embed\n", r"not valid TOML: .*line 1"),
        ("port =\xa080", r"line 1, column 7\)\. That character is a no-break space"),
        ("api-key = “one”", r"is a left double quotation mark"),
        (EMBED + "max-batch-sise = 4", r"toml, models.embed.max-batch-sise: .*max-batch-size\?"),
        (
            EMBED + "\n# why\nmax-batch-size = 0",
            r"embed.max-batch-size: .*a whole number from 1",
        ),
        (EMBED + "max-batch-size = [\n4,\n]", r"models.embed.max-batch-size: .*not a list"),
        (
            EMBED + "max-batch-size = 4\nmax_batch_size = 5",
            r"max_batch_size: .*given twice",
        ),
        (EMBED + "port = 80", r"toml, models.embed.port: .*above the first table"),
        (EMBED + "num-shard = 2", r"toml, models.embed: .*runs on one shard"),
        ("api-key = true", r"toml, api-key: it must be some text, not true"),
        ("api-key = []", r"toml, api-key: it needs at least one value"),
        (EMBED + "revision = 1.10", r"toml, models.embed.revision: .*in quotes"),
        ("[model.embed]", r"toml, model: .*Did you mean models\?"),
        ("[[models]]", r"toml, models: it must be a table"),
        ("[models.embed]", r"toml, models.embed: it needs a model-id"),
        ('[models."a/b"]', r"toml, models.a/b: a name has"),
        ('revision = "v2"\n' + EMBED, r"--revision belongs in a \[models.NAME\]"),
        (EMBED + "[pipelines.embed]", r"toml, pipelines.embed: a model has that name"),
        (EMBED + "[pipelines.p]", r"either `steps` or a `function`"),
        (steps('{ model = "embd" }'), r"toml, pipelines.p.steps\[0\].model: .*mean embed\?"),
        (steps('"embed"'), r"steps\[0\]: it must be a table"),
        (steps('{ model = "p" }'), r"it calls itself: p <- p"),
        (steps('{ model = "embed", input-map = { txt = "a" } }'), r"no `txt` there, only text"),
        (steps('{ model = "embed" }', '{ model = "embed" }'), r"steps\[1\]: .*given twice"),
        (
            steps('{ model = "embed" }', '{ model = "f", input-map = { x = "embedding" } }'),
            r"steps\[1\]: `embedding` is FP32 \[n, 32\], and f takes FP32 \[n\]",
        ),
        (steps('{ model = "f", output-map = { y = "x" } }'), r"`x` is BYTES"),
        (
            FUNCTION + "max-queue-delay-ms = 5",
            r"f.max-queue-delay-ms: without a max-batch",
        ),
        (FUNCTION.replace(":f", ":g"), r"toml, pipelines.f.function: .*has no `g`"),
        (FUNCTION.replace(":f", ":plain"), r"async def plain"),
        (FUNCTION.replace(":f", ":one"), r"async def one\(inputs, call\)"),
        (FUNCTION.replace("code", "gone"), r"cannot read .*gone.py"),
        (FUNCTION.replace("FP32", "float"), r"toml, pipelines.f.inputs.x: the datatypes are"),
    ],
)
def test_a_mistake_is_reported_with_its_place(load, text, message):
    with pytest.raises(SetupError, match=message):
        load(text)


def test_mistakes_come_before_any_model_is_looked_for(load):
    with pytest.raises(SetupError, match="there is no `other`"):
        load('[models.a]\nmodel-id = "/nowhere"\n[pipelines.p]\nsteps = [{ model = "other" }]')


def test_models_get_their_own_gpus_or_must_say_how_to_share_one(load, monkeypatch):
    gpus = {str(n): hardware.Gpu(f"GPU-{n}", "card", 80 << 30) for n in range(2)}
    monkeypatch.setattr(hardware, "installed_gpus", lambda: gpus)
    models = load(FIRST_FORM, "--device cuda").models.values()
    assert [model.placement.gpus_of(0)[0].id for model in models] == ["GPU-0", "GPU-1"]
    del gpus["1"]
    with pytest.raises(SetupError, match=r"models\.chat: the models have to share a GPU"):
        load(FIRST_FORM, "--device cuda")
    models = load(FIRST_FORM, "--device cuda --cuda-memory-fraction 0.8").models.values()
    assert [model.placement.gpus_of(0)[0].id for model in models] == ["GPU-0", "GPU-0"]


def test_the_example_is_a_valid_file():
    file = ConfigFile(Path(__file__).parents[2] / "examples/rag/shardline.toml")
    assert file.models == ["embed", "rerank", "chat"]


@pytest.mark.parametrize("model_id", ["files/m-Q8_0.gguf", "files:Q8_0"])
def test_a_gguf_file_is_found_beside_the_config_file(folder, load, model_id):
    (folder / "files").mkdir(exist_ok=True)
    gguf_files.write_gguf(folder / "generator", folder / "files" / "m-Q8_0.gguf", ["Q8_0"])
    served = load(f'[models.chat]\nmodel-id = "{model_id}"\n').models["chat"].router.model
    assert (served.id, served.quantize) == (str(folder / model_id), "gguf")
