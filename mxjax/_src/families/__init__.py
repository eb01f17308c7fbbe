"""The structure of each known family of models, as its checkpoints name it.

A name here stands for the last whole names of a module's path: `mlp.gate` is any module that ends
so. Each row is tested in each of its `readers`.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mxjax._src.families.decoders import WIRINGS, Names, Wiring

READERS = ("transformers", "vllm")
_NO_VLLM = READERS[:1]


class Stack(NamedTuple):
    """A tensor that holds one matrix for each expert.

    Attributes:
        name: How the tensor's name ends.
        inputs: The axis that a matmul contracts.
        parts: What servers call an expert's matrices, which share the outputs in equal runs. If
            there are none, they take no quantised experts one by one.
    """

    name: str
    inputs: int
    parts: Names = ()


@dataclasses.dataclass(frozen=True)
class Family:
    """What `convert` and `save` must know of a model.

    Attributes:
        linear: The layers to quantise. All other modules are kept.
        fused: Groups of siblings that a server multiplies by at once, under one tensor scale.
        routers: Small layers that steer experts or a recurrence.
        heads: Output layers. One that is tied to the embedding has no tensor of its own.
        towers: Parts of a path that mark the encoder of another modality, or a drafting layer.
        stacks: Its stacked experts: those that read the model's width, then those that write it.
        experts_in_transformers: How that library takes quantised experts: it `"stacks"` them as it
            loads, holds them `"apart"` if anything is quantised, or reads only OpenAI's
            `"gpt-oss"` layout. With `None` it takes none.
        in_place: Whether its modules work while their weights are packed. If not, transformers is
            told to decode them as it loads.
        inputs_first: Whether linear layers are `(in, out)`.
        prefix: What transformers adds to, or takes from, paths as a head is added or left out.
        renames: Regular expressions and replacements that give transformers' paths.
        readers: The programs that are known to load it quantised.
        wiring: How to run it, if mxjax can.
    """

    linear: Names
    fused: tuple[Names, ...] = ()
    routers: Names = ()
    heads: Names = ("lm_head", "score", "classifier", "qa_outputs")
    towers: Names = ()
    stacks: tuple[Stack, ...] = ()
    experts_in_transformers: str | None = "stacks"
    in_place: bool = True
    inputs_first: bool = False
    prefix: str = "model"
    renames: tuple[tuple[str, str], ...] = ()
    readers: Names = READERS
    wiring: Wiring | None = None

    def but(self, **changes: Any) -> Family:
        return dataclasses.replace(self, **changes)

    def stack(self, name: str) -> Stack | None:
        """What a tensor is, if it holds stacked experts."""
        return next((stack for stack in self.stacks if ends_with(name, [stack.name])), None)

    def oriented(self, config: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Family:
        """With its stacks' axes as a checkpoint has them, or with no stacks if neither order fits.

        Some releases of transformers save them turned. The model's width tells the two apart.
        """
        width = (config.get("text_config") or config).get("hidden_size")
        turned = tuple(stack._replace(inputs=-3 - stack.inputs) for stack in self.stacks)

        def fits(family: Family, name: str) -> bool:
            if len(shapes[name]) != 3 or not (stack := family.stack(name)):
                return True
            widens = stack is family.stacks[0]
            return width in (None, shapes[name][stack.inputs if widens else -3 - stack.inputs])

        orders = (self, self.but(stacks=turned), self.but(stacks=()))
        return next(family for family in orders if all(fits(family, name) for name in shapes))

    def in_tower(self, module: str) -> bool:
        return any(f".{tower}." in f".{module}." for tower in self.towers)

    def spellings(self, module: str) -> set[str]:
        """Every path that a reader may give a module of the file."""
        renamed = module
        for pattern, replacement in self.renames:
            renamed = re.sub(pattern, replacement, renamed)
        bare = {path.removeprefix(f"{self.prefix}.") for path in (module, renamed)}
        return bare | {f"{self.prefix}.{path}" for path in bare}


def ends_with(path: str, names: Iterable[str]) -> bool:
    """Whether a path's last whole names are one of these."""
    return f".{path}".endswith(tuple(f".{name}" for name in names))


def _names(text: str) -> Names:
    return tuple(text.split())


_QKV, _GATE_UP = _names("q_proj k_proj v_proj"), _names("gate_proj up_proj")
_DELTA = _names("in_proj_qkv in_proj_z"), _names("in_proj_b in_proj_a")
_QUERY_KEY_VALUE = _names("query key value")

LLAMA = Family((*_QKV, *_GATE_UP, "o_proj", "down_proj"), (_QKV, _GATE_UP))
NEOX = Family(_names("query_key_value dense dense_h_to_4h dense_4h_to_h"), prefix="transformer")
GPT2 = Family(_names("c_attn q_attn c_proj c_fc"), prefix="transformer")
OPT = Family((*_QKV, "out_proj", "fc1", "fc2"), (_QKV,))

