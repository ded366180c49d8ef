"""A plan's matrices as vLLM and SGLang hold them: fused, and a layer's experts as one module."""

from dataclasses import dataclass

from lowroll.planning.plans import CheckpointTensor, Entry, Plan, Role

_FUSED_NAMES = {
    "q_proj": "qkv_proj",
    "wq": "wqkv",
    "gate_proj": "gate_up_proj",
    "w1": "gate_up_proj",
    "q_a_proj": "fused_qkv_a_proj",
    "in_proj_qkv": "in_proj_qkvz",
    "in_proj_b": "in_proj_ba",
}


@dataclass(frozen=True)
class ServedModule:
    """What a reader either quantizes or leaves alone, as a whole.

    Attributes:
        name: what the reader calls it.
        role: what it does.
        entries: its matrices.
        members: the modules on disk that are fused into it; for experts, those of the first.
    """

    name: str
    role: Role
    entries: tuple[Entry, ...]
    members: tuple[str, ...] = ()

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def quantized(self) -> bool:
        return any(entry.scheme for entry in self.entries)

    @property
    def mixed(self) -> bool:
        """Whether its matrices differ in format."""
        first, *others = (entry.scheme for entry in self.entries)
        return any(not (a.decodes_as(first) if a and first else a is first) for a in others)


def module_of(tensor_name: str) -> str:
    return tensor_name.removesuffix(".weight")


def served_modules(plan: Plan) -> list[ServedModule]:
    """The linear layers, experts and routers of the language model, and its head."""
    groups: dict[tuple[str, Role], list[Entry]] = {}
    modules = []
    for entry in plan.entries:
        if entry.role is Role.EXPERTS:
            groups.setdefault((_experts_name(entry.pieces[0]), entry.role), []).append(entry)
        elif entry.role is Role.LINEAR:
            groups.setdefault((entry.group, entry.role), []).append(entry)
        elif entry.role in (Role.ROUTER, Role.HEAD):
            modules.append(ServedModule(module_of(entry.pieces[0].name), entry.role, (entry,)))
        elif entry.role is Role.EMBEDDING:
            heads = (name for name in map(module_of, entry.tied) if name.endswith("lm_head"))
            modules += [ServedModule(name, Role.HEAD, (entry,)) for name in heads]
    for (name, role), entries in groups.items():
        build = _experts if role is Role.EXPERTS else _linear
        modules.append(build(name, tuple(entries)))
    return modules


def _experts_name(piece: CheckpointTensor) -> str:
    """Servers say `experts` whatever the file says."""
    parent = module_of(piece.name).rpartition(".")[0]
    return parent.removesuffix(f".{piece.expert}").removesuffix(".experts") + ".experts"


def _experts(name: str, entries: tuple[Entry, ...]) -> ServedModule:
    first = [module_of(p.name) for entry in entries for p in entry.pieces if p.expert == 0]
    usual = [f"{name}.0.{leaf}" for leaf in ("gate_proj", "up_proj", "down_proj")]
    return ServedModule(name, Role.EXPERTS, entries, tuple(first or usual))


def _linear(group: str, entries: tuple[Entry, ...]) -> ServedModule:
    entries = tuple(sorted(entries, key=lambda entry: entry.name != group))
    members = tuple(dict.fromkeys(module_of(p.name) for entry in entries for p in entry.pieces))
    if len(members) == 1:
        return ServedModule(members[0], Role.LINEAR, entries)
    parent, _, leaf = members[0].rpartition(".")
    return ServedModule(f"{parent}.{_FUSED_NAMES.get(leaf, leaf)}", Role.LINEAR, entries, members)
