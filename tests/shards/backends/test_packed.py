"""Cutting, stacking and sizing packed matrices. Each format's tests check what they unpack to."""

from dataclasses import replace

import pytest
import torch

from shardline_shards.backends.packed import Packed, Stacked, dequantize, pack_bits, stack
from tests.shards.backends.layouts import LAYOUTS, random_weight

on_each_layout = pytest.mark.parametrize("name", LAYOUTS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_first_code_is_lowest_in_its_byte():
    codes = torch.tensor([[1, 2, 3, 0, 2]], dtype=torch.uint8)
    assert pack_bits(codes, 4).tolist() == [[0x21, 0x03, 0x02]]
    assert pack_bits(codes, 2).tolist() == [[0b00_11_10_01, 0b10]]


@on_each_layout
def test_codes_come_back_as_they_went_in(name):
    weight = random_weight(name, 3, 77)
    codes = torch.randint(1 << weight.layout.bits, weight.shape, dtype=torch.uint8)
    others = {k: t for k, t in weight.tensors().items() if not k.endswith("codes")}
    assert torch.equal(Packed.from_codes(weight.layout, codes, **others).unpack_codes(), codes)


@on_each_layout
def test_a_slice_has_the_same_values_and_the_size_that_its_layout_gives(name):
    weight = random_weight(name, 6, 700)
    starts = [0, 32, 64, 128, 256, 288] + ([] if weight.layout.super_size else [3, 16, 200])
    for start in starts:
        for stop in (start + 40, 512, 700):
            part = stack([weight.rows(slice(1, 5)).columns(range(start, stop))])
            assert torch.equal(part.unpack(), weight.unpack()[1:5, start:stop])
            held = sum(t.untyped_storage().nbytes() for t in part.tensors().values())
            assert held == weight.layout.cut(range(start, stop)).nbytes(4, stop - start)


@on_each_layout
def test_rows_in_one_layout_stack_into_one_part(name):
    weight, order = random_weight(name, 8, 96), torch.tensor([7, 2, 2])
    stacked = stack([weight.rows(order), weight])
    assert isinstance(stacked, Packed)
    assert torch.equal(stacked.unpack(), torch.cat([weight.unpack()[order], weight.unpack()]))


def test_unlike_parts_stay_packed():
    names = ["q4_k", "q4_k", "q6_k", None, None, "gptq-desc-act", "gptq-desc-act"]
    parts = [random_weight(name, 2, 256) for name in names]
    weight = stack(parts)
    assert isinstance(weight, Stacked)
    assert [part.shape[0] for part in weight.parts] == [4, 2, 4, 2, 2]
    assert weight.nbytes == sum(part.nbytes for part in parts)
    assert torch.equal(weight.unpack(), torch.cat([dequantize(part) for part in parts]))


@pytest.mark.parametrize(
    ("name", "block_bytes"),  # of 256 weights in a GGUF file
    [("q2_k", 84), ("q3_k", 110), ("q4_k", 144), ("q5_k", 176), ("q6_k", 210), ("q4_0", 144)],
)
def test_a_layout_is_little_larger_than_the_file(name, block_bytes):
    assert block_bytes <= LAYOUTS[name].nbytes(1, 256) <= 1.04 * block_bytes


def test_tensors_that_do_not_fit_the_layout_are_refused():
    weight = random_weight("awq", 4, 256)
    with pytest.raises(ValueError, match=r"scales are \('float16', \(4, 1\)\), not .*\(4, 2\)"):
        replace(weight, scales=weight.scales[:, :1])
    with pytest.raises(ValueError, match="zeros are None"):
        replace(weight, zeros=None)