_ROUTERS = _names("mlp.gate shared_expert_gate")
_OUTPUTS_FIRST = (
    Stack("experts.gate_up_proj", -1, _GATE_UP),
    Stack("experts.down_proj", -1, ("down_proj",)),
)
_INPUTS_FIRST = tuple(stack._replace(inputs=-2) for stack in _OUTPUTS_FIRST)
QWEN_MOE = LLAMA.but(routers=_ROUTERS, stacks=_OUTPUTS_FIRST, towers=("mtp",))
QWEN3_5 = QWEN_MOE.but(
    linear=(*LLAMA.linear, *_DELTA[0], "in_proj_qkvz", "out_proj"),
    fused=(*LLAMA.fused, *_DELTA),
    routers=(*_ROUTERS, *_DELTA[1], "in_proj_ba"),
)
MIXTRAL = Family(
    (*_QKV, "o_proj", "w1", "w2", "w3"),
    (_QKV, ("w1", "w3")),
    routers=("block_sparse_moe.gate",),
    renames=((r"block_sparse_moe\.gate$", "mlp.router"), ("block_sparse_moe", "mlp")),
)
LLAMA4 = LLAMA.but(routers=("router",), stacks=_INPUTS_FIRST, experts_in_transformers="apart")

LLAVA = LLAMA.but(
    towers=("vision_tower", "multi_modal_projector"),
    renames=(
        (r"^language_model\.model", "language_model"),
        (r"^language_model\.lm_head", "lm_head"),
        (r"vision_tower\.vision_model", "vision_tower"),
    ),
)
_QWEN_SEES: dict[str, Any] = {
    "towers": ("visual", "mtp"),
    "renames": ((r"^model\.(layers|embed_tokens)", r"language_model.\1"),),
}

BERT = Family(
    (*_QUERY_KEY_VALUE, "intermediate.dense", "output.dense"),
    (_QUERY_KEY_VALUE,),
    heads=_names(
        "pooler.dense classifier classifier.dense classifier.out_proj qa_outputs lm_head.dense "
        "lm_head.decoder cls.predictions.transform.dense cls.predictions.decoder "
        "cls.seq_relationship"
    ),
    prefix="bert",
)
VIT = BERT.but(linear=(*BERT.linear, "fc1", "fc2"), in_place=False, prefix="vit", readers=_NO_VLLM)

