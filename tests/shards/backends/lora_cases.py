"""One product's adapters, with widths and ranks that fill no tile."""

import torch

from shardline_shards.backends.lora import Delta, LoraShape

INPUTS = 141
CASES = {  # the pieces' heights, the activation, and whether it is gated
    "qkv": ((150, 19, 19), None, False),
    "gated": ((37, 37), "silu", True),
    "activated": ((21,), "gelu", False),
}
SLOTS = [0] * 29 + [2] * 8 + [-1, 0, 2, 1, 0]  # nothing is ever stored in 1


def added(backend, case, rows=slice(None), spoilt_slot=None):
    heights, activation, gated = CASES[case]
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    lora = backend.lora(LoraShape(3, 48, INPUTS, heights, gated))
    for slot, ranks in ((0, (35, 1, 16)), (2, (7, 0, 20))):
        size = torch.nan if slot == spoilt_slot else INPUTS**-0.5
        deltas = [
            Delta(random(rank, INPUTS) * size, random(height, rank), rank**-0.5) if rank else None
            for height, rank in zip(heights, ranks, strict=False)
        ]
        lora.store(slot, deltas)
    x, y = (
        random(len(SLOTS), width)[rows].to(backend.device, backend.activation_dtype)
        for width in (INPUTS, sum(heights))
    )
    slots = torch.tensor(SLOTS, dtype=torch.int32, device=backend.device)[rows]
    return lora.add(x, y, slots, activation)
