"""The part of the table that says how a family's decoder is put together."""

import dataclasses
from collections.abc import Mapping
from typing import Any

Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Wiring:
    """What `mxjax.models` must know to run a decoder. Paths within a layer are whole.

    Attributes:
        groups: A layer's linear layers, in the order that they run. Each group reads one input.
        reads: The configuration's keys that matter, with transformers' defaults for them.
        fixed: Settings that the configuration cannot change.
        aliases: The family's own spellings of keys, which come first.
        norms: Those before the attention and before the MLP.
        router: The layer that chooses experts.
        experts: What takes the place of the last two groups in a layer that has a router.
        ends: The embedding, the list of layers, the last norm and the output layer.
        positions: The embedding of positions, if they are not rotary.
    """

    groups: tuple[Names, Names, Names, Names]
    reads: Mapping[str, Any] = dataclasses.field(hash=False)
    fixed: Mapping[str, Any] = dataclasses.field(hash=False, default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(hash=False, default_factory=dict)
    norms: Names = ("input_layernorm", "post_attention_layernorm")
    router: str = ""
    experts: tuple[Names, ...] = ()
    ends: Names = ("embed_tokens", "layers", "norm", "lm_head")
    positions: str = ""

    def but(self, reads: Mapping[str, Any], **changes: Any) -> Wiring:
        """With more keys to read, or other defaults."""
        return dataclasses.replace(self, reads={**self.reads, **reads}, **changes)


def _groups(parent: str, *groups: str) -> Any:
    return tuple(tuple(f"{parent}.{name}" for name in group.split()) for group in groups)


_LLAMA = Wiring(
    _groups("self_attn", "q_proj k_proj v_proj", "o_proj")
    + _groups("mlp", "gate_proj up_proj", "down_proj"),
    {"num_key_value_heads": None, "head_dim": None, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
    | {"rope_theta": 1e4, "tie_word_embeddings": False, "intermediate_size": None},
    aliases={"num_experts": "num_local_experts"},
)
_MISTRAL = _LLAMA.but({"num_key_value_heads": 8, "sliding_window": 4096})
_QWEN = _MISTRAL.but({"num_key_value_heads": 32, "use_sliding_window": False})
_QWEN_DENSE = _QWEN.but({"max_window_layers": 28, "layer_types": None})
_NORMED = {"head_norms": True}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_GPT = {"layer_norm": True, "mlp_bias": True}

# The decoders that `mxjax.models` runs. Their logits are tested against transformers'.
WIRINGS = {
    "llama": _LLAMA.but({"attention_bias": False, "mlp_bias": False}),
    "mistral": _MISTRAL,
    "qwen2": _QWEN_DENSE.but({}, fixed={"qkv_bias": True}),
    "qwen3": _QWEN_DENSE.but({"head_dim": 128, "attention_bias": False}, fixed=_NORMED),
    "gpt2": Wiring(
        _groups("attn", "c_attn", "c_proj") + _groups("mlp", "c_fc", "c_proj"),
        {"layer_norm_eps": 1e-5, "hidden_act": "gelu_new", "tie_word_embeddings": True}
        | {"intermediate_size": None, "max_position_embeddings": 1024},
        _GPT | {"attention_bias": True},
        {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
        | {"max_position_embeddings": "n_positions", "intermediate_size": "n_inner"}
        | {"layer_norm_eps": "layer_norm_epsilon", "hidden_act": "activation_function"},
        norms=("ln_1", "ln_2"),
        ends=("wte", "h", "ln_f", "lm_head"),
        positions="wpe",
    ),
    "gpt_neox": Wiring(
        _groups("attention", "query_key_value", "dense")
        + _groups("mlp", "dense_h_to_4h", "dense_4h_to_h"),
        {"layer_norm_eps": 1e-5, "hidden_act": "gelu", "tie_word_embeddings": False}
        | {"intermediate_size": None, "rope_theta": 1e4, "partial_rotary_factor": 0.25}
        | {"use_parallel_residual": True, "attention_bias": True},
        _GPT | {"fused_by_head": True},
        {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
        ends=("embed_in", "layers", "final_layer_norm", "embed_out"),
    ),
    "mixtral": _MISTRAL.but(
        {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_experts": 8, "num_experts_per_tok": 2},
        router="block_sparse_moe.gate",
        experts=_groups("block_sparse_moe.experts", "w1 w3", "w2"),
    ),
    "qwen3_moe": _QWEN.but(
        {"num_key_value_heads": 4, "attention_bias": False, "moe_intermediate_size": 768}
        | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False}
        | {"decoder_sparse_step": 1, "mlp_only_layers": None},
        fixed=_NORMED,
        router="mlp.gate",
        experts=_groups("mlp.experts", "gate_proj up_proj", "down_proj"),
    ),
    "gpt_oss": _MISTRAL.but(
        {"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5, "attention_bias": True}
        | {"sliding_window": 128, "layer_types": None, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
        | {"num_experts": 128, "num_experts_per_tok": 4}
        | {"rope_parameters": _YARN | {"original_max_position_embeddings": 4096}},
        fixed={"sinks": True, "mlp_bias": True, "window_step": 2},
        router="mlp.router",
        experts=_groups("mlp.experts", "gate_up_proj", "down_proj"),
    ),
}
