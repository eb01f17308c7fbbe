"""`mxjax convert --calibrate` beside llm-compressor's GPTQ, both scored by transformers.

Each runs in a process of its own, one after the other, on one core.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from experiments.corpus import SMOLLM2
from mxjax import checkpoint, models, ptq
from mxjax.checkpoint.reading import locate
from mxjax.cli.output import print_table, reporting_errors

# Our format and whether inputs are quantised; then llm-compressor's scheme, and any observer.
CASES: dict[str, tuple[str, bool, list[str]]] = {
    "nvfp4": ("nvfp4", False, ["NVFP4A16"]),
    "mxfp4": ("mxfp4", False, ["MXFP4A16"]),
    "mxfp4-rotate": ("mxfp4", False, ["MXFP4A16"]),
    "nvfp4-w4a4": ("nvfp4", True, ["NVFP4"]),
    "mxfp4-w4a4": ("mxfp4", True, ["MXFP4"]),
    "nvfp4-imatrix": ("nvfp4", False, ["NVFP4A16", "nvfp4_expanded_imatrix"]),
}
COLUMNS = {
    "case": ("case", ""),
    "method": ("method", ""),
    "kl": ("KL", ".4f"),
    "perplexity": ("perplexity", ".2f"),
    "other": ("KL, other text", ".4f"),
    "seconds": ("CPU seconds", ".1f"),
}


def calibrate(source: str, destination: str, file: str, case: str) -> None:
    """Prints the CPU seconds from loading to saving, with all compiling."""
    format, activations, _ = CASES[case]
    start = time.process_time()
    options: Any = {"activations": activations, "rotate": case.endswith("rotate")}
    ptq.convert(source, destination, format, np.load(file), **options)
    print(time.process_time() - start)


def seconds(*command: Any) -> float:
    """What a command prints last."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"{command[0]} failed: {done.stderr[-500:]}")
    return float(done.stdout.split()[-1])


class Judge:
    """Scores folders in float32, against the original."""

    def __init__(self, original: Path, text: np.ndarray, other: np.ndarray) -> None:
        self.windows, self.count = np.concatenate([text, other]), len(text)
        self.reference = list(self.predictions(original))

    def predictions(self, folder: Path) -> Iterator[Any]:
        import torch
        import transformers

        torch.set_num_threads(1)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
        with torch.no_grad():
            model(torch.tensor(self.windows[:1, :2]))  # It unpacks at its first call, to bfloat16.
            torch.nn.Module.float(model)  # Its own method refuses a quantised model.
            for window in self.windows:
                yield model(torch.tensor(window[None, :-1])).logits[0].log_softmax(-1)

    def __call__(self, folder: Path) -> dict[str, float]:
        kl, loss = [], []
        for window, p, q in zip(
            self.windows, self.reference, self.predictions(folder), strict=True
        ):
            kl.append(float((p.exp() * (p - q)).sum(-1).mean()))
            loss.append(-float(q[range(len(q)), window[1:]].mean()))
        return {
            "kl": float(np.mean(kl[: self.count])),
            "perplexity": float(np.exp(np.mean(loss[: self.count]))),
            "other": float(np.mean(kl[self.count :])),
        }


def main(
    calibration: Annotated[Path, typer.Argument(help="The text to calibrate on.")],
    text: Annotated[Path, typer.Argument(help="Text of the same kind, to score.")],
    other: Annotated[Path, typer.Argument(help="Text of another kind.")],
    peer: Annotated[Path | None, typer.Option(help="A Python that has llmcompressor.")] = None,
    case: Annotated[list[str] | None, typer.Option(help=f"Of: {', '.join(CASES)}.")] = None,
    model: str = SMOLLM2,
    length: int = 512,
) -> None:
    """Calibrate on 32 windows, and score 8 and 4. By default, all cases but the last."""
    if unknown := set(case or []) - CASES.keys():
        raise typer.BadParameter(f"{min(unknown)!r} is not one of: {', '.join(CASES)}.")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with reporting_errors(), tempfile.TemporaryDirectory() as scratch:
        source, file = locate(model, side_files=True), Path(scratch, "tokens.npy")
        tokens = [
            models.read_tokens(source, path, windows=count, length=length)
            for path, count in [(calibration, 32), (text, 8), (other, 4)]
        ]
        np.save(file, tokens[0])
        judge = Judge(source, *tokens[1:])
        code = f"import sys, {__spec__.name} as here; here.calibrate(*sys.argv[1:])"
        for name in case or list(CASES)[:-1]:
            format, _, scheme = CASES[name]
            ours, theirs, plain = (Path(scratch, f"{name}-{i}") for i in range(3))
            runs = [("mxjax", ours, seconds(sys.executable, "-c", code, source, ours, file, name))]
            if peer:
                script = Path(__file__).with_name("peer_gptq.py")
                spent = seconds(peer, "-P", script, source, theirs, file, *scheme)
                runs.append(("llm-compressor", theirs, spent))
            if name == format:
                start = time.process_time()
                checkpoint.convert(source, plain, format)
                runs.append(("mxjax, not calibrated", plain, time.process_time() - start))
            rows = ({"case": name, "method": m, "seconds": s} | judge(at) for m, at, s in runs)
            print_table(rows, COLUMNS)


if __name__ == "__main__":
    typer.run(main)
