"""What vLLM, SGLang and transformers would make of a checkpoint."""

from collections.abc import Iterator, Set

from lowroll.compat import shapes
from lowroll.compat.ignore_lists import READERS, Misreading, Mistake, misreadings
from lowroll.compat.loaders import gap_in
from lowroll.conversion.check.report import Problem, Sighting
from lowroll.conversion.check.subject import Subject

_LIST_FULL_NAMES = "List each unquantized module by its full name under {key}, and nothing else."
_MISTAKES = {
    Mistake.EXEMPTS: (
        "For {who}, {key} exempts modules that are stored quantized. Loading fails, or takes "
        "their codes for weights.",
        _LIST_FULL_NAMES,
    ),
    Mistake.MISSES: (
        "For {who}, {key} does not exempt modules that are stored unquantized. Loading fails, or "
        "casts them and makes up their scales.",
        "Add the names shown to {key}.",
    ),
    Mistake.UNTARGETED: (
        "For {who}, modules that are stored quantized are assigned no format.",
        "Name them in full among the configuration's targets.",
    ),
    Mistake.SPLITS: (
        "For {who}, {key} exempts only part of a fused module, which is an error.",
        _LIST_FULL_NAMES,
    ),
    Mistake.RAISES: (
        "For {who}, an entry of {key} is a regular expression that does not compile.",
        _LIST_FULL_NAMES,
    ),
}
_NO_LIST = Problem(
    "unsupported",
    "In the mxfp4 dialect, vLLM and SGLang read no ignore list: they expect all experts quantized "
    "and nothing else.",
    "Convert again without keeping experts.",
)


def ignore_lists(subject: Subject, target: str | None, blamed: Set[str]) -> Iterator[Sighting]:
    """One list can suit every reader, so without a target it is held to them all.

    Entries in `blamed` are stored wrongly, which no list could put right.
    """
    declaration = subject.declaration
    if declaration is None or not declaration.rules or subject.plan.format == "bf16":
        return
    alike: dict[tuple[Mistake, str | None, tuple[tuple[str, str], ...]], list[str]] = {}
    for reader in [target] if target else READERS:
        places: dict[tuple[Mistake, str | None], list[tuple[str, str]]] = {}
        for each in misreadings(
            reader, declaration.dialect, subject.written, subject.model, subject.plan
        ):
            if blamed.isdisjoint(each.weights):
                places.setdefault((each.mistake, each.key), []).append(_place(each))
        for (mistake, key), found in places.items():
            alike.setdefault((mistake, key, tuple(found)), []).append(reader)

    for (mistake, key, seen), readers in alike.items():
        who = " and ".join(shapes.TARGETS.get(reader, reader) for reader in readers)
        cause, remedy = (text.format(who=who, key=f"`{key}`") for text in _MISTAKES[mistake])
        problem = (
            Problem("ignore-list", cause, remedy) if key else _NO_LIST.failing_if(bool(target))
        )
        yield from (problem.at(name, detail) for name, detail in seen)


def _place(misreading: Misreading) -> tuple[str, str]:
    module, entry = misreading.module, misreading.entry
    if module is None:
        return str(entry), repr(entry)
    return module, "" if entry is None else f"{entry!r} matches {module}."


def loading(subject: Subject, target: str | None, ranks: int) -> Iterator[Sighting]:
    """Few checkpoints suit every target, so unless one is asked for these are only noted."""
    required = shapes.required_targets(target, ranks)
    targets, fails = required or tuple(shapes.TARGETS), bool(required)
    dialect, model_type = subject.dialect, subject.layout.model_type
    for each in targets:
        for stored in subject.weights:
            if dialect and stored.quantized and (gap := gap_in(each, dialect, model_type, stored)):
                yield Problem("unsupported", gap.cause, gap.remedy, fails).at(stored.name)
    for misfit in shapes.misfits(subject.plan, subject.config, targets, ranks, dialect):
        yield from map(Problem("shape", misfit.cause, misfit.remedy, fails).at, misfit.modules)
