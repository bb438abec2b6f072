import sys

import pytest

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import locate
from shardline_checkpoint.onnx.graph import read_graph
from shardline_checkpoint.onnx.locate import choose_graph
from shardline_shards.programs.onnx_session import OnnxSession
from tests.onnx_files import write_graph
from tests.shards.encoders.test_parity import settled

EXPORTED = ["config.json", "onnx/model.onnx", "onnx/model_int8.onnx"]


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        (EXPORTED, None, "onnx/model.onnx"),
        (EXPORTED, "model_int8.onnx", "onnx/model_int8.onnx"),
        ([*EXPORTED, "model.safetensors"], None, None),
        ([*EXPORTED, "model.safetensors"], "model.onnx", "onnx/model.onnx"),
        (["config.pbtxt", "1/model.onnx"], None, "1/model.onnx"),
        (["1/model.onnx", "2/model.onnx"], "2/model.onnx", "2/model.onnx"),
        (EXPORTED, "Q4_0", None),
    ],
)
def test_which_file_is_meant(files, tag, chosen):
    assert choose_graph("m", files, tag) == chosen


def test_several_graphs_need_a_choice(tmp_path):
    for version in "12":
        write_graph(tmp_path / version / "model.onnx", "echo")
    with pytest.raises(SetupError, match=r"Its ONNX files: 1/model\.onnx, 2/model\.onnx"):
        locate(str(tmp_path), None, None)
    assert locate(f"{tmp_path}:2/model.onnx", None, None).graph == "2/model.onnx"


@pytest.mark.parametrize(
    ("graph", "line", "complaint"),
    [
        ("listed", "", "`xs` .* is sequence_type"),
        ("total", "--onnx-batch-axis true", "needs a free first axis"),
        ("echo", "--quantize int8", "--quantize is not supported"),
        ("echo", "--onnx-provider cuda,cpu", "must be NAME or NAME:OPTION=VALUE"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, graph, line, complaint):
    with pytest.raises(SetupError, match=complaint):
        settled(write_graph(tmp_path / "g.onnx", graph), line)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "has no outputs"),
        (b"<html>Not found</html>", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_file_that_is_no_graph_is_named(tmp_path, content, complaint):
    (tmp_path / "g.onnx").write_bytes(content)
    with pytest.raises(SetupError, match=complaint):
        settled(tmp_path / "g.onnx")


def test_missing_external_data_is_named(tmp_path):
    path = write_graph(tmp_path / "g.onnx", "lookup", external=True)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(SetupError, match=r"keeps weights in .*weights\.bin"):
        settled(path)


def test_a_provider_that_is_missing_is_an_error(tmp_path):
    path = write_graph(tmp_path / "g.onnx", "echo")
    model = settled(path, "--onnx-provider tensorrt:trt_fp16_enable=1 --onnx-provider cpu").program
    assert model.providers == (("tensorrt", {"trt_fp16_enable": "1"}), ("cpu", {}))
    with pytest.raises(SetupError, match=r"tensorrt is not in this onnxruntime, which has .*CPU"):
        OnnxSession(model, tmp_path, threads=1)


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SetupError, match=r"shardline\[onnx\]"):
        read_graph(tmp_path / "model.onnx")
