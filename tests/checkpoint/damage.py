"""Seeded damage to bytes and to JSON."""

import copy

ODD = [None, True, False, 0, 1, -1, -2, 3, 64, 0.5, 1e300, float("nan"), 10**12, -(10**12), 10**400]
ODD += ["", "a\nb", "\0", "\ud800", "..", "U8", "F4", "F8_E4M3", [], [[]], [0, 2**62], {}, {"": {}}]


def damaged_bytes(data, rng):
    """Up to three changes, most of them near either end, where the headers are."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        if not data:
            break
        near = rng.randrange(min(len(data), 200))
        at = rng.choice([near, len(data) - 1 - near, rng.randrange(len(data))])
        match rng.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randint(1, 8)]
            case 2:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
            case 3:
                data[at : at + 4] = rng.choice([b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)])
            case 4 | 5 | 6:
                data[at] = rng.choice(b"0123456789-(),'\"[]{}\\ OVUSLMaf")
            case _:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def damaged_json(value, rng):
    """A copy in which a value or two are removed, or replaced by odd ones or by one another."""

    def places(parent):
        if isinstance(parent, dict | list):
            for key in parent if isinstance(parent, dict) else range(len(parent)):
                yield parent, key
                yield from places(parent[key])

    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 2])):
        if found := list(places(value)):
            (parent, key), (other, other_key) = rng.choice(found), rng.choice(found)
            if (kind := rng.randrange(5)) == 0:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(other[other_key] if kind == 1 else rng.choice(ODD))
    return value
