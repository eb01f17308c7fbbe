"""The built-in models. `docs/hardware.md` gives the sources and the evidence for each."""

import itertools

from mxjax._src.formats import ELEMENTS, NARROW_SCALES, WIDE
from mxjax._src.units.model import Input, Model, attested


def _inputs(names: str, block: int | None = None, scale: str | None = None) -> list[Input]:
    return [
        Input(ELEMENTS[name], block, NARROW_SCALES[scale] if scale else None)
        for name in names.split()
    ]


def _all_pairs(*inputs: Input) -> frozenset[tuple[Input, Input]]:
    return frozenset(itertools.product(inputs, inputs))


def _gfx1250_pairs(block: int) -> frozenset[tuple[Input, Input]]:
    """Only FP4 takes scales other than E8M0, and two FP4 operands must agree on theirs."""
    wide = _inputs("e4m3 e5m2 e2m3 e3m2", block, "e8m0") + _FP8
    fp4 = (_inputs("e2m1", block, scale) for scale in NARROW_SCALES)
    return frozenset().union(*(_all_pairs(*wide, *one) for one in fp4))


def _like_pairs(names: str) -> frozenset[tuple[Input, Input]]:
    """Wide operands are never mixed."""
    return frozenset((Input(WIDE[name]),) * 2 for name in names.split())


def _wide(name: str, unit: Model) -> tuple[Model, Model]:
    """From a unit's 16-bit parameters, its paths for those and for TF32, with half the products."""
    step, group = unit.products_per_step // 2, max(unit.products_per_group // 2, 1)
    short = unit.replace(name=f"{name}_16bit", inputs=_like_pairs("float16 bfloat16"))
    tf32 = unit.replace(
        name=f"{name}_tf32",
        inputs=_like_pairs("tf32"),
        products_per_step=step,
        products_per_group=group,
    )
    return attested("silicon", short), attested("silicon", tf32)


def _into_float16(name: str, unit: Model, min_exponent: int) -> Model:
    """One of NVIDIA's 16-bit adders, with a float16 accumulator."""
    changes = {"result_format": "float16", "result_bits": 10, "result_rounding": "nearest_even"}
    model = unit.replace(name=name, inputs=volta.inputs, min_exponent=min_exponent, **changes)
    return attested("silicon", model)


_FP8 = _inputs("e4m3 e5m2")
_F8F6F4 = _all_pairs(*_FP8, *_inputs("e4m3 e5m2 e2m3 e3m2 e2m1", 32, "e8m0"))

volta = attested(
    "silicon",
    Model(
        name="volta",
        inputs=_like_pairs("float16"),
        products_per_step=4,
        min_exponent=-131,
        sum_bits=23,
        c_bits=23,
    ),
)

# Ada kept Ampere's 16-bit adder, and Blackwell kept Hopper's.
_ampere = volta.replace(products_per_step=8, min_exponent=-132, sum_bits=24, c_bits=24)
_hopper = volta.replace(products_per_step=16, min_exponent=-133, sum_bits=25, c_bits=25)

_ampere_16bit, _ampere_tf32 = _wide("ampere", _ampere)
ampere = attested("silicon", _ampere_16bit.replace(name="ampere", paths=(_ampere_tf32,)))

_FP8_ADDER = {"inputs": _all_pairs(*_FP8), "sum_bits": 13, "c_bits": 13, "result_bits": 13}
ada = attested(
    "silicon",
    _ampere.replace(name="ada", products_per_step=16, paths=_wide("ada", _ampere), **_FP8_ADDER),
)
hopper = attested(
    "silicon",
    _hopper.replace(
        name="hopper", products_per_step=32, paths=_wide("hopper", _hopper), **_FP8_ADDER
    ),
)

blackwell_f8f6f4 = attested(
    "silicon", _hopper.replace(name="blackwell_f8f6f4", inputs=_F8F6F4, products_per_step=32)
)

