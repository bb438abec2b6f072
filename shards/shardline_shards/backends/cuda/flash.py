"""FlashAttention 3 for steps with a long prompt, where it is installed and proves faster.

It reads the paged cache as it lies. FlashAttention 2 cannot: it needs blocks of 256 tokens.
"""

import logging
import time
from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from shardline_checkpoint.cache import BLOCK_SIZE, blocks_for
from shardline_shards.backends.base import Attention
from shardline_shards.backends.reference import ReferenceCache
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.synthetic import Prompt, synthetic_batch

log = logging.getLogger(__name__)

LONG_PROMPT = 512  # tokens. A shorter step may be in a graph
_TRIAL = (range(1000, 3001), range(700, 701))  # the positions of a prompt and of a decode

Attend = Callable[[Tensor, ReferenceCache, Batch, Attention], Tensor]


def faster_of(own: Attend) -> Attend:
    try:
        return _Faster(own, import_module("flash_attn_interface").flash_attn_with_kvcache)
    except ImportError:
        return own


class _Faster:
    """Tries each shape on its first long prompt, which is warm-up's."""

    def __init__(self, own: Attend, function: Callable[..., Tensor]) -> None:
        self._own, self._function = own, function
        self._wins: dict[tuple[object, ...], bool] = {}

    def __call__(
        self, queries: Tensor, cache: ReferenceCache, batch: Batch, attention: Attention
    ) -> Tensor:
        attend = self._own
        if batch.max_query_length > LONG_PROMPT and _is_plain(attention, queries, cache):
            shape = attention.heads, attention.kv_heads, attention.head_size, attention.soft_cap
            if shape not in self._wins:
                self._wins[shape] = self._trial(queries, attention)
            attend = self._flash if self._wins[shape] else self._own
        return attend(queries, cache, batch, attention)

    def _flash(
        self, queries: Tensor, cache: ReferenceCache, batch: Batch, attention: Attention
    ) -> Tensor:
        return self._function(
            queries.view(len(queries), attention.heads, attention.head_size),
            cache.keys.unflatten(0, (-1, BLOCK_SIZE)),
            cache.values.unflatten(0, (-1, BLOCK_SIZE)),
            cache_seqlens=batch.context_lengths,
            page_table=batch.block_tables[attention.cache_group],
            cu_seqlens_q=batch.query_starts,
            max_seqlen_q=batch.max_query_length,
            softmax_scale=attention.scale,
            causal=True,
            softcap=attention.soft_cap or 0.0,
        ).flatten(1)

    def _trial(self, like: Tensor, attention: Attention) -> bool:
        inputs = *_trial_inputs(like, attention), attention
        expected, own_seconds = _timed(lambda: self._own(*inputs))
        try:
            found, seconds = _timed(lambda: self._flash(*inputs))
        except Exception as error:  # a build may lack this size of head
            log.warning("FlashAttention is not used: %s", error)
            return False
        if (
            not (found - expected).abs().max()
            <= 4 * torch.finfo(like.dtype).eps * expected.abs().max()
        ):
            log.warning("FlashAttention is not used: its results differ from the kernel's.")
            return False
        verdict = "Using it" if seconds < own_seconds else "Not using it"
        log.info("FlashAttention has %.2f times our speed. %s.", own_seconds / seconds, verdict)
        return seconds < own_seconds


def _is_plain(attention: Attention, queries: Tensor, cache: ReferenceCache) -> bool:
    """Under a window it would read blocks that have been given back, and may hold NaN."""
    options = attention.window, attention.sinks, attention.distance_bias
    return (
        all(option is None for option in options)
        and attention.sees == "past"
        and not attention.latent
        and queries.itemsize == cache.keys.itemsize == 2
    )


def _trial_inputs(like: Tensor, attention: Attention) -> tuple[Tensor, ReferenceCache, Batch]:
    """As in a server, the slots that no query can see hold NaN."""
    width = blocks_for(_TRIAL[0].stop)
    shape = 2, len(_TRIAL), width * BLOCK_SIZE, attention.kv_heads, attention.head_size
    held, prompts = like.new_full(shape, torch.nan), []
    for index, span in enumerate(_TRIAL):
        held[:, index, : span.stop].normal_()
        tables = [range(index * width, (index + 1) * width)] * (attention.cache_group + 1)
        prompts.append(Prompt([0] * span.stop, span.start, tables))
    batch = synthetic_batch(prompts, like.device, BLOCK_SIZE)
    queries = like.new_empty(len(batch.positions), like.shape[1]).normal_()
    return queries, ReferenceCache(*held.flatten(1, 2)), batch


def _timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
    timings = []
    for _ in range(4):
        began = time.perf_counter()
        result = work()
        result[0, 0].item()  # waits for the device
        timings.append(time.perf_counter() - began)
    return result, min(timings)
