"""A transformers model behind the Model contract."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.resolve import Resolved, cannot_serve
from shardline_shards.backends.base import AnyBackend, Attention
from shardline_shards.collectives.base import Collectives
from shardline_shards.errors import is_out_of_memory
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.synthetic import Prompt, synthetic_batch
from shardline_shards.layers.cache import Caches
from shardline_shards.layers.mixture import RoutedExperts
from shardline_shards.models.base import Model
from shardline_shards.models.transformers_backend.attention import (
    NO_PLAN,
    NOT_USED,
    TRIAL_SEQUENCES,
    Link,
    Step,
    Unsupported,
)
from shardline_shards.models.transformers_backend.build import build
from shardline_shards.models.transformers_backend.convert import Converter
from shardline_shards.weights.leftovers import significant
from shardline_shards.weights.loader import Loader
from shardline_shards.weights.tensors import CheckpointTensors, refuse_leftovers

_TRIAL_LENGTH = 3


def load_with_transformers(
    config: ModelConfig,
    resolved: Resolved,
    tensors: CheckpointTensors,
    backend: AnyBackend,
    collectives: Collectives,
) -> Model:
    try:
        model, placeholders = build(config, resolved, tensors)
        if collectives.size > 1 and not model.config.base_model_tp_plan:
            raise Unsupported(NO_PLAN)
        converter = Converter(Loader(tensors, backend, resolved.format), placeholders, collectives)
        converter.convert(model)
        unused = placeholders.unread(tensors)
        refuse_leftovers(significant(unused, tensors, resolved.format))
        return TransformersModel(model, backend, converter.bytes_held, converter.experts)
    except Unsupported as reason:
        raise cannot_serve(resolved.family, str(reason)) from None
    except Exception as error:  # a checkpoint's own code can raise anything
        if isinstance(error, SetupError | TimeoutError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        remedy = ". It may work with --num-shard 1" if collectives.size > 1 else ""
        raise cannot_serve(resolved.family, f"it fails in transformers ({cause}){remedy}") from None


class TransformersModel(Model):
    impl = "transformers"
    bit_exact = False
    replayable = False

    def __init__(
        self, model: Any, backend: AnyBackend, weight_bytes: int, experts: Sequence[RoutedExperts]
    ) -> None:
        self._experts = experts
        self._backend, self._body = backend, model.get_decoder()
        self._link = Link(model)
        self._rotaries = [(m, m.rope_type) for m in model.modules() if hasattr(m, "rope_type")]
        with torch.inference_mode():
            attentions, output = self._try_out()
            # What is left of the model once its body is gone turns hidden states into logits.
            name = next(name for name, module in model.named_modules() if module is self._body)
            model.set_submodule(name, _PassThrough(output))
            self._head = model
            self.vocab_size = self.logits(output.last_hidden_state.squeeze(0)).shape[-1]
        self.weight_bytes = weight_bytes
        self._caches = Caches(backend, attentions)
        self.cache_groups = self._caches.groups

    def allocate(self, blocks: Sequence[int], max_positions: int) -> None:
        self._caches.allocate(blocks)
        for rotary, kinds in self._rotaries:
            self._fix_speeds(rotary, kinds, max_positions)

    def warm_up(self) -> None:
        for experts in self._experts:
            experts.warm_up()

    def forward(self, batch: Batch) -> Tensor:
        step = Step(self._backend, batch, self._caches.layers, self._caches.attentions)
        hidden: Tensor = self._run(step).last_hidden_state
        return hidden.squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden.unsqueeze(0), use_cache=False).logits
        return logits.squeeze(0).float()

    def _run(self, step: Step) -> Any:
        self._link.step = step
        return self._body(
            input_ids=step.batch.token_ids.long().unsqueeze(0),
            position_ids=step.batch.positions.long().unsqueeze(0),
            use_cache=False,
            return_dict=True,
        )

    def _try_out(self) -> tuple[list[Attention], Any]:
        """Learn the model's attention layers, and check that nothing else joins its tokens:
        sequences must give the same results whole as a token at a time."""
        step = Step(self._backend, self._trial(0, _TRIAL_LENGTH), [], [])
        output = self._run(step)
        if not step.calls:
            raise Unsupported(NOT_USED)
        whole = output.last_hidden_state.float().reshape(TRIAL_SEQUENCES, _TRIAL_LENGTH, -1)
        allowed = 1e-3 if self._backend.cache_dtype == torch.float32 else 0.2
        error = torch.zeros_like(whole)
        for i in range(_TRIAL_LENGTH):
            single = self._run(Step(self._backend, self._trial(i, i + 1), step.caches, step.calls))
            error[:, i] = single.last_hidden_state.squeeze(0) - whole[:, i]
        if error.norm() > allowed * whole.norm():
            raise Unsupported("its tokens affect each other outside attention")
        return step.calls, output

    def _trial(self, start: int, end: int) -> Batch:
        """Each sequence has one block, and any ordinary tokens."""
        firsts = (10 + 16 * block for block in range(TRIAL_SEQUENCES))
        prompts = [Prompt(range(n, n + end), start, [[i]]) for i, n in enumerate(firsts)]
        return synthetic_batch(prompts, self._backend.device, self._backend.block_size)

    def _fix_speeds(self, rotary: Any, kinds: str | dict[str, str], max_positions: int) -> None:
        """Some rotary scaling follows the longest sequence of each batch. Show it the longest
        that the server accepts, then have it stay there."""
        device = self._backend.device
        rotary.rope_type = kinds
        by_layer = isinstance(kinds, dict)
        for layer_type in [{"layer_type": name} for name in kinds] if by_layer else [{}]:
            last = torch.full((1, 1), max_positions - 1, device=device)
            with torch.inference_mode():
                rotary(torch.zeros(1, device=device), last, **layer_type)
        rotary.rope_type = dict.fromkeys(kinds, "default") if by_layer else "default"


class _PassThrough(nn.Module):
    """A model's body that gives back the hidden states that it is handed."""

    def __init__(self, example: Any) -> None:
        super().__init__()
        self._example = example

    def forward(self, *_: object, inputs_embeds: Tensor, **__: object) -> Any:
        return replace(self._example, last_hidden_state=inputs_embeds)
