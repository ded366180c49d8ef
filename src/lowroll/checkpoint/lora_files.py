"""Unmerged LoRA adapters on disk, in PEFT's layout. docs/adapters.md describes it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from lowroll.checkpoint.adapters import (
    BASE_INFO_NAME,
    CONFIG_NAME,
    WEIGHTS_NAME,
    BaseInfo,
    adapter_folder,
    read_base_info,
)
from lowroll.checkpoint.files import open_safetensors
from lowroll.checkpoint.lora_config import LAYOUT_VERSION, LoraConfig, NeedsMerging, config_document
from lowroll.errors import LowrollError, short_list, short_message
from lowroll.kernels import check_tensor
from lowroll.planning import Entry, Plan, Role, meta_model
from lowroll.planning.modules import fold_indices, module_of
from lowroll.planning.multimodal import is_tower_tensor, text_name
from lowroll.utils.files import atomic_write
from lowroll.utils.isolation import warn
from lowroll.weights.lora import Lora, LoraFactors, adaptable
from lowroll.weights.mapping import WeightMap
from lowroll.weights.merging import hf_name
from lowroll.weights.shards import split_parts

_PREFIX = "base_model.model."
_NESTED = ".base_layer"
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def save_lora(
    folder: str | os.PathLike[str], lora: Lora, config: PreTrainedConfig, plan: Plan
) -> None:
    """Write adapters in fp32, for the model that has this configuration and plan.

    All files are written before any replaces an old one, and the folder's other files stay.
    """
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise LowrollError(f"Adapters are saved in a folder, not in {folder!r:.80}.")
    if not lora.factors:
        raise LowrollError("There are no adapters to save.")
    lora.check_shapes(plan)
    lora.check_finite()
    entries = [entry for entry in adaptable(plan) if entry.name in lora.factors]
    modules, stacks = (
        {entry.name: lora.factors[entry.name] for entry in entries if entry.role is role}
        for role in (Role.LINEAR, Role.EXPERTS)
    )
    name = config.name_or_path or None
    if name and os.path.isdir(path := os.path.expanduser(name)):  # noqa: PTH111, PTH112
        name = os.path.realpath(path)
    info = BaseInfo(merged=False, model=name, format=plan.format, fingerprints=dict(lora.base))
    documents = {CONFIG_NAME: config_document(modules, stacks, name), BASE_INFO_NAME: info.document}
    tensors = dict(_peft_tensors(lora, entries, config))
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as drafts:  # The config, which marks an adapter, appears last.
            for file, document in documents.items():
                draft = drafts.enter_context(atomic_write(folder / file))
                draft.write_text(json.dumps(document, indent=2) + "\n")
            weights = drafts.enter_context(atomic_write(folder / WEIGHTS_NAME))
            save_file(tensors, weights, {"format": "pt"})
            weights.chmod(draft.stat().st_mode)  # safetensors lets only the owner read
    except (OSError, SafetensorError) as error:
        raise LowrollError(
            f"Cannot save the adapters in {folder}: {short_message(error)}"
        ) from error


def _peft_tensors(
    lora: Lora, entries: list[Entry], config: PreTrainedConfig
) -> Iterator[tuple[str, Tensor]]:
    """Lay each entry's factors out as A [E·R, K] and B [N, R·E], in which E runs fastest."""
    is_swapped = _is_swapped_by_peft(entries, config)
    depths: dict[str, int] = defaultdict(int)
    for entry in reversed(entries):  # A module's last stack has the outermost wrapper.
        factors, module = lora.factors[entry.name], _holder(entry.name)
        a, b = factors.a.detach(), factors.b.detach()
        if is_swapped and entry.role is Role.EXPERTS:
            a, b = b, a
        key = _PREFIX + module + _NESTED * depths[module]
        depths[module] += 1
        for letter, values in (("A", a.flatten(0, 1)), ("B", b.permute(2, 1, 0).flatten(1))):
            yield f"{key}.lora_{letter}.weight", values.to("cpu", torch.float32).contiguous()


def _holder(name: str) -> str:
    """Name the module that has this tensor."""
    return name.rpartition(".")[0]


def _is_swapped_by_peft(entries: list[Entry], config: PreTrainedConfig) -> bool:
    """Say whether PEFT puts A on the experts' outputs, as in undeclared [E, K, N] stacks."""
    stack = next((e for e in entries if e.role is Role.EXPERTS and e.transposed), None)
    if stack is None:
        return False
    return not getattr(
        meta_model(config).get_submodule(_holder(stack.name)), "is_transposed", False
    )


