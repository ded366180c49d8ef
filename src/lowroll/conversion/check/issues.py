"""The catalogue of what can be wrong with a checkpoint. docs/checkpoints.md lists the kinds.

The types whose wording depends on the target are made in `targets.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class IssueType:
    """One thing that can be wrong, in any number of tensors or modules.

    Attributes:
        kind: a stable name, which several types may share.
        fails: whether it fails the check. If not, it is only noted.
    """

    kind: str
    cause: str
    remedy: str
    fails: bool = True

    def at(self, name: str, detail: str = "") -> "Issue":
        """Report an issue of this type in a tensor, a module or a file."""
        return Issue(self, name, detail or name)


class Issue(NamedTuple):
    """One occurrence of an `IssueType`. Its `detail` includes the name."""

    type: IssueType
    name: str
    detail: str


_RECONVERT = "Convert again from the source."
_SHARE_SCALES = "Convert again from the source; lowroll shares them."
_CHECK_SOURCE = "Make sure that this is their source; if so, convert again."

# Found in the headers and the config
MISSING_WEIGHT = IssueType(
    "missing-weight",
    "The model needs weights that no file holds. Readers fail, or leave them random.",
    _RECONVERT,
)
REPEATED_WEIGHT = IssueType(
    "repeated-weight",
    "The same weights are stored under two names, and readers differ in which they take.",
    "Remove one copy.",
)
UNKNOWN_TENSOR = IssueType(
    "unknown-tensor",
    "The model that config.json describes has no such tensors.",
    "Correct config.json, or remove them.",
)
UNREAD_VALUES = IssueType(
    "unread-values",
    "No values were read, since an unknown tensor may change what they mean.",
    "Check again once the unknown tensors are dealt with.",
    fails=False,
)
EXTRA_LAYER = IssueType(
    "extra-layer",
    "These tensors are no part of the main model. Only their scales and values were examined.",
    "None is needed if they serve speculative decoding.",
    fails=False,
)
ABSENT_MTP_LAYER = IssueType(
    "absent-prediction-layer",
    "The configuration declares multi-token prediction layers, but no file holds any.",
    "None is needed without speculative decoding. With it, convert again from a source that has "
    "them.",
    fails=False,
)
UNTIED_HEAD = IssueType(
    "untied-head",
    "The configuration ties the LM head to the embedding, but another head is stored. "
    "transformers and lowroll use that one; servers may not.",
    "Set tie_word_embeddings to false, as `lowroll convert` does.",
    fails=False,
)
MISSING_SCALE = IssueType(
    "missing-scale",
    "Scales that the format needs are absent. Readers fail, or use 1 or whatever is in memory.",
    _RECONVERT,
)
UNCALIBRATED_KV = IssueType(
    "uncalibrated-kv",
    "An FP8 KV cache is declared without scales, as in some of NVIDIA's releases. Servers use 1.",
    "None is needed if no key or value exceeds 448. Otherwise, convert with --kv-format fp8 and "
    "--calibration.",
    fails=False,
)
SCALE_SHAPE = IssueType(
    "scale-shape",
    "Scales do not have the shape that the declared format and block size give them.",
    "Correct the declared block size, or convert again from the source.",
)
CONTRADICTION = IssueType(
    "contradiction",
    "The tensors are not what the configuration says.",
    "Correct the configuration, or convert again from the source.",
)
QUANTIZED_ROUTER = IssueType(
    "quantized-router",
    "Routers are quantized. A small error in one changes which experts run.",
    "Convert again from the source; lowroll keeps routers.",
)
QUANTIZED_GATE = IssueType(
    "quantized-shared-gate",
    "Shared-expert gates are quantized. Each scales a whole expert's output, and servers build "
    "it unquantized.",
    "Convert again from the source; lowroll keeps these gates.",
)
QUANTIZED_INDEXER = IssueType(
    "quantized-indexer",
    "Sparse attention's indexers are quantized, as in their publishers' FP8 files. A small error "
    "in one changes which tokens are attended to.",
    "None is needed to serve it. For RL, convert from an unquantized source; lowroll keeps them.",
    fails=False,
)
SKIPPED_EXPERTS = IssueType(
    "skipped-experts",
    "Experts were left unquantized, though they hold most of a model's bytes.",
    "Convert again from the source; lowroll quantizes stacked and fused experts too.",
)
KEPT_EXPERTS = IssueType(
    "kept-experts",
    "The experts of some layers are unquantized, and the configuration says so.",
    "None is needed if that is meant.",
    fails=False,
)

# Found in the values
NAN_CODES = IssueType("nan-codes", "Codes are NaN, which spreads to every later layer.", _RECONVERT)
NON_FINITE_WEIGHT = IssueType(
    "non-finite-weight", "Unquantized weights hold NaN or infinity.", _RECONVERT
)
ROUNDED_BIAS = IssueType(
    "rounded-bias",
    "The routing bias is rounded. In BF16, 7.000 and 7.010 are equal, so other experts are chosen.",
    "Copy it from the source, in fp32.",
)
MAYBE_ROUNDED_BIAS = IssueType(
    "rounded-bias",
    "The routing bias is fp32, but BF16 holds every value of it, as if it had been rounded.",
    "Compare with the source: --against SOURCE.",
    fails=False,
)
BAD_SCALE = IssueType(
    "bad-scale",
    "Scales are zero, negative or not finite. What they scale is lost, or becomes NaN.",
    _RECONVERT,
)
UNEQUAL_GLOBAL_SCALES = IssueType(
    "unequal-fused-scales",
    "Matrices that servers fuse have different global scales. vLLM uses one for all without "
    "requantizing, so the others come out too large or too small.",
    _SHARE_SCALES,
)
UNEQUAL_TENSOR_SCALES = IssueType(
    "unequal-fused-scales",
    "Matrices that servers fuse have different scales. Servers quantize them a second time, to "
    "the largest, so the weights that run are not those in the file.",
    _SHARE_SCALES,
)
UNEQUAL_INPUT_SCALES = IssueType(
    "unequal-fused-scales",
    "Matrices that read the same input have different input scales. Servers use one for all.",
    _SHARE_SCALES,
)

# Found against the source
LARGE_ERROR = IssueType(
    "large-error",
    "Weights differ from the source by far more than their format explains.",
    _CHECK_SOURCE,
)
CHANGED_WEIGHT = IssueType(
    "changed-weight",
    "Weights that are not quantized differ from the source.",
    _CHECK_SOURCE,
)
DROPPED_MTP_LAYER = IssueType(
    "dropped-prediction-layer",
    "The source has multi-token prediction layers, and these of their tensors are absent.",
    "Convert again from the source; lowroll carries them over.",
)
