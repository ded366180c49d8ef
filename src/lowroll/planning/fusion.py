"""Which linear layers servers run as one matrix. They choose by name, so we must too."""

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def group_of(name: str, shapes: dict[str, tuple[int, ...]]) -> str:
    """The first of the weights that this one is fused with, or its own name."""
    module, _, last = name.rpartition(".")
    parent, _, leaf = module.rpartition(".")
    siblings = (f"{parent}.{each}.{last}" for fused in _FUSED if leaf in fused for each in fused)
    return next((s for s in siblings if s in shapes and shapes[s][-1] == shapes[name][-1]), name)
