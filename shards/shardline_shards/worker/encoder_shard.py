"""The one rank of an encoder: it loads the model, warms up, and runs the router's batches."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import perf_counter

import numpy as np
import torch

from shardline_checkpoint.encoders import EncoderLayout
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats.base import FLOATS
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.ranks import Ranks
from shardline_shards.encoders.matmul import use_kernels
from shardline_shards.encoders.model import EncoderModel
from shardline_shards.encoders.passes import Indices, plan_passes
from shardline_shards.worker.select import choose_backend, choose_hardware
from shardline_shards.worker.server import RouterLink

log = logging.getLogger(__name__)

# Beyond this many times the tokens that keep a device busy, a pass only outgrows its caches.
_LARGEST_PASS = 32
_SAME_MODEL = 0.05  # wider than the rounding of 16-bit weights


class EncoderShard:
    def __init__(self, config: ShardConfig, layout: EncoderLayout) -> None:
        torch.set_num_threads(config.thread_count)
        self._hardware = hardware = choose_hardware(config)
        self._width = layout.width
        self._backend = ReferenceBackend.name
        self._fallbacks: list[str] = []
        self._packed_bytes = 0
        self._overlap: ThreadPoolExecutor | None = None
        # On a CPU the activations are float32 whatever --dtype makes of the matrices.
        dtype = "float32" if config.device == "cpu" else config.model.dtype or "auto"
        torch.backends.cuda.matmul.allow_tf32 = config.model.dtype != "float32"
        load = partial(EncoderModel, config.model, layout, hardware.device, dtype)
        self._model = load()
        self._dtype = self._model.body.dtype
        if config.device == "cpu" and not self._try_kernels(config):
            self._model = load()
        for fallback in self._fallbacks:
            log.warning("SLOW PATH: %s", fallback)

    def serve(self, link: RouterLink, weights_fingerprint: str) -> None:
        commands = link.commands()
        if (first := next(commands, None)) is None:
            return
        ready = self.start(first.start)
        ready.weights_fingerprint = weights_fingerprint
        gc.freeze()
        link.send(shard_pb2.Reply(ready=ready))
        for command in commands:
            if not command.HasField("rows"):
                raise ValueError("Only rows and pings may follow an encoder's Start.")
            link.send(shard_pb2.Reply(result=self.run(command.rows)))

    def start(self, bounds: shard_pb2.Start) -> shard_pb2.Ready:
        """The longest row runs now, so that no request is the first to find that it cannot."""
        rows = _probe(bounds.max_sequence_tokens, 2, 1)
        self._hardware.settle(lambda: self.run(rows))
        width = len(self.run(rows).values) // 4 // len(rows.lengths)
        if width != self._width:
            raise SetupError(f"The model gives {width} values a row; its files say {self._width}.")
        return shard_pb2.Ready(
            device=self._hardware.device.type,
            device_name=self._hardware.name,
            dtype=str(self._dtype).removeprefix("torch."),
            backend=self._backend,
            fallbacks=self._fallbacks,
            model_impl="transformers",
            weight_bytes=self._packed_bytes + sum(each.nbytes for each in self._model.parameters()),
        )

    def run(self, rows: shard_pb2.Rows) -> shard_pb2.StepResult:
        began = perf_counter()
        lengths = np.array(rows.lengths, np.int64)
        starts = lengths.cumsum() - lengths
        ids, types = (np.frombuffer(data, "<u4") for data in (rows.token_ids, rows.type_ids))

        @torch.inference_mode()
        def run_pass(members: Indices) -> torch.Tensor:
            columns = np.arange(lengths[members[-1]])
            mask = columns < lengths[members, None]
            places = (starts[members, None] + columns) * mask
            padded = np.where(mask, ids[places], self._model.pad_id), types[places] * mask, mask
            return self._model.forward(*self._hardware.upload(np.stack(padded).astype(np.int64)))

        busy = self._hardware.probe_tokens
        passes = plan_passes(lengths, busy, busy * _LARGEST_PASS)
        each = self._overlap.map if self._overlap and len(passes) > 1 else map
        outputs = list(each(run_pass, passes))
        values = torch.cat(outputs).cpu().numpy()[np.concatenate(passes).argsort()]
        computed = sum(len(members) * int(lengths[members[-1]]) for members in passes)
        return shard_pb2.StepResult(
            values=values.astype("<f4").tobytes(),
            padding_tokens=computed - len(ids),
            forward_seconds=perf_counter() - began,
        )

    def _try_kernels(self, config: ShardConfig) -> bool:
        """False if that has spoiled the model, as when its code reads a layer's weights itself."""
        device, dtype = self._hardware.device, getattr(torch, config.model.dtype or "float32")
        ranks = Ranks.join(config, device, self._fallbacks)
        backend = choose_backend(config, device, dtype, FLOATS, ranks, self._fallbacks)
        if backend.name == ReferenceBackend.name:
            torch.set_num_threads(config.thread_count)
            return True
        torch.set_num_threads(1)  # its idle threads spin, and would take the kernels' cores
        before = np.frombuffer(self.run(_probe(4, 3)).values, "<f4")
        packed_bytes = use_kernels(self._model.body, backend)
        with suppress(Exception):
            after = np.frombuffer(self.run(_probe(4, 3)).values, "<f4")
            if np.abs(after - before).max() <= _SAME_MODEL * max(np.abs(before).max(), 1):
                self._backend, self._dtype, self._packed_bytes = backend.name, dtype, packed_bytes
                # The rest of a layer runs on one core. Meanwhile another pass has the kernels.
                self._overlap = ThreadPoolExecutor(2, "pass", torch.set_num_threads, (1,))
                return True
        torch.set_num_threads(config.thread_count)
        self._fallbacks.append(
            "The model runs in plain torch, as its code does not suit the kernels."
        )
        return False


def _probe(*lengths: int) -> shard_pb2.Rows:
    ids = np.arange(sum(lengths), dtype="<u4") % 8
    return shard_pb2.Rows(lengths=lengths, token_ids=ids.tobytes(), type_ids=bytes(ids.nbytes))
