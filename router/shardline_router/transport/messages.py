"""Between the scheduler's values and the protocol's messages."""

from itertools import groupby

from shardline_checkpoint.adapters.adapter import Adapter
from shardline_proto import shard_pb2 as pb
from shardline_router.config import EngineConfig
from shardline_router.events import TopTokens
from shardline_router.request import ImageRun
from shardline_router.scheduling.cache.manager import CacheSpec
from shardline_router.scheduling.cost import StepCost
from shardline_router.scheduling.plan import Join, Plan
from shardline_router.scheduling.replica import Capacity

STEPS_IN_FLIGHT = 2  # by default


def step_command(plan: Plan, epoch: int) -> pb.Command:
    step = pb.Step(
        epoch=epoch,
        id=plan.id,
        joins=map(_join, plan.joins),
        new_blocks=plan.new_blocks,
        slots=plan.slots,
        starts=plan.starts,
        lengths=plan.lengths,
        sample_counts=plan.sample_counts,
        draft_ids=plan.draft_ids,
        state_reads=plan.state_reads,
        state_writes=plan.state_writes,
        dropped_runs=plan.dropped_runs,
        masks=[pb.TokenMask(chunk=chunk, allowed=mask) for chunk, mask in plan.masks.items()],
    )
    for file, runs in groupby(plan.encodes, lambda run: run.file):
        step.encodes.add(data=file, runs=map(_run, runs))
    return pb.Command(step=step)


def _join(join: Join) -> pb.Join:
    return pb.Join(
        slot=join.slot,
        token_ids=join.token_ids,
        prompt_length=join.sequence.prompt_length,
        score_prompt=join.score_prompt,
        sampling=join.sequence.request.sampling.encode(),
        seed=join.sequence.seed,
        adapter_slot=join.adapter_slot,
        images=map(_run, join.sequence.images),
        source_length=join.sequence.source_length,
    )


def _run(run: ImageRun) -> pb.ImageRun:
    start, length = run.places.start, len(run.places)
    return pb.ImageRun(key=run.key, index=run.index, start=start, length=length, width=run.width)


def adapter_command(slot: int, adapter: Adapter) -> pb.Command:
    command = pb.Command(adapter=pb.AdapterLoad(slot=slot))
    for name, rank, scale, *spans in adapter.modules:
        a, b = (pb.AdapterTensor(dtype=span.dtype, values=adapter.read(span)) for span in spans)
        command.adapter.modules.add(name=name, rank=rank, scale=scale, a=a, b=b)
    return command


def top_tokens(top: pb.TopTokens) -> TopTokens:
    return tuple(zip(top.ids, top.logprobs, strict=True))


def cache_tokens(reports: list[pb.Ready]) -> int:
    return reports[0].block_count * reports[0].block_size


def _states(report: pb.Ready) -> int:
    return sum(cache.block_count for cache in report.caches if cache.recurrent)


def capacity(report: pb.Ready, config: EngineConfig, most_tokens: int) -> Capacity:
    blocks = min(report.block_count, most_tokens // report.block_size)
    paged = (cache for cache in report.caches if not cache.recurrent)
    caches = (CacheSpec(min(c.block_count, blocks), c.window or None) for c in paged)
    return Capacity(
        block_count=blocks,
        caches=tuple(caches),
        states=_states(report),
        block_size=report.block_size,
        steps_in_flight=config.steps_in_flight or STEPS_IN_FLIGHT,
        whole_steps=not (config.steps_in_flight or report.asynchronous),
        share_prefixes=config.prefix_caching,
        speculate=config.speculate,
        cost=_cost(report.cost),
    )


def _cost(cost: pb.StepCost) -> StepCost:
    seconds = cost.step_seconds, cost.token_seconds, cost.pair_seconds, cost.image_token_seconds
    return StepCost(*seconds, _cost(cost.draft) if cost.HasField("draft") else None)


def shard_facts(reports: list[pb.Ready]) -> dict[str, object]:
    """What /info says about any replica."""
    first = reports[0]
    return {
        "model_dtype": f"torch.{first.dtype.removeprefix('torch.')}" if first.dtype else None,
        "model_device_type": first.device,
        "device_name": first.device_name,
        "num_shard": len(reports),
        "backend": first.backend,
        "model_impl": first.model_impl,
        "weights_fingerprint": first.weights_fingerprint,
        "bit_exact": all(report.bit_exact for report in reports),
        "weight_bytes_per_shard": [report.weight_bytes for report in reports],
    }


def facts(reports: list[pb.Ready], config: EngineConfig) -> dict[str, object]:
    """And about a generator's."""
    first = reports[0]
    return shard_facts(reports) | {
        "collectives": first.collectives,
        "fallbacks": sorted({reason for report in reports for reason in report.fallbacks}),
        "kv_cache_dtype": f"torch.{first.kv_cache_dtype or first.dtype}",
        "max_recurrent_states": _states(first) or None,
        "image_refusal": next(filter(None, (each.image_refusal for each in reports)), None),
        "block_size": first.block_size,
        "steps_in_flight": config.steps_in_flight or STEPS_IN_FLIGHT,
        "prefix_caching": config.prefix_caching,
        "speculate": config.speculate,
    }
