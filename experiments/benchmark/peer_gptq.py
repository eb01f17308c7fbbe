"""llm-compressor's GPTQ. This file runs in that package's own environment, without mxjax.

python peer_gptq.py SOURCE DESTINATION TOKENS.npy SCHEME [OBSERVER]
"""

# mypy: disable-error-code="import-not-found"

import sys
import time

import numpy as np
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(source: str, destination: str, file: str, preset: str, observer: str = "") -> None:
    """Prints the CPU seconds from loading to saving."""
    torch.set_num_threads(1)  # Idle threads spin, which would count against it.
    tokens, scheme = np.load(file), preset_name_to_scheme(preset, ["Linear"])
    if observer:
        scheme.weights.observer = observer
    start = time.process_time()
    model = AutoModelForCausalLM.from_pretrained(source)
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(source),
        dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": np.ones_like(tokens)}),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(tokens),
        max_seq_length=tokens.shape[1],
    )
    model.save_pretrained(destination, save_compressed=True)
    print(time.process_time() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
