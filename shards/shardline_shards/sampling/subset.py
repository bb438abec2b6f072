"""The rows of a batch that ask for one stage."""

from functools import cached_property

from torch import Tensor

from shardline_shards.hardware.base import Array, Hardware


class Subset:
    """Known on the host, so that choosing stages never waits for the device. False if empty."""

    def __init__(self, hardware: Hardware, wanted: Array) -> None:
        self.hardware = hardware
        self.indices = wanted.nonzero()[0]
        self._whole = len(self.indices) == len(wanted)

    def __bool__(self) -> bool:
        return len(self.indices) > 0

    @cached_property
    def on_device(self) -> Tensor:
        return self.hardware.upload(self.indices)

    def column(self, values: Array) -> Tensor:
        """These rows' values as [rows, 1] on the device."""
        return self.hardware.upload(values[self.indices][:, None])

    def take(self, x: Tensor) -> Tensor:
        """These rows of `x`, which may be `x` itself."""
        return x if self._whole else x.index_select(0, self.on_device)

    def put(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x` with these rows replaced. It may overwrite `x`."""
        return rows if self._whole else x.index_copy_(0, self.on_device, rows)
