"""SASRec's blocks with a gated linear recurrence instead of attention: the cost is linear in the length."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrec.distributed.hardware import Hardware
from jaxrec.layers.gated_scan import GatedScanStack
from jaxrec.models.options import option
from jaxrec.models.sequential.base import SequenceModel
from jaxrec.ops import recurrence


@dataclass(frozen=True, kw_only=True)
class GatedScan(SequenceModel):
    """Blocks of gated linear recurrences that predict each next event."""

    name = "gated-scan"
    default_block_counts = (2, 6)
    uses_cache = True

    expansion: int = option(3, "Hidden width of each block's MLP, as a multiple of dim.", least=1, most=16)

    def stack(self, dtype: DTypeLike = jnp.float32) -> GatedScanStack:
        return GatedScanStack(self.blocks, self.expansion, self.dropout, dtype)

    def choose_kernels(self, batch_size: int, hardware: Hardware) -> dict[str, str]:
        if type(getattr(self.network(), "stack", None)) is not GatedScanStack:  # A subclass has replaced it.
            return {}
        return {"recurrence": recurrence.choose_implementation(batch_size, self.length, self.dim, hardware)}
