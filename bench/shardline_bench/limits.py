"""What this machine's CPUs can do at best, and the least that a workload asks of them."""

import json
import math
import timeit
from dataclasses import dataclass, replace

from shardline_bench.workloads import Workload
from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.host import spin_seconds, usable_cores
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

    def limits(self) -> Work:
        """For one second, as of now: on a shared host they change from minute to minute."""
        operations = 3 * 10**9 * self.cores
        reading, arithmetic = (
            min(timeit.repeat(probe, number=1, repeat=5))
            for probe in (
                lambda: self._kernels.read_memory(self._memory.data_ptr(), _PROBE_BYTES),
                lambda: self._kernels.do_arithmetic(operations),
            )
        )
        return Work(_PROBE_BYTES / reading, operations / arithmetic)


@dataclass(frozen=True)
class ModelSize:
    """Of a dense model. Attention and its cache are left out, so shares come out a little low."""

    step_bytes: float  # the weights that every step reads
    layer_weights: float  # multiplied for every token
    head_weights: float  # multiplied for every sample

    @classmethod
    def of(cls, model: ModelConfig, held_bytes: int) -> "ModelSize | None":
        """None for a model whose size is not known without building it."""
        plain = describe_model(replace(model, dtype="float32", quantize=None), 1)
        if plain.weight_bytes is None:
            return None
        config = json.loads((model.folder / "config.json").read_text())
        config = config.get("text_config", config)
        table = plain.vocab_size * (config.get("hidden_size") or config["n_embd"])
        looked_up = 0 if config.get("tie_word_embeddings", True) else table
        return cls(
            held_bytes - looked_up * (4 if model.dtype == "float32" else 2),
            plain.weight_bytes[0] / 4 - looked_up - table,
            table,
        )

    def least_work(self, workload: Workload) -> Work:
        """With every client in every step, and a shared prefix computed once."""
        steps = math.ceil(workload.requests / workload.clients) * workload.reply_tokens
        own = workload.prompt_tokens - workload.prefix_tokens + workload.reply_tokens - 1
        tokens = workload.prefix_tokens + workload.requests * own
        samples = workload.requests * workload.reply_tokens
        products = tokens * self.layer_weights + samples * self.head_weights
        return Work(steps * self.step_bytes, 2 * products)
