"""A model's requirements, a backend's capabilities, and every way in which those can differ."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lowroll.formats import Scheme
from lowroll.kernels.interface import ActivationFunction
from lowroll.routing import Routing, RoutingMethod

ASSUMED_FUNCTIONS = ("silu", "clamped_silu", "gpt_oss", "relu2")
"""The activation functions of a backend that names none. It may have been written before others."""


@dataclass(frozen=True)
class LayerPrecision:
    """The scheme of a layer's weights, which is None for BF16, and its activations."""

    scheme: Scheme | None
    activations: str

    @property
    def format(self) -> str:
        return self.scheme.name if self.scheme else "bf16"


@dataclass(frozen=True, kw_only=True)
class MoeRequirements:
    """One kind of MoE block: `experts` of `hidden` × `inner`, routed on logits of this type."""

    routing: Routing
    function: ActivationFunction
    precisions: tuple[LayerPrecision, ...]
    experts: int
    hidden: int
    inner: int
    biased: bool = False
    logits: str = "float32"


@dataclass(frozen=True)
class Requirements:
    """A whole model's needs: its device, its linear layers' precisions, its kinds of MoE block."""

    device: str
    linears: tuple[LayerPrecision, ...]
    moes: tuple[MoeRequirements, ...]


@dataclass(frozen=True, kw_only=True)
class Supports:
    """The capabilities of a backend's kernels. None means anything.

    Attributes:
        devices: device types.
        formats: for each weight format, its activation schemes.
        block_multiple: what the sides of an FP8 block must be multiples of.
        functions: the experts' activation functions, by `ActivationFunction.name`. None leaves
            out `gelu_tanh`, which a backend must name.
        biases: whether experts may have biases.
        width_multiple: what an expert's two widths must be multiples of.
        routing_methods: those that its own routing computes; none if it has no routing.
        sparsemixer: whether its routing computes that scoring, which is never assumed.
        routing_scale: whether its routing applies `Routing.scale`, or fixes that at 1.
        logits: the types of logits that its routing takes.
        max_experts: the most that its routing chooses among.
        max_top_k: the most that it chooses.
    """

    devices: Collection[str] = ("cpu",)
    formats: Mapping[str, Collection[str]] | None = None
    block_multiple: tuple[int, int] = (1, 1)
    functions: Collection[str] | None = None
    biases: bool = True
    width_multiple: int = 1
    routing_methods: Collection[RoutingMethod] | None = None
    sparsemixer: bool = False
    routing_scale: bool = True
    logits: Collection[str] = ("bfloat16", "float32")
    max_experts: int | None = None
    max_top_k: int | None = None

    def against_device(self, device: str) -> list[str]:
        """List the reasons why the kernels cannot run on this type of device."""
        if device in self.devices:
            return []
        return [f"it runs on {_either(self.devices)}, not {device}"]

    def against_precision(self, precision: LayerPrecision) -> list[str]:
        """List the reasons why they cannot run a layer in this precision."""
        reasons = []
        format, scheme = precision.format, precision.scheme
        if self.formats is not None and format not in self.formats:
            reasons.append(f"it takes {_either(self.formats)} weights, not {format}")
        elif self.formats is not None and precision.activations not in self.formats[format]:
            reasons.append(
                f"with {format} weights its activations are {_either(self.formats[format])}, not "
                f"{precision.activations}"
            )
        if scheme and scheme.is_block_fp8 and None not in scheme.block:
            rows, columns = scheme.block_of(())
            down, across = self.block_multiple
            if rows % down or columns % across:
                reasons.append(
                    f"its FP8 blocks are multiples of {down}×{across}, not {rows}×{columns}"
                )
        return reasons

    def against_experts(self, moe: MoeRequirements) -> list[str]:
        """List the reasons why they cannot run this block's experts."""
        reasons = [reason for layer in moe.precisions for reason in self.against_precision(layer)]
        function = moe.function.name
        functions = ASSUMED_FUNCTIONS if self.functions is None else self.functions
        if function not in functions:
            reasons.append(f"its experts compute {_either(functions)}, not {function}")
        if moe.biased and not self.biases:
            reasons.append("its experts have no biases")
        multiple = self.width_multiple
        if ragged := [str(width) for width in (moe.hidden, moe.inner) if width % multiple]:
            reasons.append(f"its widths are multiples of {multiple}, not {_either(ragged)}")
        return reasons

    def against_routing(self, moe: MoeRequirements) -> list[str]:
        """List the reasons why they cannot do this block's routing."""
        reasons = []
        routing = moe.routing
        methods = self.routing_methods
        if methods is not None and not set(methods) & set(routing.methods):
            known = _either([method.name for method in methods]) or "nothing"
            reasons.append(f"its routing computes {known}, not {routing.method.name} ({routing})")
        elif routing.is_sparsemixer and not self.sparsemixer:
            reasons.append("its routing does not declare sparsemixer")
        if routing.scale != 1 and not self.routing_scale:
            reasons.append(
                f"its routing fixes the scale at 1, and the model's is {routing.scale:g}"
            )
        if moe.logits not in self.logits:
            reasons.append(f"its routing takes {_either(self.logits)} logits, not {moe.logits}")
        if self.max_experts and moe.experts > self.max_experts:
            reasons.append(f"it routes among at most {self.max_experts} experts, not {moe.experts}")
        if self.max_top_k and routing.top_k > self.max_top_k:
            reasons.append(f"it chooses at most {self.max_top_k} experts, not {routing.top_k}")
        return reasons


def _either(names: Collection[str]) -> str:
    """Join names as "a, b or c"."""
    *most, last = list(names) or [""]
    return f"{', '.join(most)} or {last}" if most else last
