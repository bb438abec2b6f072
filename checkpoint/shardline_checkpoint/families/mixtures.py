"""Reads the mixtures of experts that several families have in common."""

from dataclasses import replace
from typing import Any

from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.mixture import Fused, Latent, MixtureSpec
from shardline_checkpoint.blocks.mlp import MlpSpec
from shardline_checkpoint.families.common import ACTIVATIONS, depth, flag, read_mlp
from shardline_checkpoint.options import Options
from shardline_checkpoint.routing import Routing

_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def read_routing(options: Options, chosen: str = "num_experts_per_tok", **fields: Any) -> Routing:
    """transformers takes `num_local_experts` for a family's own name, and lets it win."""
    counts = [options.optional(key, int) for key in _COUNTS]
    count = next(filter(None, counts), None) or options.get("num_experts", int)
    try:
        return Routing(count=count, chosen=options.get(chosen, int), **fields)
    except ValueError as error:
        options.refuse(chosen, str(error))


def mixture(
    routing: Routing, expert: MlpSpec, module: str = "mlp.experts", **changes: Any
) -> MixtureSpec:
    """Experts that are saved in `module`, one by one or as transformers holds them."""
    up = "gate_up_proj" if len(expert.up) == 2 else "up_proj"
    fused = (Fused(f"{module}.{up}", f"{module}.down_proj"),)
    spec = MixtureSpec(routing=routing, expert=expert.under(f"{module}.{{}}"), fused=fused)
    return replace(spec, **changes)


def qwen_mixture(options: Options, renormalize: bool, shared: bool = False) -> MixtureSpec:
    routing = read_routing(options, renormalize=renormalize)
    spec = mixture(routing, read_mlp(options, "moe_intermediate_size"))
    if not shared:
        return spec
    mlp = read_mlp(options, "shared_expert_intermediate_size").under("mlp.shared_expert")
    return replace(spec, shared=mlp, shared_gate="mlp.shared_expert_gate")


def qwen_mlps(options: Options, shared: bool = False) -> list[BlockSpec]:
    sparse = qwen_mixture(options, flag(options, "norm_topk_prob"), shared)
    dense, plain = read_mlp(options), options.get("mlp_only_layers", list, [])
    step = options.get("decoder_sparse_step", int, 1)
    return [dense if i in plain or (i + 1) % step else sparse for i in range(depth(options))]


def deepseek_mixture(options: Options) -> MixtureSpec:
    expert = read_mlp(options, "moe_intermediate_size")
    width = expert.width * (options.nonzero("n_shared_experts", int) or 0)
    return _by_grouped_sigmoid(options, "mlp", expert, width)


def deepseek_mlps(options: Options) -> list[BlockSpec]:
    if options.get("moe_layer_freq", int, 1) != 1:
        options.refuse("moe_layer_freq", "every layer after the dense ones must have experts")
    dense, sparse = read_mlp(options), deepseek_mixture(options)
    first = options.nonzero("first_k_dense_replace", int) or 0
    return [dense if i < first else sparse for i in range(depth(options))]


def nemotron_mixture(options: Options) -> MixtureSpec:
    activation = options.choice("mlp_hidden_act", ACTIVATIONS, "relu2")
    width, biased = options.get("moe_intermediate_size", int), flag(options, "mlp_bias")
    expert = MlpSpec(width=width, activation=activation, up=("up_proj",))
    options.dismiss("n_shared_experts")  # there is one, whose width is given
    width = options.get("moe_shared_expert_intermediate_size", int)
    spec = _by_grouped_sigmoid(options, "mixer", expert, width)
    size = options.optional("moe_latent_size", int)
    return replace(
        spec,
        shared=spec.shared and replace(spec.shared, biased=biased),
        latent=Latent(size, "mixer.fc1_latent_proj", "mixer.fc2_latent_proj", biased)
        if size
        else None,
    )


def granite_mlp(options: Options) -> BlockSpec:
    """Routed experts, a shared MLP, or both."""
    names: dict[str, Any] = {"up": ("input_linear",) * 2, "down": "output_linear"}
    shared = None
    if options.nonzero("shared_intermediate_size", int):
        shared = read_mlp(options, "shared_intermediate_size", **names).under("shared_mlp")
    if shared and not options.nonzero("num_local_experts", int):
        options.dismiss("intermediate_size", "num_experts_per_tok")
        return shared
    module = "block_sparse_moe"
    spec = mixture(read_routing(options, renormalize=True), read_mlp(options), f"{module}.experts")
    published = Fused(f"{module}.input_linear", f"{module}.output_linear")
    fused = published, replace(spec.fused[0], router=f"{module}.router")
    return replace(spec, fused=fused, router=f"{module}.router.layer", shared=shared)


def _by_grouped_sigmoid(
    options: Options, module: str, expert: MlpSpec, shared_width: int
) -> MixtureSpec:
    options.dismiss("aux_loss_alpha", "seq_aux", "ep_size")
    for key, only in {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}.items():
        if options.get(key, str, only) != only:
            options.refuse(key, f"this family has only {only}")
    routing = read_routing(
        options,
        renormalize=flag(options, "norm_topk_prob"),
        sigmoid=True,
        scale=options.get("routed_scaling_factor", float, 1.0),
        groups=options.get("n_group", int, 1),
        chosen_groups=options.get("topk_group", int, 1),
    )
    shared = replace(expert, width=shared_width).under(f"{module}.shared_experts")
    return mixture(
        routing,
        expert,
        f"{module}.experts",
        router=f"{module}.gate",
        correction=f"{module}.gate.e_score_correction_bias",
        shared=shared if shared_width else None,
    )
