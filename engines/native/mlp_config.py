"""Reads a layer's MLP from config.json."""

from dataclasses import replace

from engines.backends.ops import MAX_SIGMOID_EXPERTS, Clamp, Mixture
from engines.errors import Declined, ModelError
from engines.formats.config_json import ConfigJson
from engines.native.blocks import MlpSpec
from engines.native.families import Family
from engines.native.mixture import MixtureSpec
from engines.native.mlp import GatedMlpSpec
from engines.native.parallel_mlp import ParallelMlpSpec


def read_mlp(family: Family, settings: ConfigJson, layer: int, borrows_kv: bool) -> MlpSpec:
    width = settings.count("hidden_size")
    dense = GatedMlpSpec(width, settings.count("intermediate_size"), family.gelu, settings.flag("mlp_bias"))
    if family.shares_kv and settings.flag("use_double_wide_mlp") and borrows_kv:
        dense = replace(dense, mlp_width=2 * dense.mlp_width)
    if family.parallel_experts and settings.flag("enable_moe_block"):
        routed = MixtureSpec(width, _mixture(family, settings, "num_experts", "top_k_experts"))
        return ParallelMlpSpec(replace(dense, prefix="dense_"), routed)
    if not family.experts or _is_dense(family, settings, layer):
        return dense
    if family.sigmoid_experts:
        return _sigmoid_mixture(family, settings, width)
    mixture = _mixture(
        family, settings, "num_experts" if settings.get("num_experts") else "num_local_experts"
    )
    if family.clamped_experts:
        clamp = Clamp(settings.number("swiglu_limit"), settings.number("swiglu_alpha"))
        return MixtureSpec(width, replace(mixture, clamp=clamp), biased=True)
    if family.gated_shared_expert:
        shared_width = settings.count("shared_expert_intermediate_size")
        shared = GatedMlpSpec(width, shared_width, family.gelu, module="mlp.shared_expert", prefix="shared_")
        return MixtureSpec(width, mixture, shared=shared, gates_shared=True)
    return MixtureSpec(width, mixture)


def _is_dense(family: Family, settings: ConfigJson, layer: int) -> bool:
    if family.sigmoid_experts and settings.get("mlp_layer_types"):
        return bool(settings.items("mlp_layer_types", layer + 1)[layer] != "sparse")
    if family.sigmoid_experts:
        return layer < settings.count("first_k_dense_replace", least=0)
    dense = settings.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise ModelError("config.json: mlp_only_layers must be a list")
    return layer in dense or (layer + 1) % settings.count("decoder_sparse_step", 1) != 0


def _mixture(
    family: Family, settings: ConfigJson, count_key: str, chosen_key: str = "num_experts_per_tok"
) -> Mixture:
    experts = settings.count(count_key)
    chosen = settings.count(chosen_key)
    if chosen > experts:
        raise ModelError(f"config.json: {chosen_key} is {chosen}, but there are {experts} experts")
    width = settings.count("moe_intermediate_size", settings.count("intermediate_size"))
    normalize = settings.flag("norm_topk_prob") or family.always_normalizes
    return Mixture(experts, chosen, width, normalize, gelu=family.gelu)


def _sigmoid_mixture(family: Family, settings: ConfigJson, width: int) -> MixtureSpec:
    mixture = _mixture(family, settings, "n_routed_experts")
    if mixture.experts > MAX_SIGMOID_EXPERTS:
        raise Declined(f"config.json: n_routed_experts is over {MAX_SIGMOID_EXPERTS}")
    groups = settings.count("n_group", 1)
    chosen_groups = settings.count("topk_group", 1)
    size, spare = divmod(mixture.experts, groups)
    if spare or size < 2 or chosen_groups > groups or chosen_groups * size < mixture.chosen:
        raise ModelError(
            f"config.json: n_group = {groups} and topk_group = {chosen_groups} "
            f"can't choose {mixture.chosen} of {mixture.experts} experts"
        )
    shared_width = settings.count("n_shared_experts", least=0) * mixture.mlp_width
    shared = GatedMlpSpec(width, shared_width, family.gelu, module="mlp.shared_experts", prefix="shared_")
    return MixtureSpec(
        width,
        replace(mixture, sigmoid=True, groups=groups, chosen_groups=chosen_groups),
        scale=settings.number("routed_scaling_factor", 1),
        shared=shared if shared_width else None,
    )
