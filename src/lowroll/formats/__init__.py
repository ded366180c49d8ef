"""Number types, quantization schemes and the quantized tensor."""

from lowroll.formats.elements import BF16, E2M1, E4M3, E8M0, FP32, INT4, INT8, Element
from lowroll.formats.scheme import FORMATS, Scheme, activations_for, format_name, scheme_for
from lowroll.formats.tensor import QuantizedTensor
