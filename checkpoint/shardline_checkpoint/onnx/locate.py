"""Which of a repository's files is the graph."""

from collections.abc import Collection
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import has_weights

SUFFIX = ".onnx"
_USUAL = ("model.onnx", "onnx/model.onnx")


def is_onnx(path: Path) -> bool:
    return path.suffix == SUFFIX and path.is_file()


def graphs_in(folder: Path) -> list[str]:
    """Exporters use a folder named `onnx`, and Triton one named for the version."""
    paths = (*folder.glob(f"*{SUFFIX}"), *folder.glob(f"*/*{SUFFIX}"))
    return [str(path.relative_to(folder)) for path in paths if path.is_file()]


def choose_graph(model: str, available: Collection[str], tag: str | None) -> str | None:
    """None if other weights are meant. Without a tag, those come first."""
    graphs = sorted(name for name in available if name.endswith(SUFFIX))
    if tag is None:
        if not graphs or has_weights(available):
            return None
        matches = [name for name in _USUAL if name in graphs][:1] or graphs
    elif tag.endswith(SUFFIX):
        matches = [tag] if tag in graphs else [g for g in graphs if g.endswith(f"/{tag}")]
    else:
        return None
    if len(matches) != 1:
        choices = ", ".join(graphs) or "none"
        raise SetupError(f"Choose a graph, as in {model}:model.onnx. Its ONNX files: {choices}.")
    return matches[0]
