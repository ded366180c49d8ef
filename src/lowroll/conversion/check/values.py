"""What one weight's values show by themselves."""

from collections.abc import Iterator

import torch

from lowroll.checkpoint.inventory import StoredWeight
from lowroll.conversion.check.report import Problem, Sighting
from lowroll.conversion.check.scales import BAD_SCALE, bad_scales
from lowroll.conversion.check.structure import AGAIN
from lowroll.conversion.check.subject import Subject
from lowroll.errors import LowrollError
from lowroll.planning import Role

NAN_CODES = Problem("nan-codes", "Codes are NaN, which spreads to every later layer.", AGAIN)
NOT_FINITE = Problem("non-finite-weight", "Unquantized weights hold NaN or infinity.", AGAIN)
ROUNDED_BIAS = Problem(
    "rounded-bias",
    "The routing bias is rounded. In BF16, 7.000 and 7.010 are equal, so other experts are chosen.",
    "Copy it from the source, in fp32.",
)
PERHAPS_ROUNDED = Problem(
    "rounded-bias",
    "The routing bias is fp32, but BF16 holds every value of it, as if it had been rounded.",
    "Compare with the source: --against SOURCE.",
    fails=False,
)


def bad_values(subject: Subject, stored: StoredWeight) -> Iterator[Sighting]:
    """For a weight whose layout is sound. If there are none, it can be decoded."""
    assert stored.codes
    tensor = subject.tensors.read(stored.codes.name)
    if not stored.quantized:
        wide = tensor.is_floating_point() and tensor.itemsize > 1
        # Unlike isfinite, aminmax makes no copy.
        if wide and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            yield NOT_FINITE.at(stored.name)
        return

    assert stored.rule
    assert stored.scale
    static = stored.rule.activations == "static"
    yield from bad_scales(subject, [stored.input_scale] * static)
    obstacles = list(bad_scales(subject, [stored.global_scale]))
    if stored.rule.scheme.element.holds_nan(tensor.view(torch.uint8)):
        obstacles.append(NAN_CODES.at(stored.codes.name))
    yield from obstacles
    if not obstacles:
        try:
            for _ in subject.matrices(stored):
                pass
        except LowrollError as error:  # only the block scales are left to be at fault
            yield BAD_SCALE.at(stored.scale.name, str(error))


def rounded_bias(subject: Subject, stored: StoredWeight) -> Iterator[Sighting]:
    """As far as can be told without the source."""
    if not (stored.place and stored.codes) or stored.quantized:
        return
    entry = stored.place.entry
    # A `bias` in memory is a term of the logits, as in gpt-oss, and has the weights' type.
    if entry.role is not Role.ROUTER_BIAS or entry.name.endswith(".bias"):
        return
    bias = subject.tensors.read(stored.name)
    if bias.itemsize < 4:
        yield ROUNDED_BIAS.at(stored.name, f"{stored.name} is {stored.codes}.")
    elif bias.any() and torch.equal(bias, bias.bfloat16().to(bias.dtype)):
        yield PERHAPS_ROUNDED.at(stored.name)
