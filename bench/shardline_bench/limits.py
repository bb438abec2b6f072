"""What this machine's CPUs can do at best, and the least that a workload asks of them."""

import math
import timeit
from dataclasses import dataclass
from functools import partial

from shardline_bench.workloads import Workload
from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.host import spin_seconds, usable_cores
from shardline_checkpoint.model_layout import Layout
from shardline_shards import _kernels
from shardline_shards.backends.cpu.memory import untouched

_PROBE_BYTES = 1 << 30  # far more than any cache holds


@dataclass(frozen=True)
class Work:
    bytes_read: float
    operations: float  # in float32; a multiply-add is two


class Machine:
    def __init__(self) -> None:
        self.cores = usable_cores()
        self.instruction_set = _kernels.instruction_sets()[0]
        self._kernels = _kernels.Kernels(self.instruction_set, self.cores, spin_seconds())
        self._memory = untouched(_PROBE_BYTES, huge_pages=True).fill_(1)

    def read_speed(self) -> float:
        """Bytes a second, over one pass."""
        read = partial(self._kernels.read_memory, self._memory.data_ptr(), _PROBE_BYTES)
        return _PROBE_BYTES / timeit.timeit(read, number=1)

    def best_read_speed(self) -> float:
        return max(self.read_speed() for _ in range(5))

    def limits(self) -> Work:
        """For one second, as of now: on a shared host they change from minute to minute."""
        operations = 3 * 10**9 * self.cores
        multiply = partial(self._kernels.do_arithmetic, operations)
        seconds = min(timeit.repeat(multiply, number=1, repeat=5))
        return Work(self.best_read_speed(), operations / seconds)


@dataclass(frozen=True)
class ModelSize:
    """Attention, its cache and all but one token's experts are left out, so shares are low."""

    step_bytes: float  # the weights that every step reads
    layer_weights: float  # multiplied for every token
    head_weights: float  # multiplied for every sample

    @classmethod
    def of(cls, model: ModelConfig, held_bytes: int) -> "ModelSize | None":
        """None for a model whose size is not known without building it."""
        facts = describe_model(model, 1)
        if not (facts.spec and facts.weight_bytes):
            return None
        matrices = Layout(facts.spec, 0, 1).decode_projections()
        head, *layers = (matrix.rows * matrix.inputs for matrix in matrices)
        return cls(held_bytes * facts.decode_bytes[0] / facts.weight_bytes[0], sum(layers), head)

    def least_work(self, workload: Workload) -> Work:
        """With every client in every step, and a shared prefix computed once."""
        steps = math.ceil(workload.requests / workload.clients) * workload.reply_tokens
        own = workload.prompt_tokens - workload.prefix_tokens + workload.reply_tokens - 1
        tokens = workload.prefix_tokens + workload.requests * own
        samples = workload.requests * workload.reply_tokens
        products = tokens * self.layer_weights + samples * self.head_weights
        return Work(steps * self.step_bytes, 2 * products)
