"""What the headers show: which weights are there, which are quantized, and how they are shaped."""

from collections.abc import Iterator

from lowroll.checkpoint.decoding import layout_faults
from lowroll.checkpoint.geometry import Geometry
from lowroll.checkpoint.inventory import StoredWeight
from lowroll.checkpoint.json_section import JsonSection
from lowroll.compat.ignore_lists import declared_kept
from lowroll.conversion.check.report import Problem, Sighting
from lowroll.conversion.check.subject import Subject, located
from lowroll.errors import LowrollError
from lowroll.planning import Role
from lowroll.planning.modules import ServedModule, served_modules
from lowroll.planning.ties import is_tied
from lowroll.weights.extra_keys import declared_predictions
from lowroll.weights.shards import Coverage, check_shape

AGAIN = "Convert again from the source."
ROUTING = (Role.ROUTER, Role.ROUTER_BIAS, Role.ROUTER_PART)

MISSING_WEIGHT = Problem(
    "missing-weight",
    "The model needs weights that no file holds. Readers fail, or leave them random.",
    AGAIN,
)
REPEATED_WEIGHT = Problem(
    "repeated-weight",
    "The same weights are stored under two names, and readers differ in which they take.",
    "Remove one copy.",
)
UNKNOWN_TENSOR = Problem(
    "unknown-tensor",
    "The model that config.json describes has no such tensors.",
    "Correct config.json, or remove them.",
)
EXTRA_LAYER = Problem(
    "extra-layer",
    "These tensors are no part of the main model. Only their scales and values were examined.",
    "None is needed if they serve speculative decoding.",
    fails=False,
)
ABSENT_PREDICTION = Problem(
    "absent-prediction-layer",
    "The configuration declares multi-token prediction layers, but no file holds any.",
    "None is needed without speculative decoding. With it, convert again from a source that has "
    "them.",
    fails=False,
)
UNTIED_HEAD = Problem(
    "untied-head",
    "The configuration ties the LM head to the embedding, but another head is stored. "
    "transformers and lowroll use that one; servers may not.",
    "Set tie_word_embeddings to false, as `lowroll convert` does.",
    fails=False,
)
MISSING_SCALE = Problem(
    "missing-scale",
    "Scales that the format needs are absent. Readers fail, or use 1 or whatever is in memory.",
    AGAIN,
)
SCALE_SHAPE = Problem(
    "scale-shape",
    "Scales do not have the shape that the declared format and block size give them.",
    "Correct the declared block size, or convert again from the source.",
)
CONTRADICTION = Problem(
    "contradiction",
    "The tensors are not what the configuration says.",
    "Correct the configuration, or convert again from the source.",
)
QUANTIZED_ROUTER = Problem(
    "quantized-router",
    "Routers are quantized. A small error in one changes which experts run.",
    "Convert again from the source; lowroll keeps routers.",
)
QUANTIZED_GATE = Problem(
    "quantized-shared-gate",
    "Shared-expert gates are quantized. Each scales a whole expert's output, and servers build "
    "it unquantized.",
    "Convert again from the source; lowroll keeps these gates.",
)
SKIPPED_EXPERTS = Problem(
    "skipped-experts",
    "Experts were left unquantized, though they hold most of a model's bytes.",
    "Convert again from the source; lowroll quantizes stacked and fused experts too.",
)
KEPT_EXPERTS = Problem(
    "kept-experts",
    "The experts of some layers are unquantized, and the configuration says so.",
    "None is needed if that is meant.",
    fails=False,
)


def coverage(subject: Subject) -> Iterator[Sighting]:
    """Each of the model's values has to be there, and once."""
    seen = Coverage(subject.layout)
    for weights in subject.inventory.placed.values():
        for stored in weights:
            assert stored.place
            if stored.codes and (stored is weights[0] or not stored.place.entry.tied):
                try:
                    seen.add(stored.place)
                except LowrollError:
                    yield REPEATED_WEIGHT.at(stored.name)
    yield from map(MISSING_WEIGHT.at, seen.missing())

    for stray in subject.inventory.strays:
        name = stray.header.name
        yield (EXTRA_LAYER if name in subject.extras else UNKNOWN_TENSOR).at(name)


