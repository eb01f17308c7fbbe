"""MMA-Sim's instructions, on NumPy codes. Import this only where that package is installed."""

import torch
from mmasim.amd import sim as amd
from mmasim.nv_ptx import sim as nvidia


def unit_of(device, instruction):
    tcgen05 = nvidia.TCGen05MMABlockScale if "block" in instruction else nvidia.TCGen05MMA
    return {
        "volta": lambda: nvidia.MMA("Volta", instruction),
        "ampere": lambda: nvidia.MMA("Ampere", instruction),
        "ada": lambda: nvidia.MMA("Ada Lovelace", instruction),
        "hopper": lambda: nvidia.WGMMA("Hopper", instruction),
        "gfx942": lambda: amd.MFMA("CDNA3", instruction),
        "blackwell": lambda: tcgen05("Blackwell", f"m128n8{instruction}"),
    }[device]()


def elements(codes, spec, dtype):
    if spec[0] == "e2m1":
        codes = codes[:, ::2] << 4 | codes[:, 1::2]
    return torch.from_numpy(codes.copy()).view(dtype)


def black_box(device, a, b, instruction):
    """The instruction as a function of rows of dot products, and its depth."""
    unit = unit_of(device, instruction)

    def fn(x, w, c, *scales):
        scales = [torch.from_numpy(s).view(unit.s_type) for s in scales]
        x, w = elements(x, a, unit.a_type), elements(w, b, unit.b_type)
        return unit.dpa(x, w, torch.from_numpy(c), *scales).numpy()

    return fn, unit.k
