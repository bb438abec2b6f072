"""When FlashAttention is used. On a GPU that has it, the last test runs the real one."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from shardline_shards.backends.cuda import flash
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.reference import ReferenceBackend
from tests.shards.backends.cpu.cases import batch_of, qkv_width, random_attention
from tests.shards.backends.cuda.comparison import CPU, assert_close, moved


def as_documented(
    q,
    k,
    v,
    *,
    cache_seqlens,
    page_table,
    cu_seqlens_q,
    max_seqlen_q,
    softmax_scale,
    causal,
    softcap,
):
    assert (causal, softcap, max_seqlen_q) == (True, 0, cu_seqlens_q.diff().max())
    results = []
    for own, length, pages in zip(
        q.split(cu_seqlens_q.diff().tolist()), cache_seqlens, page_table, strict=True
    ):
        context = (each[pages[: (length + 15) // 16]].flatten(0, 1)[:length] for each in (k, v))
        y = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1).float() for each in (own, *context)),
            causal_lower_right(len(own), int(length)),
            scale=softmax_scale,
            enable_gqa=True,
        )
        results.append(y.transpose(0, 1).to(q.dtype))
    return torch.cat(results)


def unsupported(*_, **__):
    raise RuntimeError("This build does not support this size of head.")


def attend_with(backend, attention, tokens):
    torch.manual_seed(0)
    table = list(range(1, 1 + -(-tokens // 16)))[::-1]
    batch = batch_of([(table, 0, tokens), ([0], 0, 1)])
    qkv = torch.randn(tokens + 1, qkv_width(attention)).to(backend.device, torch.float16)
    cache = backend.cache(1 + len(table), attention.kv_heads, attention.head_size)
    return backend.attend(
        qkv, cache, moved(batch, backend.device), moved(attention, backend.device)
    )


@pytest.mark.parametrize(
    ("function", "seconds", "options", "calls"),
    [
        (as_documented, 0.5, {}, 3),  # the trial, and both long prompts
        (as_documented, 2.0, {}, 1),
        (as_documented, 0.5, {"window": 9}, 0),
        (lambda *args, **options: 1.1 * as_documented(*args, **options), 0.5, {}, 1),
        (unsupported, 0.5, {}, 1),
    ],
)
def test_it_is_used_only_if_right_and_faster(
    interpreter, monkeypatch, function, seconds, options, calls
):
    seen, timings = [], iter([1.0, seconds])

    def counted(*args, **kwargs):
        seen.append(None)
        return function(*args, **kwargs)

    monkeypatch.setitem(
        sys.modules, "flash_attn_interface", SimpleNamespace(flash_attn_with_kvcache=counted)
    )
    monkeypatch.setattr(flash, "_timed", lambda work: (work(), next(timings)))
    monkeypatch.setattr(flash, "_TRIAL", (range(20, 41), range(7, 8)))
    monkeypatch.setattr(flash, "LONG_PROMPT", 16)
    backend = CudaBackend(interpreter, torch.float16, tries_flash=True)
    attention = random_attention(2, 1, 16, window=options.get("window"))
    for tokens in (16, 17, 20):
        expected = attend_with(ReferenceBackend(CPU, torch.float16), attention, tokens)
        assert_close(attend_with(backend, attention, tokens), expected)
    assert len(seen) == calls
    assert backend.give_up(["attend"]) == "FlashAttention is not used."


@pytest.mark.gpu
def test_the_real_one_passes_its_trial(gpu, caplog):
    pytest.importorskip("flash_attn_interface")
    if torch.cuda.get_device_capability(gpu) != (9, 0):
        pytest.skip("it is used on Hopper alone")
    attention = random_attention(8, 2, 128)
    found = attend_with(CudaBackend(gpu, torch.float16, tries_flash=True), attention, 700)
    assert_close(found, attend_with(ReferenceBackend(CPU, torch.float16), attention, 700))
    assert "FlashAttention is not used" not in caplog.text
