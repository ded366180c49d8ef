"""What a quantized tensor is."""

from lowroll.formats.scheme import (
    ACTIVATIONS,
    E4M3_MAX,
    Scheme,
    format_name,
    scheme_for,
)
from lowroll.formats.tensor import QuantizedTensor

__all__ = ["ACTIVATIONS", "E4M3_MAX", "QuantizedTensor", "Scheme", "format_name", "scheme_for"]
