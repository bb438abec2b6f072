"""The one rank of an encoder: it loads the model, warms up, and runs the router's batches."""

import gc
from time import perf_counter

import numpy as np
import torch

from shardline_proto import shard_pb2
from shardline_shards.backends.select import choose_hardware, threads_of
from shardline_shards.config import ShardConfig
from shardline_shards.encoders.layout import EncoderLayout
from shardline_shards.encoders.model import EncoderModel
from shardline_shards.encoders.passes import plan_passes
from shardline_shards.errors import SetupError
from shardline_shards.server import RouterLink

# Beyond this many times the tokens that keep a device busy, a pass only outgrows its caches.
_LARGEST_PASS = 32


class EncoderShard:
    def __init__(self, config: ShardConfig, layout: EncoderLayout) -> None:
        torch.set_num_threads(threads_of(config))
        self._hardware = choose_hardware(config)
        self._model = EncoderModel(config.model, layout, self._hardware.device)
        self._width = layout.width

    def serve(self, link: RouterLink) -> None:
        commands = link.commands()
        if (first := next(commands, None)) is None:
            return
        ready = self.start(first.start)
        gc.freeze()
        link.send(shard_pb2.Reply(ready=ready))
        for command in commands:
            if not command.HasField("rows"):
                raise ValueError("Only rows and pings may follow an encoder's Start.")
            link.send(shard_pb2.Reply(result=self.run(command.rows)))

    def start(self, bounds: shard_pb2.Start) -> shard_pb2.Ready:
        """The longest row runs now, so that no request is the first to find that it cannot."""
        lengths = [bounds.max_sequence_tokens, 2, 1]
        zeros = bytes(4 * sum(lengths))
        rows = shard_pb2.Rows(lengths=lengths, token_ids=zeros, type_ids=zeros)
        self._hardware.settle(lambda: self.run(rows))
        width = len(self.run(rows).values) // 4 // len(lengths)
        if width != self._width:
            raise SetupError(f"The model gives {width} values a row; its files say {self._width}.")
        return shard_pb2.Ready(
            device=self._hardware.device.type,
            device_name=self._hardware.name,
            dtype=str(self._model.body.dtype).removeprefix("torch."),
            backend="reference",
            model_impl="transformers",
            weight_bytes=sum(weight.nbytes for weight in self._model.parameters()),
        )

    @torch.inference_mode()
    def run(self, rows: shard_pb2.Rows) -> shard_pb2.StepResult:
        began = perf_counter()
        lengths = np.array(rows.lengths, np.int64)
        starts = lengths.cumsum() - lengths
        ids, types = (np.frombuffer(data, "<u4") for data in (rows.token_ids, rows.type_ids))
        busy = self._hardware.probe_tokens
        passes = plan_passes(lengths, busy, busy * _LARGEST_PASS)
        outputs, computed = [], 0
        for members in passes:
            columns = np.arange(lengths[members[-1]])
            mask = columns < lengths[members, None]
            places = (starts[members, None] + columns) * mask
            padded = np.where(mask, ids[places], self._model.pad_id), types[places] * mask, mask
            outputs.append(self._model(*self._hardware.upload(np.stack(padded).astype(np.int64))))
            computed += mask.size
        values = torch.cat(outputs).cpu().numpy()[np.concatenate(passes).argsort()]
        return shard_pb2.StepResult(
            values=values.astype("<f4").tobytes(),
            padding_tokens=computed - len(ids),
            forward_seconds=perf_counter() - began,
        )
