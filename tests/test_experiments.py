import json

import numpy as np
from flax import nnx
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from experiments import certain, llama
from tests.support import assert_same_bits

CONFIG = {
    "model_type": "llama",
    "tie_word_embeddings": True,
    "vocab_size": 3,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}


def test_certain_on_a_tiny_model(tmp_path, capsys):
    model, tensors = llama.Llama(CONFIG, nnx.Rngs(0)), {}
    for (*path, name), parameter in nnx.to_flat_state(nnx.state(model)):
        weight = parameter[...].T if name == "kernel" else parameter[...]
        tensors[".".join(map(str, ["model", *path, "weight"]))] = np.array(weight, order="C")
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "the": 1, "is": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same_bits(nnx.state(llama.load(str(tmp_path))[0]), nnx.state(model))

    certain.main(str(tmp_path), tokens=8, format=["mxfp4"])
    lines = capsys.readouterr().out.strip().splitlines()
    assert lines[0].startswith("7 layers, 8 tokens")
    cells = lines[-1].replace("|", " ").split()
    assert cells == ["mxfp4", "gfx950", "(inferred)", "100.00%", "100.00%", "0"]
