"""The attention kernels. `attention.py` says how they fit together, and what `shape` holds.

A tile's rows are (token, head) pairs that share a KV head, so its keys are read once for all.
A partial result is each row's greatest score (`peak`, in base 2), and the total of its weights and
the weighted sum of its values, both relative to that peak.
"""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from shardline_shards.backends.cuda.float8 import widen

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet makes no NaN


@triton.jit
def _nothing(height: tl.constexpr, width: tl.constexpr):
    peak = tl.full([height], _NO_PEAK, tl.float32)
    return peak, tl.zeros([height], tl.float32), tl.zeros([height, width], tl.float32)


@triton.jit
def _first_key(position, shape: tl.constexpr):
    if shape.window is None:
        first = position * 0
    elif shape.chunked:
        first = position - position % shape.window
    else:
        first = tl.maximum(position + 1 - shape.window, 0)
    return first


@triton.jit
def _sight(position, span_end, shape: tl.constexpr):
    """The first and the last key that a query sees. `span_end` is where to read that."""
    first, last = _first_key(position, shape), position
    if shape.sees == "span":
        last = tl.maximum(position, tl.load(span_end) - 1)
    elif shape.sees == "after_span":
        first = tl.minimum(position, tl.load(span_end))
    elif shape.sees == "only_span":
        last = tl.maximum(tl.load(span_end) - 1, 0)
    return first, last


@triton.jit
def _cells(tokens, heads, live, shape: tl.constexpr):
    """Where some rows lie in the result, and which of those cells exist."""
    columns = tl.arange(0, shape.padded_size)[None, :]
    rows = tokens.to(tl.int64) * (shape.kv_heads * shape.group) + heads
    return rows[:, None] * shape.size + columns, live[:, None] & (columns < shape.size)


@triton.jit
def _queries(queries, tokens, heads, live, shape: tl.constexpr):
    """Some rows' queries, and the extra values before those. Without any, that is not used."""
    rows = tokens.to(tl.int64) * (shape.kv_heads * shape.group) + heads
    starts = queries + rows[:, None] * (shape.extra + shape.size)
    columns, extras = (
        tl.arange(0, shape.padded_size)[None, :],
        tl.arange(0, shape.padded_extra)[None, :],
    )
    q = tl.load(starts + shape.extra + columns, live[:, None] & (columns < shape.size), 0.0)
    extra = q
    if shape.extra > 0:
        extra = tl.load(starts + extras, live[:, None] & (extras < shape.extra), 0.0)
    return q, extra


@triton.jit
def _result(peak, total, sums, sinks, heads, live):
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads, live, 0.0) * _LOG2_E - peak)
    return sums / total[:, None]


