"""Between the scheduler's values and the protocol's messages."""

from shardline_proto import shard_pb2 as pb
from shardline_router.config import EngineConfig
from shardline_router.events import TopTokens
from shardline_router.scheduling.cost import StepCost
from shardline_router.scheduling.plan import Join, Plan
from shardline_router.scheduling.replica import Capacity

LOGPROBS = {"none": pb.LOGPROBS_NONE, "raw": pb.LOGPROBS_RAW, "processed": pb.LOGPROBS_PROCESSED}


def step_command(plan: Plan, epoch: int) -> pb.Command:
    step = pb.Step(
        epoch=epoch,
        id=plan.id,
        joins=map(_join, plan.joins),
        grown_slots=plan.grown_slots,
        grown_blocks=plan.grown_blocks,
        slots=plan.slots,
        starts=plan.starts,
        lengths=plan.lengths,
        sample_counts=plan.sample_counts,
        draft_ids=plan.draft_ids,
        masks=[pb.TokenMask(chunk=row, allowed=mask) for row, mask in plan.masks.items()],
    )
    return pb.Command(step=step)


def _join(join: Join) -> pb.Join:
    sampling = join.sequence.request.sampling
    return pb.Join(
        slot=join.slot,
        token_ids=join.token_ids,
        prompt_length=join.sequence.prompt_length,
        score_prompt=join.score_prompt,
        sampling=pb.Sampling(
            logit_bias=sampling.logit_bias,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            share_penalty=sampling.share_penalty,
            min_new_tokens=sampling.min_new_tokens,
            end_ids=sampling.end_ids,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            typical_p=sampling.typical_p,
            seed=join.sequence.seed,
            logprobs=LOGPROBS[sampling.logprobs],
            top_n=sampling.top_n,
        ),
    )


def top_tokens(top: pb.TopTokens) -> TopTokens:
    return tuple(zip(top.ids, top.logprobs, strict=True))


def capacity(report: pb.Ready, config: EngineConfig) -> Capacity:
    cost = report.cost
    return Capacity(
        block_count=report.block_count,
        block_size=report.block_size,
        steps_in_flight=config.steps_in_flight or 2,
        whole_steps=not (config.steps_in_flight or report.asynchronous),
        share_prefixes=config.prefix_caching,
        speculate=config.speculate,
        cost=StepCost(cost.step_seconds, cost.token_seconds, cost.pair_seconds),
    )


def shard_facts(reports: list[pb.Ready]) -> dict[str, object]:
    """What /info says about any replica."""
    first = reports[0]
    return {
        "model_dtype": f"torch.{first.dtype.removeprefix('torch.')}",
        "model_device_type": first.device,
        "device_name": first.device_name,
        "num_shard": len(reports),
        "backend": first.backend,
        "model_impl": first.model_impl,
        "bit_exact": all(report.bit_exact for report in reports),
        "weight_bytes_per_shard": [report.weight_bytes for report in reports],
    }


def facts(reports: list[pb.Ready], config: EngineConfig) -> dict[str, object]:
    """And about a generator's."""
    first = reports[0]
    return shard_facts(reports) | {
        "collectives": first.collectives,
        "fallbacks": sorted({reason for report in reports for reason in report.fallbacks}),
        "block_size": first.block_size,
        "steps_in_flight": capacity(first, config).steps_in_flight,
        "prefix_caching": config.prefix_caching,
        "speculate": config.speculate,
    }
