"""The fused softmax: its log-partition and gradients, computed without storing the logits."""

from jaxrec.ops.softmax.inputs import ExcludedItems
from jaxrec.ops.softmax.op import IMPLEMENTATIONS, log_partition
from jaxrec.ops.softmax.selection import choose_implementation

__all__ = ["IMPLEMENTATIONS", "ExcludedItems", "choose_implementation", "log_partition"]
