"""One NVIDIA GPU. All work goes to the current stream, so it happens in the order asked."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline_checkpoint import gpu_memory
from shardline_checkpoint.errors import SetupError
from shardline_shards.hardware.base import Array, Hardware, Mark


class Cuda(Hardware):
    asynchronous = True
    max_logits = gpu_memory.MAX_LOGITS
    probe_tokens = 512
    probe_context = 8192
    cache_share = 1.0
    restart_margin_bytes = gpu_memory.RESTART_MARGIN_BYTES

    def __init__(self, rank: int, world_size: int, memory_fraction: float) -> None:
        if not torch.cuda.is_available():
            raise SetupError(
                f"torch {torch.__version__} cannot use a GPU here. Install a CUDA build of torch "
                "that suits the driver, or pass --device cpu."
            )
        gpus = torch.cuda.device_count()
        self.device = torch.device("cuda", rank % gpus)
        self._tenants = len(range(rank % gpus, world_size, gpus))  # over gloo, ranks can share one
        self.name = torch.cuda.get_device_name(self.device)
        torch.cuda.set_device(self.device)
        # The fraction bounds this replica's own use, so that models can divide a card.
        total = torch.cuda.mem_get_info(self.device)[1]
        self._allowed = int(total * memory_fraction) // self._tenants - gpu_memory.CONTEXT_BYTES
        if self._allowed <= 0:
            raise SetupError(f"--cuda-memory-fraction {memory_fraction} leaves torch no memory.")
        torch.cuda.set_per_process_memory_fraction(self._allowed / total, self.device)

    def upload(self, array: Array) -> Tensor:
        # A copy from pageable memory would wait for the stream. torch does not hand out the pinned
        # block again until the copy is done.
        pinned = torch.from_numpy(np.ascontiguousarray(array)).pin_memory()
        return pinned.to(self.device, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> list[Array]:
        if not tensors:
            return []
        # A non-blocking copy to the host lands in pinned memory.
        return unpack(pack(tensors).to("cpu", non_blocking=True), tensors)

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def spare_bytes(self, largest_step: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        graphs = largest_step()
        # torch still reserves the step's peak, so the driver does not count that as free.
        free = torch.cuda.mem_get_info(self.device)[0]
        allowed = self._allowed - torch.cuda.memory_reserved(self.device)
        del graphs
        torch.cuda.empty_cache()
        return min(free // self._tenants, allowed) - gpu_memory.HEADROOM_BYTES

    def settle(self, largest_step: Callable[[], object]) -> None:
        largest_step()  # if it does not fit, fail now


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """The bytes of all the tensors, so that one copy moves them."""
    # Flattening would leave a single element whatever stride it had, which `view` refuses.
    flat = (x.contiguous().as_strided([x.numel()], [1]) for x in tensors)
    return torch.cat([x.view(torch.uint8) for x in flat])


def unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Array]:
    """Views of `pack`'s result on the host. They are made without reading it."""
    data, arrays, start = packed.numpy(), [], 0
    for tensor in like:
        dtype = str(tensor.dtype).removeprefix("torch.")
        arrays.append(data[start : start + tensor.nbytes].view(dtype).reshape(tensor.shape))
        start += tensor.nbytes
    return arrays
