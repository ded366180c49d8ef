"""What a quantized tensor is."""

from lowroll.formats.scheme import (
    ACTIVATIONS,
    E4M3_MAX,
    Scheme,
    activations_for,
    format_name,
    scheme_for,
)
from lowroll.formats.tensor import QuantizedTensor

__all__ = [
    "ACTIVATIONS",
    "E4M3_MAX",
    "QuantizedTensor",
    "Scheme",
    "activations_for",
    "format_name",
    "scheme_for",
]