@dataclass(frozen=True)
class _Pair:
    """One A and one B in a file, and where in an entry they belong.

    Attributes:
        name: what the file's config calls the module or parameter that they adapt.
        expert: the one expert that they are for; None if they are for all, or for a linear layer.
        part: 0 if they are for the gate alone, and 1 for up.
    """

    name: str
    a: Tensor
    b: Tensor
    entry: Entry
    expert: int | None = None
    part: int | None = None

    @property
    def is_stack(self) -> bool:
        return self.entry.role is Role.EXPERTS and self.expert is None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The experts, outputs and inputs that they are for."""
        experts, outputs, inputs = self.entry.part_shape
        parts = self.entry.parts if self.part is None else 1
        return experts if self.is_stack else 1, outputs * parts, inputs


def read_lora(
    folder: str | os.PathLike[str], config: PreTrainedConfig, plan: Plan, with_towers: bool = False
) -> Lora:
    """Read plain LoRA adapters for the model that has this configuration and plan.

    `folder` is whatever `adapter_folder` takes. `NeedsMerging` refuses any other kind of adapter.
    The adapters of a vision or audio tower are of that kind `with_towers`, and else are left out.
    """
    return _Reader(adapter_folder(folder), config, plan).read(with_towers)


class _Reader:
    """Matches the tensors in an adapter's file to the entries of a plan."""

    def __init__(self, folder: Path, config: PreTrainedConfig, plan: Plan) -> None:
        self._folder, self._config, self._plan = folder, config, plan
        self._settings = LoraConfig.read(folder / CONFIG_NAME)
        self._map = WeightMap(plan)
        self._by_holder: dict[str, list[Entry]] = defaultdict(list)
        for entry in plan.entries:
            self._by_holder[text_name(_holder(entry.name))].append(entry)

    def read(self, with_towers: bool) -> Lora:
        info = read_base_info(self._folder)
        pairs = list(self._pairs(with_towers))
        if not pairs:
            raise LowrollError(f"The adapter {self._folder} adapts no layer of the language model.")
        self._check_targets([pair for pair in pairs if pair.entry.role is Role.LINEAR])
        is_swapped = self._is_swapped([pair for pair in pairs if pair.is_stack])
        by_entry = defaultdict(list)
        for pair in pairs:
            by_entry[pair.entry.name].append((pair, self._factors(pair, is_swapped)))
        names = (entry.name for entry in self._plan.entries if entry.name in by_entry)
        lora = Lora({name: self._join(by_entry[name]) for name in names}, info.fingerprints)
        lora.check_shapes(self._plan)
        lora.check_finite()
        return lora

    def _misfit(self, reason: str) -> LowrollError:
        base = self._settings.base_model
        return LowrollError(
            f"The adapter {self._folder} does not fit {self._config.name_or_path or 'this model'}: "
            f"{reason}. Give the model that it was trained on{f', {base}' if base else ''}."
        )

    def _wrappers(self) -> dict[str, list[tuple[Tensor, Tensor]]]:
        """Read each module's A and B. Where wrappers are nested, the innermost comes first."""
        found: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        with open_safetensors(self._folder / WEIGHTS_NAME, "adapter's file") as file:
            for key in file.offset_keys():
                if not (match := _FACTOR.fullmatch(key)):
                    raise NeedsMerging.of(self._folder, f"the tensor {hf_name(key):.200}")
                module = hf_name(f"{match[1]}.").removesuffix(".")
                own = found[module, match[1].count(_NESTED)]
                if match[2] in own:
                    raise LowrollError(f"The adapter {self._folder} has {key} twice.")
                own[match[2]] = file.get_tensor(key)
                check_tensor(own[match[2]], key)
        wrappers = defaultdict(list)
        for (module, _), own in sorted(found.items(), reverse=True):
            if missing := {"A", "B"} - own.keys():
                raise LowrollError(
                    f"The adapter {self._folder} lacks {module}.lora_{min(missing)}."
                )
            wrappers[module].append((own["A"], own["B"]))
        return wrappers

    def _pairs(self, with_towers: bool) -> Iterator[_Pair]:
        """Find a place for each A and B. Those of a tower, which an engine never runs, get none."""
        towers = []
        for module, tensors in self._wrappers().items():
            places = self._places(module)
            in_tower = any(entry.role is Role.TOWER for _, entry, _, _ in places)
            if in_tower and with_towers:
                raise NeedsMerging.of(self._folder, f"factors for {module}, which is in a tower")
            if in_tower or is_tower_tensor(self._plan.model_type, module):
                towers.append(module)
                continue
            if not places:
                raise self._misfit(f"the model has no layer {module:.200}")
            for name, entry, _, _ in places:
                if entry.role not in (Role.LINEAR, Role.EXPERTS):
                    raise NeedsMerging.of(self._folder, f"factors for {name} ({entry.role.value})")
            if len(places) != len(tensors):
                raise LowrollError(
                    f"The adapter {self._folder} has {len(tensors)} pairs of factors for {module}, "
                    f"and its target_parameters select {len(places)} of that module's tensors."
                )
            for (name, *place), (a, b) in zip(places, tensors, strict=True):
                yield _Pair(name, a, b, *place)  # type: ignore[arg-type]
        if towers:
            warn(f"Left out the adapters of {short_list(towers, 1)}, as lowroll runs only text.")

    def _places(self, module: str) -> list[tuple[str, Entry, int | None, int | None]]:
        """List what PEFT adapts in a module, each with a `_Pair`'s name, entry, expert and part."""
        targets = self._settings.targets_parameter
        weight = f"{module}.weight"
        if mapping := self._map.get(weight):
            if mapping.tensor.rearranged:
                raise NeedsMerging.of(self._folder, f"factors for {module}, which is rearranged")
            name = weight if targets(weight) else module
            return [(name, mapping.entry, mapping.tensor.expert, mapping.tensor.part)]
        entries = self._by_holder.get(text_name(module), [])
        named = {f"{module}.{entry.name.rpartition('.')[2]}": entry for entry in entries}
        chosen = [name for name in named if targets(name)]
        chosen = chosen or [name for name in named if named[name].role is Role.EXPERTS]
        return [(name, named[name], None, None) for name in chosen]

    def _check_targets(self, pairs: list[_Pair]) -> None:
        """Refuse factors that the config leaves out, and targets in other layers that have none."""
        settings = self._settings

        def is_target(name: str) -> bool:
            return settings.targets_parameter(name) or settings.targets_module(name)

        if stray := [pair.name for pair in pairs if not is_target(pair.name)]:
            raise LowrollError(
                f"The adapter {self._folder} has factors for {short_list(stray, 1)}, which its "
                f"{CONFIG_NAME} does not target. The two files do not belong together."
            )
        adapted = {pair.entry.name for pair in pairs}
        siblings = {fold_indices(pair.entry.name): pair.name for pair in pairs}
        for entry in self._plan.entries:
            sibling = siblings.get(fold_indices(entry.name))
            if sibling and entry.name not in adapted and (index := _INDEX.search(entry.name)):
                name = _INDEX.sub(index[0], sibling, count=1)  # as the file would spell it
                if is_target(name):
                    raise self._misfit(f"it targets {module_of(name)}, and has no factors for it")

    def _is_swapped(self, stacks: list[_Pair]) -> bool:
        """Say whether the experts' A is on their outputs. Only square stacks do not show that."""
        for pair in stacks:
            _, outputs, inputs = pair.shape
            if outputs != inputs:
                return pair.a.shape[-1:] == (outputs,)
        entries = [pair.entry for pair in stacks]
        if (version := self._settings.peft_version) < (0, 19):  # All were taken for [E, K, N].
            return any(not entry.transposed for entry in entries)
        # 0.19.0 read a module's `is_transposed` the wrong way round.
        return _is_swapped_by_peft(entries, self._config) != (version < LAYOUT_VERSION)

    def _factors(self, pair: _Pair, is_swapped: bool) -> LoraFactors:
        """Undo PEFT's layout, and refuse shapes that are not the model's and the config's."""
        experts, outputs, inputs = pair.shape
        is_swapped &= pair.is_stack
        if is_swapped:
            outputs, inputs = inputs, outputs
        found = f"the factors of {pair.name} are {list(pair.a.shape)} and {list(pair.b.shape)}"
        if (pair.a.shape[1:], pair.b.shape[:-1]) != ((inputs,), (outputs,)):
            raise self._misfit(f"{found}, and it has {inputs} inputs and {outputs} outputs")
        rank = self._settings.rank(pair.name)
        if not len(pair.a) == pair.b.shape[1] == experts * rank:
            each = f" for each of {experts} experts" if pair.is_stack else ""
            raise self._misfit(f"{found}, and {CONFIG_NAME} gives the rank {rank}{each}")
        a = pair.a.float().unflatten(0, (experts, -1))
        b = pair.b.float().unflatten(1, (-1, experts)).permute(2, 1, 0)
        return LoraFactors(*((b, a) if is_swapped else (a, b)), self._settings.scale(pair.name))

    def _join(self, pieces: list[tuple[_Pair, LoraFactors]]) -> LoraFactors:
        """Make one adapter of those of single experts, or of gate and up. What is missing is zero.

        Gate and up have an A each, so their ranks add up, and B is block-diagonal.
        """
        pair, first = pieces[0]
        entry = pair.entry
        places = {(pair.expert, pair.part) for pair, _ in pieces}
        kinds = {(expert is None, part is None) for expert, part in places}
        if len(places) < len(pieces) or len(kinds) > 1:
            raise LowrollError(f"The adapter {self._folder} adapts {entry.name} twice.")
        if places == {(None, None)}:
            return first
        ranks = [0, 0]
        for pair, each in pieces:
            ranks[pair.part or 0] = max(ranks[pair.part or 0], each.rank)
        experts, outputs, inputs = entry.part_shape
        a = first.a.new_zeros(experts, sum(ranks), inputs)
        b = first.b.new_zeros(experts, sum(ranks), outputs * entry.parts)
        for pair, each in pieces:
            which = slice(None) if pair.expert is None else slice(pair.expert, pair.expert + 1)
            start = ranks[0] if pair.part else 0
            rows = slice(start, start + each.rank)
            own = b if pair.part is None else split_parts(entry, b.mT)[pair.part].mT
            a[which, rows], own[which, rows] = each.a, each.b * (each.scale / first.scale)
        return LoraFactors(a, b, first.scale)