FAMILIES: dict[str, Family] = {
    # Decoders.
    **dict.fromkeys(_names("llama mistral qwen2 qwen3 smollm3 granite stablelm"), LLAMA),
    **dict.fromkeys(_names("gemma gemma2 gemma3_text cohere cohere2 olmo olmo2 olmo3"), LLAMA),
    "glm4": LLAMA.but(linear=(*_QKV, "o_proj", "gate_up_proj", "down_proj")),
    "phi3": Family(_names("qkv_proj o_proj gate_up_proj down_proj")),
    "phi": OPT.but(linear=(*_QKV, "dense", "fc1", "fc2")),
    "starcoder2": OPT.but(linear=(*_QKV, "o_proj", "c_fc", "c_proj")),
    "gptj": OPT.but(linear=(*_QKV, "out_proj", "fc_in", "fc_out"), prefix="transformer"),
    "opt": OPT,
    "gpt_neox": NEOX.but(heads=(*NEOX.heads, "embed_out"), prefix="gpt_neox"),
    "bloom": NEOX.but(readers=_NO_VLLM),
    "falcon": NEOX.but(in_place=False),
    "gpt_bigcode": GPT2.but(in_place=False),
    "gpt2": GPT2.but(inputs_first=True, readers=()),
    "mamba": Family(
        _names("in_proj out_proj"), routers=("x_proj", "dt_proj"), in_place=False, readers=_NO_VLLM
    ),
    "qwen3_5_text": QWEN3_5,
    # Mixtures of experts.
    **dict.fromkeys(_names("mixtral phimoe"), MIXTRAL),
    **dict.fromkeys(_names("qwen2_moe qwen3_moe olmoe glm4_moe"), QWEN_MOE),
    **dict.fromkeys(_names("qwen3_next qwen3_5_moe_text"), QWEN3_5),
    "deepseek_v3": QWEN_MOE.but(
        linear=(*LLAMA.linear, *_names("q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj")),
        fused=(_GATE_UP, ("q_a_proj", "kv_a_proj_with_mqa")),
    ),
    "llama4_text": LLAMA4,
    "gpt_oss": LLAMA.but(
        routers=("router",),
        stacks=tuple(stack._replace(parts=()) for stack in _INPUTS_FIRST),
        experts_in_transformers="gpt-oss",
    ),
    "granitemoe": LLAMA.but(
        routers=("router.layer",),
        stacks=(Stack("input_linear.weight", -1), Stack("output_linear.weight", -1)),
        experts_in_transformers=None,
    ),
    # Vision-language models.
    **dict.fromkeys(_names("llava paligemma mistral3 gemma3"), LLAVA),
    **dict.fromkeys(_names("idefics3 smolvlm"), LLAMA.but(towers=("vision_model", "connector"))),
    **dict.fromkeys(_names("qwen2_vl qwen2_5_vl qwen3_vl"), LLAMA.but(**_QWEN_SEES)),
    **dict.fromkeys(_names("qwen3_5 qwen3_5_moe"), QWEN3_5.but(**_QWEN_SEES)),
    "qwen3_vl_moe": QWEN_MOE.but(**_QWEN_SEES, stacks=_INPUTS_FIRST, experts_in_transformers=None),
    "llama4": LLAMA4.but(towers=("vision_model", "multi_modal_projector"), prefix="language_model"),
    # Encoders, and encoders with decoders.
    "bert": BERT,
    **dict.fromkeys(_names("roberta xlm-roberta"), BERT.but(prefix="roberta")),
    "electra": BERT.but(
        heads=(
            *BERT.heads,
            *_names("generator_lm_head generator_predictions.dense"),
            *_names("discriminator_predictions.dense discriminator_predictions.dense_prediction"),
        ),
        prefix="electra",
    ),
    "albert": BERT.but(
        linear=(*_QUERY_KEY_VALUE, "attention.dense", "ffn", "ffn_output"),
        heads=(*BERT.heads, "pooler", "predictions.dense", "predictions.decoder"),
        prefix="albert",
        readers=_NO_VLLM,
    ),
    "distilbert": Family(
        _names("q_lin k_lin v_lin out_lin lin1 lin2"),
        (_names("q_lin k_lin v_lin"),),
        heads=_names("vocab_transform vocab_projector pre_classifier classifier qa_outputs"),
        prefix="distilbert",
        readers=_NO_VLLM,
    ),
    "deberta-v2": BERT.but(
        linear=_names("query_proj key_proj value_proj intermediate.dense output.dense"),
        fused=(_names("query_proj key_proj value_proj"),),
        prefix="deberta",
        readers=_NO_VLLM,
    ),
    "mpnet": BERT.but(
        linear=_names("q k v o intermediate.dense output.dense"),
        fused=(_names("q k v"),),
        in_place=False,
        prefix="mpnet",
        readers=_NO_VLLM,
    ),
    "modernbert": Family(
        _names("Wqkv Wo Wi"), heads=_names("head.dense decoder classifier"), in_place=False
    ),
    "t5": Family(
        _names("q k v o wi wi_0 wi_1 wo"),
        (_names("q k v"), _names("wi_0 wi_1")),
        in_place=False,
        readers=_NO_VLLM,
    ),
    "bart": OPT.but(
        heads=(*OPT.heads, "classification_head.dense", "classification_head.out_proj"),
        readers=_NO_VLLM,
    ),
    "whisper": OPT.but(heads=("proj_out", "projector", "classifier")),
    "vit": VIT,
    "dinov2": VIT.but(readers=()),
    "clip": OPT.but(heads=("text_projection", "visual_projection", "classifier"), prefix="clip"),
    "siglip": OPT.but(towers=("head",), in_place=False, prefix="siglip", readers=_NO_VLLM),
}
FAMILIES |= {kind: FAMILIES[kind].but(wiring=wiring) for kind, wiring in WIRINGS.items()}

# For a model of no known family, any of these is taken to be fused.
ANY_FUSED = (
    *dict.fromkeys(group for family in FAMILIES.values() for group in family.fused),
    _names("wq wk wv"),
)


def family_of(config: Mapping[str, Any], tensors: Iterable[str]) -> Family | None:
    """A model's family, if the table has it and the tensors bear that out."""
    kind = config.get("model_type")
    family = FAMILIES.get(kind) if isinstance(kind, str) else None
    if family is None:
        return None
    modules = (name.removesuffix(".weight") for name in tensors)
    return family if any(ends_with(module, family.linear) for module in modules) else None


def fused_groups(modules: Iterable[str], family: Family | None = None) -> list[tuple[str, ...]]:
    """The groups of sibling modules that a server multiplies by at once, under one tensor scale."""
    groups = collections.defaultdict(list)
    for module in modules:
        parent, _, last = module.rpartition(".")
        for names in ANY_FUSED if family is None else family.fused:
            if last in names:
                groups[parent, names].append(module)
    return [tuple(group) for group in groups.values() if len(group) > 1]