_blackwell_mxf4 = attested(
    "silicon",
    Model(
        name="blackwell_mxf4",
        inputs=frozenset().union(
            *(_all_pairs(*_inputs("e2m1", *x)) for x in [(32, "e8m0"), (16, "e8m0"), (16, "e4m3")])
        ),
        products_per_step=64,
        products_per_group=16,
        group_exponent="scales",
        min_exponent=-139,
        sum_bits=35,
        c_bits=35,
        signed_scales=False,
    ),
)

blackwell = attested(
    "silicon",
    blackwell_f8f6f4.replace(
        name="blackwell", paths=(_blackwell_mxf4, *_wide("blackwell", _hopper))
    ),
)

volta_f16 = _into_float16("volta_f16", volta, -19)
ampere_f16 = _into_float16("ampere_f16", _ampere, -20)
ada_f16 = _into_float16("ada_f16", _ampere, -20)
hopper_f16 = _into_float16("hopper_f16", _hopper, -21)
blackwell_f16 = _into_float16("blackwell_f16", _hopper, -21)

# The 16-bit adder of gfx942 and gfx950. For narrow formats, two or more such groups make a step.
_cdna = Model(
    name="cdna",
    inputs=_like_pairs("float16 bfloat16"),
    products_per_step=8,
    products_per_group=8,
    group_bits=24,
    sum_bits=24,
    sum_rounding="down",
    c_joins="late",
    late_sum_bits=32,
    c_bits=24,
    c_rounding="down",
    normalized_bits=31,
    result_rounding="nearest_even",
    products_overflow=True,
    nan_bits=0xFFC00000,
)

gfx942 = attested(
    "silicon",
    _cdna.replace(
        name="gfx942",
        inputs=_all_pairs(*_inputs("e4m3fnuz e5m2fnuz")),
        products_per_step=16,
        interleaved_groups=True,
        c_dropped_beyond=25,
        paths=_wide("gfx942", _cdna),
    ),
)

# gfx942's adder behind a narrower first stage. Without an FP8 operand, it takes twice as many.
_gfx950_f8 = gfx942.replace(
    inputs=_F8F6F4, interleaved_groups=False, group_bits=13, products_overflow=False, paths=()
)
_gfx950_f6f4 = attested(
    "silicon",
    _gfx950_f8.replace(
        name="gfx950_f6f4",
        inputs=_all_pairs(*_inputs("e2m3 e3m2 e2m1", 32, "e8m0")),
        products_per_step=32,
    ),
    modes=("fp16_ovfl",),
)
# It has no TF32 instruction.
_gfx950_16bit = attested("silicon", _cdna.replace(name="gfx950_16bit"), modes=("fp16_ovfl",))
gfx950 = attested(
    "silicon",
    _gfx950_f8.replace(name="gfx950", paths=(_gfx950_f6f4, _gfx950_16bit)),
    modes=("fp16_ovfl",),
)

# Only the unscaled instruction with float16 accumulators has been recorded. This takes its adder.
gfx1250 = _gfx950_f8.replace(
    name="gfx1250",
    inputs=_gfx1250_pairs(32) | _gfx1250_pairs(16),
    products_per_step=64,
    products_per_group=16,
    group_rounding="down",
    late_sum_bits=31,
    normalized_bits=None,
)

gfx1250_f16 = attested(
    "silicon",
    gfx1250.replace(
        name="gfx1250_f16",
        inputs=_all_pairs(*_FP8),
        result_format="float16",
        result_bits=10,
        operand_nan_bits=0xFFC7A000,  # 0xFE3D in float16.
        keeps_c_nan=True,
    ),
)

MODELS = {
    model.name: model
    for model in (
        *(gfx950, gfx1250, gfx1250_f16, gfx942),
        *(blackwell, blackwell_f8f6f4, hopper, ada, ampere, volta),
        *(blackwell_f16, hopper_f16, ada_f16, ampere_f16, volta_f16),
    )
}
