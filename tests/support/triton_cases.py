"""Between them, these ask for every path through the Triton kernels."""

from lowroll import Routing
from lowroll.formats import FORMATS, Scheme, scheme_for
from lowroll.kernels import ActivationFunction, LayerPrecision, MoeRequirements, Requirements
from lowroll.kernels.probes import probes_for, quantizer_probe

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


def every_probe():
    sizes = {"precisions": (FP8,), "experts": 18, "hidden": 1, "inner": 1}
    moes = (
        MoeRequirements(routing=r, function=f, biased=f.name == "gpt_oss", **sizes)
        for r, f in BLOCKS
    )
    found = [*probes_for(Requirements("cuda", PRECISIONS, tuple(moes)))]
    found += [quantizer_probe(Scheme(block=block)) for block in ((64, 128), (131, 200), (1, 100))]
    found += [quantizer_probe(scheme_for(format)) for format in ("nvfp4_mse", "mxfp4_mse")]
    return {probe.name: probe for probe in found}
