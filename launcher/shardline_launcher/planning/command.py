"""Prints the plan for the command's flags."""

import argparse
import json
import os
from dataclasses import asdict, replace

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import from_home
from shardline_checkpoint.host import total_memory
from shardline_checkpoint.hub import Checkpoint, is_on_disk
from shardline_launcher.config import hardware
from shardline_launcher.config.fit import Fit
from shardline_launcher.config.limits import least_cache_tokens, least_total_tokens
from shardline_launcher.config.models import check_flags, settle_model
from shardline_launcher.config.reload import read_command
from shardline_launcher.planning.cards import CARDS
from shardline_launcher.planning.plan import Plan, make_plan
from shardline_proto.flags import Flags
from shardline_router.config import GeneratorConfig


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
