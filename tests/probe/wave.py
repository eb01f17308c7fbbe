"""A wave of gfx950 or gfx1250 that runs one matrix instruction. It imports nothing from mxjax."""

import re
from typing import NamedTuple

import numpy as np

from tests.hardware import reference

ELEMENTS = {"FP8": "e4m3", "BF8": "e5m2", "FP6": "e2m3", "BF6": "e3m2", "FP4": "e2m1"}


class Side(NamedTuple):
    """Rows of A or columns of B, with K last."""

    codes: np.ndarray
    scales: np.ndarray
    spec: tuple

    def at(self, *index):
        return Side(self.codes[index], self.scales[index], self.spec)


def load(job, buffers):
    """A job's instruction, the `[lanes, registers]` of its operands, and FP16_OVFL."""
    args = job["arguments"]
    places = re.findall(r"(=?)\{v(\d+)\}", args["CONSTRAINTS"])
    words = np.frombuffer(buffers["words"], np.uint32).reshape(-1, args["INPUTS"])
    inputs, outputs = ([int(n) for out, n in places if out == mark] for mark in ("", "="))
    file = np.zeros((len(words), max(inputs) + 1), np.uint32)
    file[:, inputs] = words
    [line] = re.findall(r"^v_(?!nop).*", args["ASSEMBLY"], re.MULTILINE)
    spans = re.findall(r"\bv\[?(\d+)(?::(\d+)\])?", line)
    spans = [list(range(int(first), int(last or first) + 1)) for first, last in spans]
    assert spans[0] == outputs
    ovfl = "hwreg(HW_REG_MODE, 23, 1), 1" in args["ASSEMBLY"].partition(line)[0]
    return line, [np.ascontiguousarray(file[:, span]) for span in spans], ovfl


def slots(registers, bits):
    """The fields of each lane's registers, lowest first."""
    data = registers.view(np.uint8)
    if bits == 8:
        return data
    fields = np.unpackbits(data, -1, bitorder="little").reshape(*data.shape[:-1], -1, bits)
    return fields @ (1 << np.arange(bits, dtype=np.uint8))


def option(line, pattern, default=None):
    return found[1] if (found := re.search(pattern, line)) else default


def read_side(line, side, data, scales, quirks):
    """An operand's entries and scales, by the tables of AMD's manuals."""
    m, n, depth = map(int, re.search(r"(\d+)x(\d+)x(\d+)", line).groups())
    mfma, first = "mfma" in line, side == "a"
    dense = re.match(r"\S+_([fb][fp]8)_([fb][fp]8) ", line)
    if mfma:
        name = list(ELEMENTS)[int(option(line, r"cbsz:(\d)" if first else r"blgp:(\d)"))]
    else:
        name = dense[2 - first].upper() if dense else option(line, f"{side}_fmt:\\w+_(\\w+)", "FP4")
    bits, groups = int(name[-1]), data.shape[1] // n
    run = 8 if dense else 16 if bits == 8 else 32
    run = quirks.get("run", run)
    row, k = np.indices((m if first else n, depth))
    slot = k // (run * groups) * run + k % run + row // n * (depth // groups)
    codes = slots(data, bits)[:, row % n + n * (k // run % groups), slot]
    if scales is None:
        return Side(codes, codes[..., :0], (ELEMENTS[name], None, None, False))

    block = 16 if "scale16" in line else 32
    row, j = np.indices((m if first else n, depth // block))
    if mfma:
        low, high = (option(line, rf"{x}:\[(.*?)\]").split(",") for x in ("op_sel", "op_sel_hi"))
        sel = 2 * int(high[not first]) + int(low[not first])
    else:
        sel = int(option(line, rf"{side}_scale:MATRIX_SCALE_ROW(\d)", 0))
    sel = quirks.get("sels", {}).get((side, sel), sel)
    lane, byte = (row + n * j, sel) if mfma else (row + 16 * sel, j)
    format = option(line, rf"{side}_scale_fmt:\w+_(\w+)", "E8M0").lower()
    return Side(codes, slots(scales, 8)[:, lane, byte], (ELEMENTS[name], block, format, False))


def multiply(line, operands, ovfl, add, quirks):
    """D's registers. `add(line, a, b, c, ovfl)` gives the bits of rows of dot products.

    To save time, only each wave's shifted diagonal is computed, unless `quirks["misplace"]` is to
    rearrange all of D. Any other cell that the probe read would show as a mismatch.
    """
    lanes, run = (64, 4) if "mfma" in line else (32, 8)
    _, a, b, c, *scales = (x.reshape(-1, lanes, x.shape[1]) for x in operands)
    scale_a, scale_b = scales or (None, None)
    a, b = read_side(line, "a", a, scale_a, quirks), read_side(line, "b", b, scale_b, quirks)
    (waves, m, _), n = a.codes.shape, b.codes.shape[1]
    row, column = np.indices((m, n))
    place = column + n * (row // run % (lanes // n)), row // (run * lanes // n) * run + row % run
    wanted = (row - column) % m == np.arange(waves)[:, None, None] % m
    wave, i, j = np.nonzero(wanted | ("misplace" in quirks))
    d, out = np.full((waves, m, n), 0xDEADBEEF, np.uint32), np.empty_like(c)
    start = c[:, *place][wave, i, j].view(np.float32)
    d[wave, i, j] = add(line, a.at(wave, i), b.at(wave, j), start, ovfl)
    out[:, *place] = quirks.get("misplace", np.asarray)(d)
    return out


def in_fractions(choose):
    """An adder with the reference's parameters `choose(line)`."""

    def add(line, a, b, c, ovfl):
        p = choose(line) | {"ovfl": ovfl}
        rows, columns = (
            [reference.factors(*row, x.spec) for row in zip(x.codes, x.scales, strict=True)]
            for x in (a, b)
        )
        return [reference.dot(*terms, p) for terms in zip(rows, columns, c, strict=True)]

    return add