@triton.jit
def _partial(rows, keys, values, bias, table, kv_head, begin, end, shape: tl.constexpr):
    """The partial result over keys begin to end - 1. No other slot is read: it may hold NaN."""
    q, extra, heads, positions, firsts, lasts = rows
    peak, total, sums = _nothing(q.shape[0], shape.padded_size)
    columns = tl.arange(0, shape.padded_size)[None, :]
    cache_type: tl.constexpr = shape.cache_type
    # Keys fall into the same tiles wherever the span begins.
    for start in range(begin - begin % shape.keys_at_once, end, shape.keys_at_once):
        places = start + tl.arange(0, shape.keys_at_once)
        held = (places >= begin) & (places < end)
        blocks = tl.load(table + places // shape.block_size, held, 0).to(tl.int64)
        slots = blocks * shape.block_size + places % shape.block_size
        if not shape.is_latent:
            slots = slots * shape.kv_heads + kv_head
        starts = slots[:, None] * (shape.extra + shape.size)
        cells = starts + shape.extra + columns
        inside = held[:, None] & (columns < shape.size)
        k = widen(tl.load(keys + cells, inside, 0), cache_type).to(q.dtype)
        v = k
        if not shape.is_latent:
            v = widen(tl.load(values + cells, inside, 0), cache_type).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if shape.extra > 0:
            extras = tl.arange(0, shape.padded_extra)[None, :]
            more = tl.load(keys + starts + extras, held[:, None] & (extras < shape.extra), 0)
            more = widen(more, cache_type).to(q.dtype)
            scores = tl.dot(extra, tl.trans(more), scores, input_precision="ieee")
        if shape.soft_cap is None:
            scores *= shape.scale * _LOG2_E
        else:  # tanh(x) is 2 sigmoid(2x) - 1
            scores = 2 * tl.sigmoid(scores * (2 * shape.scale / shape.soft_cap)) - 1
            scores *= shape.soft_cap * _LOG2_E
        if bias is not None:
            distances = tl.maximum(places[None, :] - positions[:, None], -shape.farthest)
            own = heads[:, None] * (2 * shape.farthest + 1) + shape.farthest
            scores += tl.load(bias + own + tl.minimum(distances, shape.farthest)) * _LOG2_E
        seen = places[None, :] <= lasts[:, None]
        if shape.window is not None or shape.sees == "after_span":
            seen &= places[None, :] >= firsts[:, None]
        scores = tl.where(seen, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, sums


@triton.jit
def _fold(peak, total, sums, next_peak, next_total, next_sums):
    """Two partial results as one. Explicit fma leaves the compiler no choice of rounding."""
    new_peak = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    total = tl.fma(total, old, next_total * new)
    sums = tl.fma(sums, tl.broadcast_to(old[:, None], sums.shape), next_sums * new[:, None])
    return new_peak, total, sums


@triton.jit
def _segments(rows, keys, values, bias, table, kv_head, begin, end, shape: tl.constexpr):
    """As `_partial`, but the fold of one result for each segment. One that a row does not see
    changes none of its bits."""
    peak, total, sums = _nothing(rows[0].shape[0], shape.padded_size)
    for start in range(begin - begin % shape.segment, end, shape.segment):
        low, high = tl.maximum(start, begin), tl.minimum(start + shape.segment, end)
        own_peak, own_total, own_sums = _partial(
            rows, keys, values, bias, table, kv_head, low, high, shape
        )
        peak, total, sums = _fold(peak, total, sums, own_peak, own_total, own_sums)
    return peak, total, sums


@triton.jit(do_not_specialize=["table_width", "sequences"])
def prompts(
    queries,
    keys,
    values,
    query_starts,
    context_lengths,
    block_tables,
    table_width,
    bias,
    span_ends,
    sequences,
    sinks,
    out,
    height: tl.constexpr,
    shape: tl.constexpr,
):
    """The grid is (tile, KV head). Sequence s begins at query_starts[s] * group // height + s."""
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    sequence, beyond = tile * 0, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        before = tl.load(query_starts + middle) * shape.group // height + middle <= tile
        sequence, beyond = tl.where(before, middle, sequence), tl.where(before, beyond, middle)
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    first_row = (tile - start * shape.group // height - sequence) * height
    if (length == 1) | (first_row >= length * shape.group):
        return

    rows = first_row + tl.arange(0, height)
    tokens = rows // shape.group
    heads = kv_head * shape.group + rows % shape.group
    cells, inside = _cells(start + tokens, heads, tokens < length, shape)
    cached = tl.load(context_lengths + sequence) - length
    held = tl.minimum(tokens, length - 1)
    firsts, lasts = _sight(cached + held, span_ends + start + held, shape)
    q, extra = _queries(queries, start + tokens, heads, tokens < length, shape)
    table = block_tables + sequence * table_width
    own = q, extra, heads, cached + held, firsts, lasts
    begin, end = tl.min(firsts), tl.max(lasts) + 1
    if shape.exact:
        peak, total, sums = _segments(own, keys, values, bias, table, kv_head, begin, end, shape)
    else:
        peak, total, sums = _partial(own, keys, values, bias, table, kv_head, begin, end, shape)
    tl.store(out + cells, _result(peak, total, sums, sinks, heads, tokens < length), inside)


@triton.jit(do_not_specialize=["sequences", "spare"])
def list_tasks(
    task_starts,
    query_starts,
    context_lengths,
    span_ends,
    sequences,
    spare,
    at_once: tl.constexpr,
    shape: tl.constexpr,
):
    """One program. Sequence s gets the tasks from task_starts[s] up to task_starts[s + 1].

    A decode has a task for each segment while the `spare` ones last, and after that a single one.
    """
    tl.store(task_starts, 0)
    listed, wanted = sequences * 0, sequences * 0
    for first in range(0, sequences, at_once):
        own = first + tl.arange(0, at_once)
        held = tl.minimum(own, sequences - 1)
        token = tl.load(query_starts + held)
        is_decode = (own < sequences) & (tl.load(query_starts + held + 1) - token == 1)
        span_end = span_ends + tl.where(is_decode, token, 0)  # padding may have no token
        first_key, last_key = _sight(tl.load(context_lengths + held) - 1, span_end, shape)
        further = tl.where(is_decode, last_key // shape.segment - first_key // shape.segment, 0)
        fits = wanted + tl.cumsum(further, 0) <= spare
        counts = is_decode.to(tl.int32) + tl.where(fits, further, 0)
        tl.store(task_starts + own + 1, listed + tl.cumsum(counts, 0), own < sequences)
        listed += tl.sum(counts)
        wanted += tl.sum(further)


@triton.jit(do_not_specialize=["table_width", "sequences"])
def decodes(
    queries,
    keys,
    values,
    query_starts,
    context_lengths,
    block_tables,
    table_width,
    bias,
    span_ends,
    sequences,
    task_starts,
    partial_sums,
    partial_totals,
    height: tl.constexpr,
    shape: tl.constexpr,
):
    """The grid is (worker, KV head). Workers take the tasks in turn, and store a result of each."""
    kv_head, rows = tl.program_id(1), tl.arange(0, height)
    heads, live = kv_head * shape.group + rows, rows < shape.group
    for task in range(tl.program_id(0), tl.load(task_starts + sequences), tl.num_programs(0)):
        sequence, beyond = sequences * 0, sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            before = tl.load(task_starts + middle) <= task
            sequence, beyond = tl.where(before, middle, sequence), tl.where(before, beyond, middle)
        token, each = tl.load(query_starts + sequence), tl.zeros_like(rows)
        position = tl.load(context_lengths + sequence) - 1
        first_key, last_key = _sight(position, span_ends + token, shape)
        start = (
            first_key // shape.segment + task - tl.load(task_starts + sequence)
        ) * shape.segment
        is_last = task + 1 == tl.load(task_starts + sequence + 1)
        begin = tl.maximum(start, first_key)
        end = tl.where(is_last, last_key + 1, start + shape.segment)

        q, extra = _queries(queries, token, heads, live, shape)
        own = q, extra, tl.where(live, heads, 0), each + position, each + first_key, each + last_key
        table = block_tables + sequence * table_width
        peak, total, sums = _segments(own, keys, values, bias, table, kv_head, begin, end, shape)
        places = task * (shape.kv_heads * shape.group) + heads
        cells = places[:, None] * shape.padded_size + tl.arange(0, shape.padded_size)[None, :]
        tl.store(partial_sums + cells, sums, live[:, None])
        tl.store(partial_totals + 2 * places, peak, live)
        tl.store(partial_totals + 2 * places + 1, total, live)


@triton.jit
def merge(out, query_starts, sinks, task_starts, partial_sums, partial_totals, shape: tl.constexpr):
    """The grid is (sequence, head)."""
    sequence, head = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    first, beyond = tl.load(task_starts + sequence), tl.load(task_starts + sequence + 1)
    if first == beyond:
        return

    columns = tl.arange(0, shape.padded_size)[None, :]
    peak, total, sums = _nothing(1, shape.padded_size)
    for task in tl.range(first, beyond, loop_unroll_factor=4):
        place = task * (shape.kv_heads * shape.group) + head
        own_peak = tl.load(partial_totals + 2 * place)
        own_total = tl.load(partial_totals + 2 * place + 1)
        own_sums = tl.load(partial_sums + place[:, None] * shape.padded_size + columns)
        peak, total, sums = _fold(peak, total, sums, own_peak, own_total, own_sums)
    cells, inside = _cells(tl.load(query_starts + sequence), head, head >= 0, shape)
    tl.store(out + cells, _result(peak, total, sums, sinks, head, head >= 0), inside)
