"""Five dot products that AMD recorded on an MI350X and on a gfx1250.

They are published in ROCm/rocm-systems (the tests of rocjitsu) and in ROCm/rocm-libraries (those of
hipBLASLt). Copyright Advanced Micro Devices, Inc., under the MIT licence.
"""

import numpy as np
import pytest

import mxjax as mx
from tests.support import assert_same_bits

# The model, the element, the codes of a and of b, their scales, and the patterns of c and of d.
# A third pattern is d under FP16_OVFL.
ROWS = [
    (
        "gfx950",
        "e5m2",
        "5e4d43c25b4a82c569c799c2da3ac1c0c245b3c1adb1ab4259b1f2c3e6c134b6",
        "23bf2fb2c6bb84bb74bf9f3d24c5303216c03ece84ce04b6e33492c3443b7bb4",
        None,
        "bf800000 4c1f7ab7",
    ),
    (
        "gfx950",
        "e5m2",
        "d83d5cb17bba60c9f336acc6ecce774793cf50478c3fce4676cddfc345b54fb3"
        "91c403cfadb779c99fc3ce4dad4458b8b9bcc0cbc640adc2924bd43815324637",
        "8c41e9b3c2cfda489f47c04225c524b367c03b350ac8bec89ac63ec0474e4833"
        "dc3743c8c6bd4dcf02c4be3800cd18b805b570bd47bb69b5564a104248c4d53d",
        None,
        "bcf716cb c7efd300",
    ),
    (
        "gfx950",
        "e4m3",
        "0dc5393a02bfbc3439b16743c2490bb44b3949c0ba374737544c69458fb6c24f"
        "45bf743662485632213aed46cb3fecbf5648b2445db179bc763e0037c63106bd",
        "204f72482f3572bc28c60fb1f53367ccf442b5caafcd48cc933fb3ca0b4cf6cd"
        "663cacb277c8b0bca5c3923e4c43fb437031c5c6f2b3d4cdbbb813becfc45ab7",
        None,
        "7fc00009 ffc00000 470f923c",
    ),
    (
        "gfx950",
        "e2m1",
        "fffff700000ef7f7fff108f7000ef7ff00040cf7000108f300000008000208fb"
        "000ef7ff000208fb000208fb00040cf7000208f7000ef7ff000008ff10000000",
        "000108f3000108f3fff108f7000008fffff108f700040cf7fff108f7100008f7"
        "100008f700040cf700040cf7100008f700000008000008f700040cf7000ef7f7",
        ([128, 1, 136, 136], [128, 0, 0, 253]),
        "7f7fffff 7f7ff800",
    ),
    (
        "gfx1250_f16",
        "e4m3",
        "7070000000000000000000000000000000000000000000000000000000000000"
        "0000000100000000000000000000000000000000000000000000000000000000",
        "70f0000000000000000000000000000000000000000000000000000000000000"
        "0000001000000000000000000000000000000000000000000000000000000000",
        None,
        "0000 0000",
    ),
]


@pytest.mark.parametrize(
    ("device", "element", "a", "b", "scales", "patterns"), ROWS, ids=range(len(ROWS))
)
def test_a_recorded_row(device, element, a, b, scales, patterns):
    a, b = (
        np.uint8([int(x, 16) for x in text] if element == "e2m1" else [*bytes.fromhex(text)])
        for text in (a, b)
    )
    format, (left, right) = mx.Format(element, scales and 32), scales or (None, None)
    a = mx.MXArray.from_codes(a[None], left and [left], format)
    b = mx.MXArray.from_codes(b[:, None], right and [[x] for x in right], format, axis=0)
    c, *results = (
        np.frombuffer(bytes.fromhex(x)[::-1], f"<f{len(x) // 2}")[None] for x in patterns.split()
    )
    for fp16_ovfl, d in enumerate(results):
        model = mx.hardware.MODELS[device].replace(fp16_ovfl=True) if fp16_ovfl else device
        assert_same_bits(mx.scaled_matmul(a, b, c, hardware=model), d.astype(np.float32))
