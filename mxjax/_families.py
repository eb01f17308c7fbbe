"""The structure of each known family of models."""

import collections
from collections.abc import Iterable

FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def fused_groups(modules: Iterable[str]) -> list[tuple[str, ...]]:
    """The groups of sibling modules that a server multiplies by at once, under one tensor scale."""
    groups = collections.defaultdict(list)
    for module in modules:
        parent, _, last = module.rpartition(".")
        for names in FUSED:
            if last in names:
                groups[parent, names].append(module)
    return [tuple(group) for group in groups.values() if len(group) > 1]
