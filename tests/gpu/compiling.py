"""Compiles for a GPU that is not here, and reads the result."""

import functools
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

from tests.support import VECTORS

# While it dumps, XLA would look up a stack trace for each warning that it drops, at seconds each.
os.environ.setdefault("LLVM_DISABLE_SYMBOLIZATION", "1")

CARDS = ["h100_sxm", "b200"]


class Compiled(NamedTuple):
    kernels: int
    temporary_bytes: int
    instructions: set[str]  # Matrix instructions and library calls.
    largest_float64: int  # The most values in any float64 array, within kernels too.


@functools.cache
def _sharding(card):
    # The B200's description names a cuDNN from before block scaling.
    text = (VECTORS / f"gpu-targets/{card}.txtpb").read_text().replace("minor: 7", "minor: 10")
    topology = topologies.get_topology_desc(card, "cuda", target_config=text, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def _kernels(computations, name):
    """Those of a loop count once, and those of a branch as its longest alternative."""
    count = 0
    for line in computations[name]:
        count += bool(re.search(r" (fusion|custom-call|copy|sort)\(", line))
        if re.search(r" (while|conditional|call)\(", line):
            inner = [
                _kernels(computations, x)
                for x in re.findall(r"%([\w.-]+)", line)
                if x in computations
            ]
            count += max(inner) if " conditional(" in line else sum(inner)
    return count


def _size(shape):
    return functools.reduce(int.__mul__, map(int, re.findall(r"\d+", shape)), 1)


def compile_for(card, function, *args):
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding(card)), args
    )
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_as_text": True}
        options["xla_dump_emitter_re"] = "llvm|ptx"
        compiled = jax.jit(function).lower(*placed).compile(options)
        ptx = "".join(path.read_text() for path in Path(folder).glob("*.ptx"))
    text = compiled.as_text()
    found = re.findall(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE)
    computations = {name: body.splitlines() for _, name, body in found}
    return Compiled(
        _kernels(computations, next(name for entry, name, _ in found if entry)),
        compiled.memory_analysis().temp_size_in_bytes,
        {
            *re.findall(r"\b(?:tcgen05\.mma|wgmma\.mma|mma\.sync)\S*", ptx),
            *re.findall(r'custom_call_target="(.*?)"', text),
        },
        max(map(_size, re.findall(r"\bf64\[(.*?)\]", text)), default=0),
    )