def declared_parts(subject: Subject) -> Iterator[Sighting]:
    """Note what config.json says of prediction layers and of the head, and the files do not."""
    written = JsonSection.read(subject.config_path)
    holders = (written.values, written.section("text_config").values)
    path, strays = str(subject.config_path), subject.inventory.strays
    count = max(map(declared_predictions, holders))
    if count and not any(subject.extras.predicts(stray.name) for stray in strays):
        yield ABSENT_PREDICTION.at(path, f"{path} declares {count}.")
    if not is_tied(subject.config) and any(each.get("tie_word_embeddings") for each in holders):
        yield UNTIED_HEAD.at(path)


def layout_fault(subject: Subject, stored: StoredWeight) -> Sighting | None:
    """Why a weight that has codes cannot be decoded, if it cannot."""
    assert stored.codes
    if stored.quantized:
        faults = " ".join(layout_faults(located(stored), subject.declaration))
        return _kind_of_fault(located(stored)).at(stored.name, faults) if faults else None
    if stored.place is None:
        return None
    if stored.place.entry.dtype.is_floating_point and not stored.codes.dtype.is_floating_point:
        return CONTRADICTION.at(stored.name, f"{stored.name} is {stored.codes}, and has no scale.")
    try:
        check_shape(stored.place, stored.codes.shape)
    except LowrollError as error:
        return CONTRADICTION.at(stored.name, str(error))
    return None


def _kind_of_fault(stored: StoredWeight) -> Problem:
    assert stored.codes
    if stored.rule is None:
        return CONTRADICTION
    geometry = Geometry.of(stored)
    needed = [stored.global_scale] * stored.rule.scheme.has_global_scale
    needed += [stored.input_scale] * (stored.rule.activations == "static")
    if stored.codes.shape != geometry.codes_shape:
        return CONTRADICTION
    if stored.scale is None or None in needed:
        return MISSING_SCALE
    overall = all(header and header.shape in geometry.overall_shapes for header in needed)
    return CONTRADICTION if overall and stored.scale.shape in geometry.scale_shapes else SCALE_SHAPE


def choice_of_layers(subject: Subject) -> Iterator[Sighting]:
    """Routers and shared-expert gates must not be quantized, and experts must."""
    for stored in subject.weights:
        if stored.quantized and stored.place and stored.place.entry.role in ROUTING:
            yield QUANTIZED_ROUTER.at(stored.name)
        elif stored.quantized and stored.place and stored.place.entry.role is Role.SHARED_GATE:
            yield QUANTIZED_GATE.at(stored.name)

    declaration = subject.declaration
    if declaration is None or not declaration.rules:
        return
    if not any(stored.quantized for stored in subject.weights):
        path = str(declaration.path)
        yield CONTRADICTION.at(path, f"{path} declares quantized weights, but there are none.")
        return
    experts = [module for module in served_modules(subject.plan) if module.role is Role.EXPERTS]
    # Writers list whatever they did not quantize, so a list of all experts shows no intent.
    meant: set[str] = set()
    if len({module.quantized for module in experts}) == 2:
        meant = declared_kept(declaration.dialect, subject.written, subject.model, subject.plan)
    for module in experts:
        whole = not module.quantized and module.entries[0].name in meant
        yield from map((KEPT_EXPERTS if whole else SKIPPED_EXPERTS).at, _plain(subject, module))


def _plain(subject: Subject, module: ServedModule) -> list[str]:
    weights = (each for entry in module.entries for each in subject.inventory.placed[entry.name])
    return [stored.name for stored in weights if not stored.quantized]
