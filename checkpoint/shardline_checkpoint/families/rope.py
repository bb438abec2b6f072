"""Rotary embeddings: the speed at which each pair of a head turns, under each kind of scaling.

The dynamic and longrope kinds depend on a sequence's length. A cached key cannot turn again, so
they are fixed once, for the longest sequence that the server accepts.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.options import Options


@dataclass(frozen=True)
class Rope:
    speeds: tuple[float, ...]  # radians per position, for each pair
    reach: int  # the number of positions that the model is meant for
    amplitude: float = 1.0
    # Past `short_length` positions, `long_speeds` or a base stretched by `stretch` take over.
    short_length: int | None = None
    long_speeds: tuple[float, ...] | None = None
    stretch: float = 1.0
    # Where the checkpoint has the two values that turn together: in the two halves of the part
    # that turns, side by side, or in the two halves of the whole head.
    pairs: Literal["halves", "neighbours", "spread"] = "halves"

    def order(self, head_size: int) -> list[int]:
        """A head's values, in the order that backends turn: by `halves`."""
        count, second = len(self.speeds), head_size // 2
        turning = {
            "halves": range(2 * count),
            "neighbours": [*range(0, 2 * count, 2), *range(1, 2 * count, 2)],
            "spread": [*range(count), *range(second, second + count)],
        }[self.pairs]
        return list(dict.fromkeys([*turning, *range(head_size)]))

    def speeds_for(self, length: int) -> tuple[float, ...]:
        if self.short_length is None or length <= self.short_length:
            return self.speeds
        if self.long_speeds is not None:
            return self.long_speeds
        growth = self.stretch * (length / self.short_length - 1) + 1
        last = len(self.speeds) - 1
        return tuple(speed / growth ** (i / last) for i, speed in enumerate(self.speeds))


def read_rope(parameters: Mapping[str, Any], width: int, positions: int) -> Rope:
    """`parameters` are transformers' rope_parameters; `width` values of each head turn."""
    options = Options(parameters, "The rotary scaling in config.json")
    if width % 2:
        options.refuse("partial_rotary_factor", f"{width} values cannot turn in pairs")
    options.dismiss("type", "finetuned", "original_max_position_embeddings")
    options.dismiss("max_position_embeddings")
    options.dismiss("mrope_section", "mrope_interleaved")  # text has the same place on every axis
    theta = options.get("rope_theta", float)
    if theta <= 1:
        options.refuse("rope_theta", "it must be above 1")
    speeds = tuple(theta ** (-i / width) for i in range(0, width, 2))
    kind_key = "rope_type" if "rope_type" in parameters else "type"
    rope = options.choice(kind_key, _KINDS, "default")(options, speeds, positions)
    if parameters.get("partial_rotary_factor") == 1:
        options.dismiss("partial_rotary_factor")
    options.refuse_the_rest()
    return rope


def with_scaling(parameters: Mapping[str, Any], scaling: Mapping[str, Any]) -> dict[str, Any]:
    """rope_parameters with `scaling` in place of their own. Layers with a window keep theirs."""
    if "full_attention" in parameters:
        full = with_scaling(parameters["full_attention"] or {}, scaling)
        return {**parameters, "full_attention": full}
    if parameters.get("rope_type") == "proportional":
        if scaling["rope_type"] != "linear":
            raise SetupError("This model's positions take only --rope-scaling linear.")
        return {**parameters, "factor": scaling["factor"]}
    kept = parameters.keys() & {"rope_theta", "partial_rotary_factor"}
    if "llama_4_scaling_beta" in parameters:  # it scales queries, and is no rotation
        kept |= parameters.keys() & {"llama_4_scaling_beta", "original_max_position_embeddings"}
    return {**{key: parameters[key] for key in kept}, **scaling}


def _default(options: Options, speeds: tuple[float, ...], positions: int) -> Rope:
    return Rope(speeds, positions)


def _linear(options: Options, speeds: tuple[float, ...], positions: int) -> Rope:
    factor = options.get("factor", float)
    return Rope(tuple(speed / factor for speed in speeds), positions)


def _proportional(options: Options, speeds: tuple[float, ...], positions: int) -> Rope:
    count = int(options.get("partial_rotary_factor", float, 1.0) * len(speeds))
    factor = options.get("factor", float, 1.0)
    return Rope(tuple(speed / factor for speed in speeds[:count]), positions, pairs="spread")


def _dynamic(options: Options, speeds: tuple[float, ...], positions: int) -> Rope:
    factor = options.get("factor", float)
    return Rope(speeds, int(positions * factor), short_length=positions, stretch=factor)


def _llama3(options: Options, speeds: tuple[float, ...], positions: int) -> Rope:
    factor = options.get("factor", float)
    trained = options.get("original_max_position_embeddings", int, positions)
    low, high = options.get("low_freq_factor", float), options.get("high_freq_factor", float)
    slowed = [1 - _ramp(trained * speed / math.tau, low, high) for speed in speeds]
    return Rope(_blend(speeds, slowed, factor), positions)


def yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(options: Options, speeds: tuple[float, ...], positions: int) -> Rope:
    trained = options.get("original_max_position_embeddings", int, positions)
    factor = options.get("factor", float, positions / trained)

    def pair_that_turns(times: float) -> float:
        theta = options.get("rope_theta", float)
        return len(speeds) * math.log(trained / (times * math.tau), theta)

    gain = partial(yarn_gain, factor)
    first = pair_that_turns(options.get("beta_fast", float, 32.0))
    last = pair_that_turns(options.get("beta_slow", float, 1.0))
    if options.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    slowed = [_ramp(i, max(first, 0), min(last, 2 * len(speeds) - 1)) for i in range(len(speeds))]
    above, below = options.nonzero("mscale", float), options.nonzero("mscale_all_dim", float)
    usual = gain(above) / gain(below) if above and below else gain(1)
    usual *= options.get("attn_factor", float, 1.0)  # YaRN's own name for a further gain
    reach = max(positions, int(trained * factor))
    return Rope(
        _blend(speeds, slowed, factor), reach, options.get("attention_factor", float, usual)
    )


def _longrope(options: Options, speeds: tuple[float, ...], positions: int) -> Rope:
    def divided_by(key: str) -> tuple[float, ...]:
        factors = options.get(key, list)
        if len(factors) != len(speeds) or not all(type(f) in (int, float) and f for f in factors):
            options.refuse(key, f"it must be a list of {len(speeds)} factors")
        return tuple(speed / factor for speed, factor in zip(speeds, factors, strict=True))

    trained = options.get("original_max_position_embeddings", int, positions)
    factor = options.get("factor", float, positions / trained)
    usual = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
    amplitude = options.get("attention_factor", float, usual)
    return Rope(
        divided_by("short_factor"), positions, amplitude, trained, divided_by("long_factor")
    )


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, 1 from `end`, and a straight line between."""
    return float(x > start) if start == end else min(1.0, max(0.0, (x - start) / (end - start)))


def _blend(speeds: tuple[float, ...], slowed: list[float], factor: float) -> tuple[float, ...]:
    return tuple(v * (1 - share + share / factor) for v, share in zip(speeds, slowed, strict=True))


_KINDS = {
    "default": _default,
    "mrope": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
