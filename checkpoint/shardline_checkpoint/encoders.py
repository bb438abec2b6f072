"""Recognises an embedding model, a cross-encoder or a classifier by its small files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.options import Options, read_json

# By the key that older checkpoints use, in the order in which their results are joined.
POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")  # classes of torch.nn
_DEFAULT_TOKENS = 512
# These number their positions from the padding id plus one, and so hold two fewer.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


@dataclass(frozen=True)
class Dense:
    folder: Path
    inputs: int
    outputs: int
    bias: bool
    activation: str


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True, kw_only=True)
class EncoderLayout:
    task: Literal["embedding", "reranking", "classification"]
    vocab_size: int
    max_positions: int | None
    max_tokens: int  # where the checkpoint asks for a row to be cut
    width: int = 1  # values for each row
    pooling: tuple[str, ...] = ()
    head: tuple[Dense | Normalize, ...] = ()
    prompt: str = ""  # goes before every text
    lower_case: bool = False
    sigmoid: bool = False  # turns each logit into a score. A classifier without it has a softmax
    labels: tuple[str, ...] = ()  # of a classifier


def read_layout(folder: Path) -> EncoderLayout | None:
    """None for any other kind of model. Raises SetupError for an encoder that cannot run."""
    config, modules = Options.read(folder), _modules(folder)
    classes = [str(name) for name in config.get("architectures", list, [])]
    classifies = any(name.endswith("ForSequenceClassification") for name in classes)
    if not modules and not classifies:
        return None
    text = _optional(folder / "sentence_bert_config.json")
    model = _optional(folder / "config_sentence_transformers.json")
    pooling: tuple[str, ...] = ()
    head: tuple[Dense | Normalize, ...] = ()
    task: Literal["embedding", "reranking", "classification"]
    labels: tuple[str, ...] = ()
    if not classifies or len(modules) > 1:
        task, sigmoid = "embedding", False
        pooling, head, width = _embedding_modules(modules, bool(_prompt(model)))
    elif (width := len(names := _labels(config))) == 1:
        task, sigmoid = "reranking", _scores_with_sigmoid(config, model)
    else:
        task, labels = "classification", names
        sigmoid = config.raw("problem_type") == "multi_label_classification"
        if config.raw("problem_type") == "regression":
            raise _unsupported(f"it is a regression with {width} outputs")
    positions = _max_positions(config)
    return EncoderLayout(
        task=task,
        vocab_size=config.get("vocab_size", int),
        max_positions=positions,
        max_tokens=_max_tokens(folder, text, positions),
        width=width,
        pooling=pooling,
        head=head,
        prompt=_prompt(model),
        lower_case=text.get("do_lower_case", bool, False),
        sigmoid=sigmoid,
        labels=labels,
    )


def module_folders(folder: Path) -> list[Path]:
    """Those inside a sentence-transformers checkpoint."""
    return [place for _, place in _modules(folder) if place != folder]


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each module of a sentence-transformers checkpoint."""
    path = folder / "modules.json"
    if not path.is_file():
        return []
    try:
        entries = [(each["type"], Path(each["path"])) for each in json.loads(path.read_bytes())]
        modules = [(kind.rpartition(".")[2], folder / place) for kind, place in entries]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SetupError(f"{path} is not a list of modules. Download it again.") from None
    for kind, place in entries:
        if not kind.startswith("sentence_transformers.") or ".." in place.parts or place.root:
            raise _unsupported(f"its module {kind} is not one of sentence-transformers' own")
    if modules[:1] != [("Transformer", folder)]:
        raise _unsupported("its first module is not a Transformer at the top of the checkpoint")
    return modules


def _embedding_modules(
    modules: list[tuple[str, Path]], prompted: bool
) -> tuple[tuple[str, ...], tuple[Dense | Normalize, ...], int]:
    if [kind for kind, _ in modules[1:2]] != ["Pooling"]:
        raise _unsupported("its Transformer is not followed by a Pooling module")
    options = _required(modules[1][1] / "config.json")
    if prompted and not options.get("include_prompt", bool, True):
        options.refuse("include_prompt", "a default prompt is always pooled with the text")
    named = options.raw("pooling_mode") or [
        mode for key, mode in POOLINGS.items() if options.raw(key)
    ]
    modes = tuple(named or ["mean"]) if isinstance(named, list) else (named,)
    if any(mode not in POOLINGS.values() for mode in modes):
        options.refuse("pooling_mode", f"the choices are {', '.join(POOLINGS.values())}")
    older = options.optional("word_embedding_dimension", int)
    width = len(modes) * options.get("embedding_dimension", int, older)
    head: list[Dense | Normalize] = []
    for kind, folder in modules[2:]:
        if kind == "Dense":
            head.append(dense := _dense(folder))
            width = dense.outputs
        elif kind == "Normalize":
            head.append(Normalize())
        elif kind != "Dropout":
            raise _unsupported(f"it has a {kind} module")
    return modes, tuple(head), width


def _dense(folder: Path) -> Dense:
    options = _required(folder / "config.json")
    activation = options.get("activation_function", str, "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS:
        options.refuse("activation_function", f"the choices are {', '.join(ACTIVATIONS)}")
    if options.raw("use_residual"):
        options.refuse("use_residual", "a Dense module with a residual is not supported")
    sizes = options.get("in_features", int), options.get("out_features", int)
    return Dense(folder, *sizes, options.get("bias", bool, True), activation)


def _labels(config: Options) -> tuple[str, ...]:
    names = config.get("id2label", dict, {})
    count = len(names) or config.get("num_labels", int, 2)
    return tuple(str(names.get(str(number), f"LABEL_{number}")) for number in range(count))


def _scores_with_sigmoid(config: Options, model: Options) -> bool:
    name = (
        model.optional("activation_fn", str)
        or config.get("sentence_transformers", dict, {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function", str, "Sigmoid")
    )
    activation = str(name).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise _unsupported(f"its scores pass through {name}")
    return activation == "Sigmoid"


def _prompt(model: Options) -> str:
    name = model.optional("default_prompt_name", str)
    return str(model.get("prompts", dict, {}).get(name) or "")


def _max_positions(config: Options) -> int | None:
    positions = config.raw("max_position_embeddings") or config.raw("n_positions")
    if not isinstance(positions, int) or positions < 1:
        return None
    return positions - 2 * (config.get("model_type", str) in _OFFSET_POSITIONS)


def _max_tokens(folder: Path, text: Options, positions: int | None) -> int:
    asked = text.optional("max_seq_length", int)
    tokenizer = _optional(folder / "tokenizer_config.json").raw("model_max_length")
    if asked is None and isinstance(tokenizer, int) and 0 < tokenizer < 2**31:
        asked = tokenizer
    return min(filter(None, (asked, positions)), default=_DEFAULT_TOKENS)


def _required(path: Path) -> Options:
    return Options(read_json(path), str(path))


def _optional(path: Path) -> Options:
    return _required(path) if path.is_file() else Options({})


def _unsupported(reason: str) -> SetupError:
    return SetupError(f"This model cannot be served as an encoder: {reason}.")
