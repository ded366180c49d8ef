"""What each release of vLLM and SGLang offers for weight updates, as read from their sources."""

import re
from dataclasses import dataclass
from typing import ClassVar, Self

from lowroll.errors import LowrollError
from lowroll.planning import Plan, Role
from lowroll.utils.isolation import warn


@dataclass(frozen=True)
class Release:
    """A server's release. A subclass says which ones lowroll knows, and how they differ."""

    NAME: ClassVar[str]
    OLDEST: ClassVar[tuple[int, ...]]
    NEWEST: ClassVar[tuple[int, ...]]

    numbers: tuple[int, ...]

    @classmethod
    def parse(cls, version: object) -> Self:
        """Read a version such as `0.24.0+cpu`. One without numbers counts as too old."""
        leading = re.match(r"\d{1,9}(\.\d{1,9}){0,2}", str(version))
        return cls(tuple(map(int, leading[0].split("."))) if leading else (0,))

    def __str__(self) -> str:
        return f"{self.NAME} {_dotted(self.numbers)}"

    def check_known(self) -> None:
        """Refuse a release that is too old to take updates, and warn of one that is too new."""
        if self.numbers < self.OLDEST:
            raise LowrollError(
                f"lowroll cannot update the weights of {self}. That needs {_dotted(self.OLDEST)} "
                "or later."
            )
        if self.numbers[: len(self.NEWEST)] > self.NEWEST:
            warn(f"{self} is taken to update its weights as {_dotted(self.NEWEST)} does.")


class VllmRelease(Release):
    """A release of vLLM."""

    NAME = "vLLM"
    OLDEST = (0, 24)
    NEWEST = (0, 36)

    @property
    def has_weight_version(self) -> bool:
        """Whether it keeps a version of its weights, which /weight_info gives."""
        return self.numbers >= (0, 27)

    @property
    def has_checksums(self) -> bool:
        """Whether /weight_checker gives a checksum of each rank's tensors."""
        return self.numbers >= (0, 32)

    @property
    def packed_alignment(self) -> int:
        """The multiple of bytes at which each tensor of a packed buffer begins."""
        return 16 if self.numbers >= (0, 35) else 1

    def packs_by_group(self, backend: str) -> bool:
        """Say whether a backend learns of packing when it is set up, not in each request."""
        return self.numbers >= ((0, 28) if backend == "nccl" else (0, 27))

    @property
    def worker_reloads(self) -> bool:
        """Whether its worker, not its transfer engine, prepares the model for an update."""
        return self.numbers < (0, 25)


class SglangRelease(Release):
    """A release of SGLang."""

    NAME = "SGLang"
    OLDEST = (0, 5, 12)
    NEWEST = (1, 0)

    @property
    def has_sessions(self) -> bool:
        """Whether an update has a beginning and an end, at which its kernels repack the weights."""
        return self.numbers >= (0, 5, 21)

    def check_reloadable(self, plan: Plan, from_disk: bool = False) -> None:
        """Refuse a plan whose weights this release would fail on, or misread, in an update."""
        precisions = {(e.scheme.name, e.activations) for e in plan.entries if e.scheme}
        if ("nvfp4", "none") in precisions:
            raise LowrollError(
                f"{self} cannot take updates in NVFP4 with BF16 inputs: it repacks such weights "
                "for Marlin when it starts, and cannot undo that. Use vLLM, or fp8_block."
            )
        linears = (e for e in plan.entries if e.role is Role.LINEAR)
        if integers := [e.scheme.name for e in linears if e.scheme and e.scheme.is_integer]:
            raise LowrollError(
                f"{self} cannot take updates of linear layers in {integers[0]}: it rearranges them "
                "when it starts, and cannot undo that. Quantize only the routed experts, or use "
                "vLLM."
            )
        repacked = sorted({format for format, _ in precisions} - {"fp8_block"})
        if repacked and not (self.has_sessions or from_disk):
            raise LowrollError(
                f"{self} does not repack {repacked[0]} weights after an update, so it would "
                "misread them. Use fp8_block, or SGLang 0.5.21 or later."
            )


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
