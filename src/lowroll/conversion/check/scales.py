"""The scales that cover a whole matrix, an input or the KV cache."""

from collections.abc import Iterable, Iterator

from lowroll.checkpoint.decoding import positive
from lowroll.checkpoint.files import TensorHeader
from lowroll.checkpoint.geometry import Geometry
from lowroll.checkpoint.inventory import StoredWeight, parents_on_disk
from lowroll.conversion.check.report import Problem, Sighting
from lowroll.conversion.check.structure import AGAIN, MISSING_SCALE
from lowroll.conversion.check.subject import Subject, located
from lowroll.errors import LowrollError
from lowroll.weights.mapping import parent_of

BAD_SCALE = Problem(
    "bad-scale",
    "Scales are zero, negative or not finite. What they scale is lost, or becomes NaN.",
    AGAIN,
)
_UNEQUAL, _SHARE = "unequal-fused-scales", "Convert again from the source; lowroll shares them."
UNEQUAL_GLOBAL = Problem(
    _UNEQUAL,
    "Matrices that servers fuse have different global scales. vLLM uses one for all without "
    "requantizing, so the others come out too large or too small.",
    _SHARE,
)
UNEQUAL_TENSOR = Problem(
    _UNEQUAL,
    "Matrices that servers fuse have different scales. Servers quantize them a second time, to "
    "the largest, so the weights that run are not those in the file.",
    _SHARE,
)
UNEQUAL_INPUT = Problem(
    _UNEQUAL,
    "Matrices that read the same input have different input scales. Servers use one for all.",
    _SHARE,
)


def bad_scales(subject: Subject, headers: Iterable[TensorHeader | None]) -> Iterator[Sighting]:
    for header in filter(None, headers):
        try:
            positive(subject.tensors, header)
        except LowrollError as error:
            yield BAD_SCALE.at(header.name, str(error))


def kv_scales(subject: Subject) -> Iterator[Sighting]:
    stored = subject.inventory.kv
    yield from bad_scales(subject, (header for pair in stored.values() for header in pair))
    if subject.declaration is None or subject.declaration.kv_format != "fp8":
        return
    on_disk = parents_on_disk(subject.layout)
    keyed = (parent_of(e.name) for e in subject.layout.entries if e.name.endswith(".k_proj.weight"))
    for module in dict.fromkeys([*(each for each in keyed if each in on_disk), *stored]):
        pair = zip(("key", "value"), stored.get(module, [None, None]), strict=True)
        if absent := " or ".join(side for side, header in pair if header is None):
            name = on_disk[module]
            yield MISSING_SCALE.at(name, f"{name} has no {absent} scale for the FP8 KV cache.")


def fused_scales(
    subject: Subject, weights: Iterable[StoredWeight], fails: bool
) -> Iterator[Sighting]:
    """Query, key and value must agree, and each expert's gate and up. The weights are sound."""
    firsts: dict[tuple[Problem, str, int], tuple[float, str]] = {}
    for stored in map(located, weights):
        if not (stored.quantized and stored.place and stored.rule):
            continue
        scheme, place, geometry = stored.rule.scheme, stored.place, Geometry.of(stored)
        for problem, header in (
            (UNEQUAL_GLOBAL, stored.global_scale),
            (UNEQUAL_TENSOR, stored.scale if scheme.block == (None, None) else None),
            (UNEQUAL_INPUT, stored.input_scale if stored.rule.activations == "static" else None),
        ):
            if header is None:
                continue
            tensor = subject.tensors.read(header.name).float()
            for part in geometry.split_overall(tensor, place.experts):
                for expert, value in zip(place.experts, part.flatten().tolist(), strict=True):
                    key = problem, place.entry.group, expert
                    first, owner = firsts.setdefault(key, (value, header.name))
                    if value != first:
                        other = "its gate's" if owner == header.name else owner
                        detail = f"{header.name} is {value:.8g}, but {other} is {first:.8g}."
                        yield problem.failing_if(fails).at(header.name, detail)
