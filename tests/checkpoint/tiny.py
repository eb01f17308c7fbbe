"""Tiny random models of each family, as transformers builds and saves them. No mxjax here."""

import os

import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 128,
}  # fmt: skip
PLAIN = {key: x for key, x in TEXT.items() if key not in ("num_key_value_heads", "head_dim")}
EXPERTS = TEXT | {"num_experts_per_tok": 2}
NARROW = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 96, "norm_topk_prob": True}
SHARED = NARROW | {"shared_expert_intermediate_size": 32}
ROUTED = {
    "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    "moe_intermediate_size": 32, "topk_method": "noaux_tc",
}  # fmt: skip
LATENT = {
    "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
    "v_head_dim": 16, "num_key_value_heads": 2, "head_dim": 16,
}  # fmt: skip
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
}  # fmt: skip
LLAMA4 = EXPERTS | {"num_local_experts": 4, "intermediate_size_mlp": 96, "num_experts_per_tok": 1}
VISION = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 16, "patch_size": 8,
}  # fmt: skip
QWEN_VISION = {
    "depth": 1, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64,
    "patch_size": 4,
}  # fmt: skip
SEQ2SEQ = {
    "vocab_size": 128, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip
IMAGE_TOKEN = 100

os.environ["USE_HUB_KERNELS"] = "0"  # Or it would download code for gpt-oss's experts.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": [*sections]}}


def _sees(text, vision, key="image_token_id", **more):
    return {"text_config": text, "vision_config": vision, key: IMAGE_TOKEN} | more


def _qwen_sees(text, vision):
    ids = {"video_token_id": 101, "vision_start_token_id": 102, "vision_end_token_id": 103}
    return _sees(text, QWEN_VISION | vision, **ids)


_PLACES = {"num_position_embeddings": 16}
_DEEP = _PLACES | {"deepstack_visual_indexes": [0]}
_SIGLIP = VISION | {"model_type": "siglip_vision_model"}
_LLAMAS = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text granite cohere cohere2 olmo olmo2
    olmo3 smollm3 phi phi3 glm4 starcoder2 stablelm"""

# For each kind of transformers' Auto classes, the settings of each model type.
MODELS = {
    "ForCausalLM": dict.fromkeys(_LLAMAS.split(), TEXT) | {
        "gpt_neox": PLAIN,
        "opt": PLAIN | {"ffn_dim": 96, "word_embed_proj_dim": 32},
        "bloom": PLAIN,
        "falcon": PLAIN,
        "gptj": PLAIN | {"rotary_dim": 16},
        "gpt_bigcode": PLAIN,
        "gpt2": PLAIN,
        "mamba": {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2},
        "qwen3_5_text": TEXT | HYBRID,
        "mixtral": EXPERTS | {"num_local_experts": 4},
        "phimoe": EXPERTS | {"num_local_experts": 4},
        "granitemoe": EXPERTS | {"num_local_experts": 4},
        "gpt_oss": EXPERTS | {"num_local_experts": 4},
        "llama4_text": LLAMA4,
        "olmoe": EXPERTS | {"num_experts": 4},
        "qwen2_moe": SHARED,
        "qwen3_moe": NARROW,
        "qwen3_next": SHARED | HYBRID,
        "qwen3_5_moe_text": SHARED | HYBRID,
        "glm4_moe": EXPERTS | ROUTED,
        "deepseek_v3": EXPERTS | ROUTED | LATENT,
    },
    "ForImageTextToText": {
        "gemma3": _sees(TEXT, VISION, "image_token_index", mm_tokens_per_image=4),
        "paligemma": _sees(
            TEXT | {"model_type": "gemma"}, _SIGLIP | {"vision_use_head": False},
            "image_token_index", projection_dim=64, hidden_size=64,
        ),
        "llava": _sees(
            TEXT | {"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"},
            "image_token_index", vision_feature_layer=-1, image_seq_length=4,
        ),
        "mistral3": _sees(
            TEXT | {"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 32},
            "image_token_index", spatial_merge_size=1,
        ),
        "idefics3": _sees(TEXT | {"model_type": "llama"}, VISION, scale_factor=1, pad_token_id=0),
        "smolvlm": _sees(TEXT | {"model_type": "llama"}, VISION, scale_factor=1, pad_token_id=0),
        "qwen2_vl": _qwen_sees(TEXT | _rope(4, 6, 6), {"embed_dim": 64}),
        "qwen2_5_vl": _qwen_sees(TEXT | _rope(4, 6, 6), {"fullatt_block_indexes": [0]}),
        "qwen3_vl": _qwen_sees(TEXT | _rope(4, 6, 6), _DEEP),
        "qwen3_vl_moe": _qwen_sees(NARROW | _rope(4, 6, 6), _DEEP),
        "qwen3_5": _qwen_sees(TEXT | HYBRID | _rope(2, 1, 1), _PLACES),
        "qwen3_5_moe": _qwen_sees(SHARED | HYBRID | _rope(2, 1, 1), _PLACES),
        "llama4": _sees(
            LLAMA4, VISION | {
                "intermediate_size": 256, "vision_output_dim": 64, "projector_input_dim": 64,
                "projector_output_dim": 64, "image_size": 32,
            }, "image_token_index",
        ),
    },
    "ForMaskedLM": dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet"], PLAIN) | {
        "electra": PLAIN | {"embedding_size": 32},
        "albert": PLAIN | {"embedding_size": 32},
        "distilbert": PLAIN | {"hidden_dim": 96},
        "deberta-v2": PLAIN | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        "modernbert": PLAIN | {"cls_token_id": 1, "sep_token_id": 2},
    },
    "ForSeq2SeqLM": {
        "t5": {
            "vocab_size": 128, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1,
            "num_heads": 2, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0,
        },
        "bart": SEQ2SEQ,
    },
    "ForSpeechSeq2Seq": {
        "whisper": SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 4, "suppress_tokens": []},
    },
    "ForImageClassification": {"vit": VISION, "dinov2": VISION},
    "": {
        "clip": {"text_config": PLAIN, "vision_config": VISION, "projection_dim": 32},
        "siglip": {"text_config": PLAIN, "vision_config": VISION},
    },
}  # fmt: skip
KINDS = {name: kind for kind, models in MODELS.items() for name in models}


def auto_class(name, kind=None):
    return getattr(transformers, f"AutoModel{KINDS[name] if kind is None else kind}")


def save(name, folder, kind=None, dtype=torch.bfloat16, **changes):
    """Every matrix has a size of its own, so that a tensor scale that goes astray shows."""
    settings = MODELS[KINDS[name]][name] | changes
    copies = {key: dict(x) if isinstance(x, dict) else x for key, x in settings.items()}
    torch.manual_seed(0)
    model = auto_class(name, kind).from_config(transformers.AutoConfig.for_model(name, **copies))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.03 + 0.1 * torch.rand(()).item())
    model.to(dtype).save_pretrained(folder)
    return folder


def as_published(folder):
    """Gives towers the names, and Qwen3-VL's experts the axes, that they have on the Hub."""
    tensors = load_file(file := f"{folder}/model.safetensors")
    old, new = "vision_tower.", "vision_tower.vision_model."
    tensors = {k.replace(old, new): x.mT if ".experts." in k else x for k, x in tensors.items()}
    save_file({k: x.contiguous().clone() for k, x in tensors.items()}, file, {"format": "pt"})


REPUBLISHED = ("llava", "paligemma", "gemma3", "qwen3_vl_moe")


def inputs(name, dtype=torch.bfloat16):
    """Inputs that reach every part of the model."""
    kind, generator = KINDS[name], torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 99, (1, 12), generator=generator)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    image = {"pixel_values": noise(1, 3, 16, 16)}
    if kind != "ForImageTextToText":
        return {
            "ForSeq2SeqLM": {"input_ids": tokens, "decoder_input_ids": tokens},
            "ForSpeechSeq2Seq": {"input_features": noise(1, 8, 8), "decoder_input_ids": tokens},
            "ForImageClassification": image,
            "": image | {"input_ids": tokens},
        }.get(kind, {"input_ids": tokens})
    tokens[0, 2:6] = IMAGE_TOKEN
    if name.startswith("qwen"):
        image = {
            "pixel_values": noise(16, 96),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (tokens == IMAGE_TOKEN).int(),
        }
    image |= {
        "mistral3": {"image_sizes": torch.tensor([[16, 16]])},
        "idefics3": {"pixel_values": noise(1, 1, 3, 16, 16)},
        "smolvlm": {"pixel_values": noise(1, 1, 3, 16, 16)},
        "llama4": {"pixel_values": noise(1, 3, 32, 32)},
    }.get(name, {})
    return image | {"input_ids": tokens}
