"""What a `Scheme` says of itself."""

import pytest

from lowroll.formats import E2M1, Scheme, scheme_for

KINDS = ("is_per_tensor", "is_per_channel", "is_block_fp8", "is_grouped")


def kinds_of(scheme):
    return [kind for kind in KINDS if getattr(scheme, kind)]


@pytest.mark.parametrize(
    ("format", "bits", "kind", "is_mx", "has_global_scale"),
    [
        ("fp8_block", 8, "is_block_fp8", False, False),
        ("fp8_block_ue8m0", 8, "is_block_fp8", False, False),
        ("fp8_tensor", 8, "is_per_tensor", False, False),
        ("fp8_channel", 8, "is_per_channel", False, False),
        ("nvfp4", 4, "is_grouped", False, True),
        ("mxfp4", 4, "is_grouped", True, False),
        ("mxfp8", 8, "is_grouped", True, False),
    ],
)
def test_each_format_says_what_it_is(format, bits, kind, is_mx, has_global_scale):
    scheme = scheme_for(format)
    assert (scheme.name, scheme.bits, kinds_of(scheme)) == (format, bits, [kind])
    assert (scheme.is_fp8, scheme.is_fp4) == (bits == 8, bits == 4)
    assert (scheme.is_mx, scheme.has_global_scale) == (is_mx, has_global_scale)


@pytest.mark.parametrize(
    ("format", "kind", "bits_a_weight", "activations"),
    [
        ("int8", "is_grouped", 8.5, ["dynamic", "none"]),
        ("int8_channel", "is_per_channel", 8.25, ["dynamic", "none", "static"]),
        ("int4", "is_grouped", 4.5, ["none", "int8"]),
    ],
)
def test_each_integer_format_says_what_it_is(format, kind, bits_a_weight, activations):
    scheme = scheme_for(format)
    assert (scheme.name, kinds_of(scheme), scheme.is_integer) == (format, [kind], True)
    assert (scheme.nbytes((1, 128)) / 16, scheme.activation_choices) == (bits_a_weight, activations)
    assert Scheme.from_document(scheme.document()) == scheme


def test_another_block_size_is_still_block_fp8():
    scheme = Scheme(block=(1, 128))
    assert (scheme.name, kinds_of(scheme)) == ("fp8_block", ["is_block_fp8"])


def test_other_codes_with_fp32_scales_are_not_taken_for_block_fp8():
    scheme = Scheme(element=E2M1, block=(1, 32))
    assert kinds_of(scheme) == ["is_grouped"]
    assert scheme.name != "fp8_block"
