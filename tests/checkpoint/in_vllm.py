"""Loads folders with vLLM's own models and weight loader, on a CPU. No mxjax here.

`python in_vllm.py JOBS RESULTS`: JOBS lists pairs of a quantised folder and its decoded twin. For
each, RESULTS gets the error that vLLM raised, or how the two models' parameters differ.

The choice of kernels is mocked, and so are the libraries for images, which loading does not use.
"""

import importlib.abc
import importlib.machinery
import json
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import decoding
import torch
import transformers


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("torchvision", "cv2"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module):
        pass


def prepare():
    os.environ |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CACHE_ROOT": tempfile.mkdtemp(dir="."),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    transformers.utils.is_torchvision_available()  # It keeps its answer.
    sys.meta_path.append(Absent())
    from vllm.config import model as model_config
    from vllm.model_executor.layers import quantization
    from vllm.model_executor.models import registry
    from vllm.platforms import cpu

    registry._run_in_subprocess = lambda function: function()
    cpu.CpuPlatform.check_and_update_config = mock.Mock()
    model_config.processor_has_attr = mock.Mock(return_value=False)
    for op in ("gelu_new", "gelu_quick", "gelu_fast"):
        setattr(torch.ops._C, op, None)
    root = Path(quantization.__path__[0])
    for file in [root / "mxfp4.py", *root.glob("compressed_tensors/*/*_*fp[468].py")]:
        name = ".".join(file.relative_to(root).with_suffix("").parts)
        names = vars(importlib.import_module(f"{quantization.__name__}.{name}"))
        for key in names:
            if re.fullmatch(r"init_\w+_kernel", key):
                names[key] = mock.MagicMock()
            elif re.fullmatch(r"select_\w+_(backend|experts)", key):
                names[key] = mock.Mock(return_value=(mock.MagicMock(), mock.MagicMock()))


def load(folder):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 16}
    config = EngineArgs(folder, **options).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            store = Path(tempfile.mkdtemp(dir="."), "store").resolve()
            distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.destroy_model_parallel()  # Only a mixture of experts makes all the groups.
        distributed.ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(vllm_config=config, model_config=config.model_config)
        for parameter in model.parameters():  # So that what is never loaded is the same.
            parameter.data.zero_()
        loader.load_weights(model, config.model_config)
    return dict(model.named_parameters())


def differences(quantised, plain):
    """The parameters that differ once decoded by vLLM's rule, and how many were quantised."""
    wrong, count = [], 0
    for name, expected in plain.items():
        found = quantised.get(f"{name}_packed", quantised.get(name))
        if (scales := quantised.get(f"{name}_scale")) is not None:
            divisor, count = quantised.get(f"{name}_global_scale"), count + 1
            if divisor is not None and found.ndim == 2:
                divisor = divisor.max()
            elif divisor is not None:  # An expert's gate and up rows both take the first.
                divisor = divisor.reshape(len(found), -1)[:, :1, None]
            found = decoding.values(found, scales, divisor)
        # Kernels may ask for padding, of the gate and of the up rows apart unless they alternate.
        if name.endswith("w13_weight") and f"{name[:-6]}bias" not in plain:
            found, expected = (x.unflatten(1, (2, -1)) for x in (found, expected))
        found = found[tuple(map(slice, expected.shape))].to(expected.dtype)
        if not torch.equal(found, expected):
            wrong.append(name)
    return {"wrong": wrong, "quantised": count}


def main(jobs, results):
    prepare()
    found = {}
    for folder, twin in json.loads(Path(jobs).read_text()):
        try:
            found[folder] = differences(load(folder), load(twin))
        except Exception as error:
            found[folder] = {"error": repr(error), "trace": traceback.format_exc()}
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
