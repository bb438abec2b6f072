"""Checks the limit flags against each other and against the model, and fills in the rest."""

from dataclasses import replace

from shardline_checkpoint.errors import SetupError
from shardline_launcher.config.parsing import fill
from shardline_proto.flags import LimitFlags
from shardline_router.config import Limits, RowLimits

DEFAULT_PREFILL_TOKENS = 4096
DEFAULT_CONTEXT = 4096  # for a model that states none
DEFAULT_IMAGE_TOKENS = 32_768
DEFAULT_BATCH_ROWS = 128
TOKENS_PER_ROW = 64  # that the default budget of a batch of rows allows, at least


def check_limits(flags: LimitFlags) -> None:
    """What can be known without the model."""
    if flags.max_input_tokens and flags.max_input_length:
        raise SetupError("--max-input-length is the older name of --max-input-tokens: give one")
    values = {
        "--max-input-tokens": flags.max_input_tokens or flags.max_input_length,
        "--max-total-tokens": flags.max_total_tokens,
        "--max-batch-prefill-tokens": flags.max_batch_prefill_tokens,
        "--max-batch-total-tokens": flags.max_batch_total_tokens,
    }
    for lesser, relation, greater in (
        ("--max-input-tokens", "below", "--max-total-tokens"),
        ("--max-input-tokens", "below", "--max-batch-total-tokens"),
        ("--max-total-tokens", "at most", "--max-batch-total-tokens"),
        ("--max-batch-prefill-tokens", "at most", "--max-batch-total-tokens"),
    ):
        low, high = values[lesser], values[greater]
        if low and high and low + (relation == "below") > high:
            raise SetupError(f"{lesser} ({low}) must be {relation} {greater} ({high})")


def least_total_tokens(flags: LimitFlags) -> int:
    """The operator's own figures set a floor, down to which a small cache may lower the total."""
    return flags.max_total_tokens or (flags.max_input_tokens or flags.max_input_length or 1) + 1


def least_cache_tokens(flags: LimitFlags, limits: Limits) -> int:
    """Warm-up makes the cache no larger than the sequences can fill, whatever the flag says."""
    fillable = limits.places * limits.max_total_tokens
    return min(flags.max_batch_total_tokens or least_total_tokens(flags), fillable)


def resolve_limits(flags: LimitFlags, context: int | None, takes_images: bool = False) -> Limits:
    least = least_total_tokens(flags)
    if context and least > context:
        name = "--max-total-tokens" if flags.max_total_tokens else "--max-input-tokens + 1"
        raise SetupError(f"{name} ({least}) is above the model's context of {context} tokens")
    context = context or max(DEFAULT_CONTEXT, least)
    cache = flags.max_batch_total_tokens
    total = flags.max_total_tokens or min(context, cache or context)
    prefill = min(DEFAULT_PREFILL_TOKENS, cache or DEFAULT_PREFILL_TOKENS)
    return fill(
        Limits,
        flags,
        max_queue_delay=flags.max_queue_delay_ms / 1000,
        max_input_tokens=flags.max_input_tokens or flags.max_input_length or total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=flags.max_batch_prefill_tokens or prefill,
        max_images=flags.max_images * takes_images,
        max_image_pixels=flags.max_image_pixels * takes_images,
        image_cache_tokens=(flags.image_cache_tokens or DEFAULT_IMAGE_TOKENS) * takes_images,
    )


def queue_limits(flags: LimitFlags) -> RowLimits:
    """Of a pipeline, whose rows have no tokens."""
    delay = flags.max_queue_delay_ms / 1000
    return fill(RowLimits, flags, max_queue_delay=delay, max_batch_prefill_tokens=None)


def row_limits(flags: LimitFlags, cut: int, positions: int | None) -> tuple[RowLimits, int]:
    """Of an encoder, with the most tokens in a row. `cut` is the checkpoint's figure for that."""
    longest = flags.max_input_tokens or flags.max_input_length or cut
    if positions and longest > positions:
        raise SetupError(f"--max-input-tokens ({longest}) is above the model's {positions} tokens")
    rows = flags.max_batch_size or DEFAULT_BATCH_ROWS
    default = max(TOKENS_PER_ROW * rows, DEFAULT_PREFILL_TOKENS, longest)
    if (tokens := flags.max_batch_prefill_tokens or default) < longest:
        raise SetupError(
            f"--max-batch-prefill-tokens ({tokens}) must hold the longest row: raise it, "
            f"or lower --max-input-tokens ({longest})"
        )
    limits = replace(queue_limits(flags), max_batch_size=rows, max_batch_prefill_tokens=tokens)
    return limits, longest
