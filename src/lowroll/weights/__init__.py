"""The weight stream: named tensors become shards of a plan's entries, and are quantized."""

from lowroll.weights.policy import Policy, named_tensors
from lowroll.weights.quantizing import quantize_on_own_device, quantize_weights
from lowroll.weights.scales import CalibratedScales
from lowroll.weights.shards import ShardSplitter, WeightShard, shards_of
