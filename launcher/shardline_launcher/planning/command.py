"""Reads the command's flags, and prints the plan."""

import argparse
import json
import math
import os
import re
from dataclasses import asdict, replace

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import from_home
from shardline_checkpoint.host import total_memory
from shardline_checkpoint.hub import Checkpoint, is_on_disk
from shardline_launcher.config import hardware
from shardline_launcher.config.fit import Fit
from shardline_launcher.config.limits import least_cache_tokens, least_total_tokens
from shardline_launcher.config.models import check_flags, settle_model
from shardline_launcher.config.parsing import add_flags
from shardline_launcher.config.reload import read_command
from shardline_launcher.planning.cards import CARDS
from shardline_launcher.planning.plan import Plan, make_plan
from shardline_proto.flags import Flags
from shardline_router.config import GeneratorConfig

_UNITS = {"MB": 10**6, "GB": 10**9, "MIB": 1 << 20, "GIB": 1 << 30}


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("The machine; by default, this one").add_argument
    add("--gpu", type=str.upper, choices=CARDS, help="Sets the next two")
    add("--gpu-memory", type=_size, metavar="SIZE", help="Of each GPU, as in 80GiB or 24GB")
    add("--bandwidth", type=_positive, metavar="X", help="Of each GPU, or of the host, in GB/s")
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON")
    add_flags(parser, "serve")
    parser.set_defaults(run=plan)


def plan(arguments: argparse.Namespace) -> int:
    flags, file = read_command(arguments)
    if file and file.has_tables:
        raise SetupError(f"a plan is of one model, and {file.path} has tables: give its flags")
    card = CARDS.get(arguments.gpu)
    fit = _fit(flags, arguments.gpu_memory or (card.mebibytes << 20 if card else None))
    bandwidth = arguments.bandwidth or (card.gigabytes_per_second if card else None)
    made = make_plan(fit, least_total_tokens(flags.limits), bandwidth and bandwidth * 1e9)
    print(_as_json(made) if arguments.json else _as_text(made, fit))
    return int(not made.fits)


def _fit(flags: Flags, gpu_memory: int | None) -> Fit:
    check_flags(flags)
    shards = flags.shards
    if gpu_memory is None:
        placement = hardware.place(shards, os.environ)
    elif shards.device == "cpu":
        raise SetupError("--device cpu does not go with --gpu or --gpu-memory")
    else:
        world_size = shards.num_shard or 1
        gpus = (hardware.Gpu("", "", gpu_memory),) * world_size * shards.num_replicas
        placement = hardware.Placement("cuda", world_size, shards.num_replicas, gpus)
    folder = from_home(flags.model.model_id)  # it need not have weights
    found = (
        Checkpoint(folder.resolve())
        if is_on_disk(folder) and (folder / "config.json").is_file()
        else None
    )
    unchecked = replace(flags, shards=replace(shards, skip_memory_check=True))
    settings = settle_model(unchecked, placement, None, found)
    if not isinstance(settings.router, GeneratorConfig):
        raise SetupError(f"{flags.model.model_id} does not generate text, so it has no plan")
    limits = settings.router.limits
    tokens = least_cache_tokens(flags.limits, limits)
    return Fit(settings.model, placement, settings.router.engine, limits, tokens, total_memory())


def _as_json(made: Plan) -> str:
    ranks = [{f"{name}_bytes": n for name, n in rank._asdict().items()} for rank in made.ranks]
    return json.dumps({"computed": True, **asdict(made), "ranks": ranks}, indent=2)


def _as_text(made: Plan, fit: Fit) -> str:
    where = "each GPU" if fit.on_gpus else "this host"
    lines = [f"Computed, not measured. In GiB, of {made.available_bytes / 2**30:.2f} on {where}:"]
    lines += ["", "Rank   Weights  Adapters   Working     Cache"]
    for number, rank in enumerate(made.ranks):
        lines.append(f"{number:4}" + "".join(f"{n / 2**30:10.2f}" for n in rank))
    if not made.fits:
        return "\n".join([*lines, "", f"It does not fit: {fit.complaint()}"])
    lines += [
        "",
        f"It fits. The cache holds {made.cache_tokens:,} tokens: "
        f"{made.longest_sequences} sequences of {made.max_total_tokens:,}.",
    ]
    if made.recurrent_states:
        lines.append(f"There are {made.recurrent_states} recurrent states, so no more run at once.")
    bound = made.decode_tokens_per_second_bound
    speed = f"so one stream gets at most {bound:g} tokens/s" if bound else "see --bandwidth"
    lines.append(f"A token reads {made.decode_bytes / 1e9:.2f} GB of weights: {speed}.")
    return "\n".join(lines)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([MG]I?B)", text.strip().upper())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 24GB")
    return size


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0")
    return value
