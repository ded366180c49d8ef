"""Kernel cases that together take every path through the Triton kernels."""

from lowroll import Routing
from lowroll.formats import FORMATS, Scheme, scheme_for
from lowroll.kernels import ActivationFunction, LayerPrecision, MoeRequirements, Requirements
from lowroll.kernels.cases import cases_for, quantize_case

FP8 = LayerPrecision(Scheme(), "dynamic")
PRECISIONS = (
    LayerPrecision(None, "none"),
    LayerPrecision(Scheme(), "none"),
    LayerPrecision(scheme_for("nvfp4"), "none"),
    LayerPrecision(scheme_for("mxfp4"), "none"),
    *(LayerPrecision(scheme_for(format), "dynamic") for format in FORMATS if format != "bf16"),
)
BLOCKS = [
    (Routing(top_k=2, renormalize=True), ActivationFunction("gpt_oss", 1.2, 1.702)),
    (
        Routing(
            top_k=3, scoring="sigmoid", bias_space="score", num_groups=6, topk_groups=2, scale=2.5
        ),
        ActivationFunction("relu2"),
    ),
    (
        Routing(top_k=1, scoring="sqrtsoftplus", bias_space="logit"),
        ActivationFunction("clamped_silu", 0.7),
    ),
]


def every_case():
    """Return the cases by name."""
    sizes = {"precisions": (FP8,), "experts": 18, "hidden": 1, "inner": 1}
    moes = (
        MoeRequirements(routing=r, function=f, biased=f.name == "gpt_oss", **sizes)
        for r, f in BLOCKS
    )
    cases = [*cases_for(Requirements("cuda", PRECISIONS, tuple(moes)))]
    cases += [quantize_case(Scheme(block=block)) for block in ((64, 128), (131, 200), (1, 100))]
    cases += [quantize_case(scheme_for(format)) for format in ("nvfp4_mse", "mxfp4_mse")]
    return {case.name: case for case in cases}
