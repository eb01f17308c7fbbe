"""From a model's `config.json` and its family's row, all that decides what it computes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

from mxjax._src.families import FAMILIES, Family, Wiring
from mxjax.models.fields import Fields
from mxjax.models.rope import ORIGINAL, Rope, rope_of

_TANH_GELU = functools.partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _TANH_GELU),
    "relu": jax.nn.relu,
}
RUNNABLE = tuple(kind for kind, family in FAMILIES.items() if family.wiring)

# Every family reads these. The sizes have no default.
_COMMON = dict.fromkeys(
    "vocab_size hidden_size num_hidden_layers num_attention_heads max_position_embeddings "
    f"rope_parameters rope_scaling partial_rotary_factor {ORIGINAL} dtype torch_dtype".split()
)
# What these settings must be, where a configuration has them.
_ASSUMED = {
    "add_cross_attention": False,
    "is_causal": True,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


class Group(NamedTuple):
    """Linear layers that read one input.

    Attributes:
        paths: Theirs, within the layer.
        adds: Whether the output is added to the residual stream.
        routed: Whether they are `Experts`.
    """

    paths: tuple[str, ...]
    adds: bool
    routed: bool


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A decoder's sizes and settings. Make one with `Architecture.of`.

    Attributes:
        family: Its row in the table of families.
        vocabulary: The number of tokens.
        width: That of the residual stream.
        hidden: That of the MLP.
        heads: The number of queries at each position.
        shared_heads: The number of keys and values.
        head_size: The length of each.
        context: The most tokens that it was made for, if that is stated.
        windows: For each layer, how many tokens a query sees, or `None` for all so far.
        routed: For each layer, whether its MLP is a mixture of experts.
        experts: How many such a layer has.
        chosen: How many each token goes to.
        expert_hidden: The width of each.
        renormalise: Whether the chosen experts' weights add up to 1.
        rope: The rotary positions, or `None` for learned ones.
        layer_norm: Whether the norms centre their input and add a bias.
        epsilon: The norms'.
        head_norms: Whether queries and keys are normalised.
        sinks: Whether each head has a learned logit that takes attention and adds nothing.
        fused_by_head: Whether a fused projection gives each head's query, key and value in turn.
        parallel: Whether the MLP reads the layer's input, as the attention does.
        activation: The name of the MLP's.
        swiglu: The slope and the limit of gpt-oss's activation, which takes that one's place.
        biases: For each of a layer's four groups, whether its linear layers have them.
        tied: Whether the embedding is also the output layer.
        float_bits: The width in which the configuration says that weights are stored.

    Examples:
        >>> from mxjax import models
        >>> config = {"model_type": "gpt2", "vocab_size": 256, "n_embd": 64, "n_head": 2}
        >>> models.Architecture.of(config | {"n_layer": 3}).head_size
        32
    """

    family: Family = dataclasses.field(repr=False)
    vocabulary: int
    width: int
    hidden: int
    heads: int
    shared_heads: int
    head_size: int
    context: int | None
    windows: tuple[int | None, ...]
    routed: tuple[bool, ...]
    experts: int
    chosen: int
    expert_hidden: int
    renormalise: bool
    rope: Rope | None = dataclasses.field(repr=False)
    layer_norm: bool
    epsilon: float
    head_norms: bool
    sinks: bool
    fused_by_head: bool
    parallel: bool
    activation: str
    swiglu: tuple[float, float] | None
    biases: tuple[bool, ...]
    tied: bool
    float_bits: int

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(self.windows)

    @property
    def wiring(self) -> Wiring:
        """The names of its parts."""
        assert self.family.wiring is not None
        return self.family.wiring

    @functools.cached_property
    def groups(self) -> tuple[tuple[Group, ...], ...]:
        """Each layer's four groups of linear layers."""
        qkv, out, *dense = self.wiring.groups

        def of_layer(routed: bool) -> tuple[Group, ...]:
            up, down = self.wiring.experts if routed else dense
            attention = Group(qkv, False, False), Group(out, True, False)
            return *attention, Group(up, False, routed), Group(down, True, routed)

        return tuple(map(of_layer, self.routed))

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Architecture:
        """Returns that of a `config.json`, with transformers' defaults for what it leaves out.

        Raises:
            ValueError: For a family or a setting that mxjax cannot run, which it names.
        """
        stated = Fields(config)
        family = FAMILIES[stated.choice("model_type", RUNNABLE)]
        for key, value in _ASSUMED.items():
            if stated.flag(key, value) != value:
                stated.refuse(key, f"only {value}")
        assert family.wiring is not None
        wiring, s = family.wiring, _settings(config, family.wiring)
        width, heads = s.count("hidden_size"), s.count("num_attention_heads")
        depth, head_size = s.count("num_hidden_layers"), s.count("head_dim", width // heads)
        if heads % (shared_heads := s.count("num_key_value_heads", heads)):
            s.refuse("num_key_value_heads", f"a divisor of its {heads} heads")
        hidden, experts = (
            s.count("intermediate_size", 4 * width),
            s.count("num_experts", 0, least=0),
        )
        if (chosen := s.count("num_experts_per_tok", 0, least=min(experts, 1))) > experts > 0:
            s.refuse("num_experts_per_tok", f"no more than its {experts} experts")
        step, dense = s.count("decoder_sparse_step", 1), s.items("mlp_only_layers")
        attention_bias, mlp_bias = s.flag("attention_bias"), s.flag("mlp_bias")
        context, clamped = "max_position_embeddings", "swiglu_limit" in s.values
        dtype = s.values["dtype"] or s.values["torch_dtype"]
        return cls(
            family=family,
            vocabulary=s.count("vocab_size"),
            width=width,
            hidden=hidden,
            heads=heads,
            shared_heads=shared_heads,
            head_size=head_size,
            context=s.count(context) if s.given(context) or wiring.positions else None,
            windows=_windows(s, depth),
            routed=tuple(
                experts > 0 and i not in dense and (i + 1) % step == 0 for i in range(depth)
            ),
            experts=experts,
            chosen=chosen,
            expert_hidden=s.count("moe_intermediate_size", hidden),
            renormalise=s.flag("norm_topk_prob", True),
            rope=None if wiring.positions else rope_of(_rotary(s), head_size),
            layer_norm=s.flag("layer_norm"),
            epsilon=s.number("layer_norm_eps" if s.flag("layer_norm") else "rms_norm_eps"),
            head_norms=s.flag("head_norms"),
            sinks=s.flag("sinks"),
            fused_by_head=s.flag("fused_by_head"),
            parallel=s.flag("use_parallel_residual"),
            activation=s.choice("hidden_act", ACTIVATIONS),
            swiglu=(s.number("swiglu_alpha"), s.number("swiglu_limit")) if clamped else None,
            biases=(attention_bias or s.flag("qkv_bias"), attention_bias, mlp_bias, mlp_bias),
            tied=s.flag("tie_word_embeddings"),
            float_bits=16 if dtype in ("bfloat16", "float16") else 32,
        )


def _settings(config: Mapping[str, Any], wiring: Wiring) -> Fields:
    """Only what the family reads, as transformers leaves a stray key of another family alone."""
    read = {
        key: config.get(wiring.aliases.get(key, key), config.get(key, default))
        for key, default in {**_COMMON, **wiring.reads}.items()
    }
    return Fields({**read, **wiring.fixed})


def _rotary(s: Fields) -> Fields:
    """The rotary settings, which have moved between releases of transformers."""
    nested = s.table("rope_scaling") or s.table("rope_parameters")
    if any(isinstance(value, Mapping) for value in nested.values()):
        s.refuse("rope_parameters", "one set for all layers")
    original = s.values[ORIGINAL] or nested.get(ORIGINAL, s.values["max_position_embeddings"])
    return Fields({**s.values, "rope_type": nested.get("type"), **nested, ORIGINAL: original})


def _windows(s: Fields, depth: int) -> tuple[int | None, ...]:
    used = s.given("sliding_window") and s.flag("use_sliding_window", True)
    first, step = s.count("max_window_layers", 0, least=0), s.count("window_step", 1)
    usual = [_LAYER_TYPES[used and i >= first and i % step == 0] for i in range(depth)]
    types = s.items("layer_types") or usual
    if len(types) != depth or any(kind not in _LAYER_TYPES[: 1 + used] for kind in types):
        s.refuse("layer_types", f"{' or '.join(_LAYER_TYPES[: 1 + used])} for each layer")
    return tuple(s.count("sliding_window") if kind == _LAYER_TYPES[1] else None for kind in types)
