import json

import pytest

from shardline_checkpoint.errors import SetupError
from shardline_launcher.cli import shardline_parser
from tests.checkpoints import make_checkpoint


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*flags):
        target = make_checkpoint(tmp_path / "target")
        line = ["plan", "--model-id", target, "--gpu", "L4", "--json", *flags]
        arguments = shardline_parser().parse_args(list(map(str, line)))
        arguments.run(arguments)
        return json.loads(capsys.readouterr().out)["ranks"][0]

    return run


def test_its_weights_and_cache_are_counted(plan, tmp_path):
    alone, both = plan(), plan("--draft-model-id", tmp_path / "target")
    assert both["weights_bytes"] == 2 * alone["weights_bytes"]
    assert both["cache_bytes"] == 2 * alone["cache_bytes"]


@pytest.mark.parametrize(("family", "cause"), [("qwen3_next", "recurrent"), ("olmo2", "native")])
def test_what_cannot_draft_is_refused(plan, tmp_path, family, cause):
    with pytest.raises(SetupError, match=f"--draft-model-id .*{cause}"):
        plan("--draft-model-id", make_checkpoint(tmp_path / "draft", family))


def test_other_tokens_are_refused(plan, tmp_path):
    path = make_checkpoint(tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] = {text: n + 1 for text, n in tokenizer["model"]["vocab"].items()}
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match="its tokens are not those of"):
        plan("--draft-model-id", path.parent)


def test_a_head_that_is_not_there_or_has_a_rival_is_refused(plan, tmp_path):
    with pytest.raises(SetupError, match="--draft-head: this `llama` model has no"):
        plan("--draft-head")
    with pytest.raises(SetupError, match="only one of --draft-head and --draft-model-id"):
        plan("--draft-head", "--draft-model-id", tmp_path / "target")
