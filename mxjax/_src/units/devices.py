"""The built-in models. `docs/hardware.md` gives the sources and the evidence for each."""

import itertools
from typing import Literal

from mxjax._src.choices import check_choice
from mxjax._src.formats import ELEMENTS, NARROW_SCALES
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


_FP8 = _inputs("e4m3 e5m2")
_F8F6F4 = _all_pairs(*_FP8, *_inputs("e4m3 e5m2 e2m3 e3m2 e2m1", 32, "e8m0"))

hopper = attested(
    "silicon",
    Model(
        name="hopper",
        inputs=_all_pairs(*_FP8),
        products_per_step=32,
        min_exponent=-133,
        sum_bits=13,
        c_bits=13,
        result_bits=13,
    ),
)

ada = attested("silicon", hopper.replace(name="ada", products_per_step=16, min_exponent=-132))

blackwell_f8f6f4 = attested(
    "silicon",
    hopper.replace(name="blackwell_f8f6f4", inputs=_F8F6F4, sum_bits=25, c_bits=25, result_bits=23),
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
    "silicon", blackwell_f8f6f4.replace(name="blackwell", paths=(_blackwell_mxf4,))
)

gfx942 = attested(
    "silicon",
    Model(
        name="gfx942",
        inputs=_all_pairs(*_inputs("e4m3fnuz e5m2fnuz")),
        products_per_step=16,
        products_per_group=8,
        interleaved_groups=True,
        group_bits=24,
        sum_bits=24,
        sum_rounding="down",
        c_joins="late",
        late_sum_bits=32,
        c_bits=24,
        c_rounding="down",
        c_dropped_beyond=25,
        normalized_bits=31,
        result_rounding="nearest_even",
        products_overflow=True,
        nan_bits=0xFFC00000,
    ),
)

# gfx942's adder behind a narrower first stage. Without an FP8 operand, it takes twice as many.
_gfx950_f8 = gfx942.replace(
    inputs=_F8F6F4, interleaved_groups=False, group_bits=13, products_overflow=False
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
gfx950 = attested(
    "silicon", _gfx950_f8.replace(name="gfx950", paths=(_gfx950_f6f4,)), modes=("fp16_ovfl",)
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
    for model in (gfx950, gfx1250, gfx1250_f16, gfx942, blackwell, blackwell_f8f6f4, hopper, ada)
}

Arithmetic = Model | Literal["ideal"] | None
HardwareLike = Model | str | None


def as_arithmetic(hardware: HardwareLike) -> Arithmetic:
    """Looks up what a `hardware=` argument names."""
    if hardware is None or isinstance(hardware, Model):
        return hardware
    check_choice("hardware", hardware, ["ideal", *MODELS])
    return MODELS.get(hardware, "ideal")


def as_model(hardware: HardwareLike, user: str) -> Model:
    """`as_arithmetic`, for a function that needs a device."""
    if not isinstance(model := as_arithmetic(hardware), Model):
        raise ValueError(f"{user} needs a device, such as hardware='gfx950'; got {hardware!r}.")
    return model
