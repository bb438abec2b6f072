"""Common GPUs: the memory that nvidia-smi reports, and the maker's figure for bandwidth."""

from typing import NamedTuple


class Card(NamedTuple):
    mebibytes: int
    gigabytes_per_second: float


CARDS = {
    "A10": Card(23_028, 600),
    "A10G": Card(23_028, 600),
    "A100-40GB": Card(40_960, 1555),
    "A100-80GB": Card(81_920, 2039),
    "H100": Card(81_559, 3350),
    "H100-PCIE": Card(81_559, 2000),
    "H200": Card(143_771, 4800),
    "L4": Card(23_034, 300),
    "L40S": Card(46_068, 864),
    "RTX4090": Card(24_564, 1008),
}
