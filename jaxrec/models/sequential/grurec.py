"""The recurrent baseline of Yuan et al., WSDM 2019: GRUs from a zero state, with back-propagation through time
and a full softmax. It is not GRU4Rec.

By default it trains on all positions, as NextItNet does. `configs/paper/grurec.yaml` trains only on the last.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Seen
from jaxrec.errors import InputError
from jaxrec.layers.gru import GRUStack
from jaxrec.models.options import AUTO, option
from jaxrec.models.sequential.base import SequenceModel


@dataclass(frozen=True, kw_only=True)
class GRURec(SequenceModel):
    """Layers of GRUs, trained through time, that predict each next event."""

    name = "grurec"
    default_block_counts = (1, 1)
    uses_cache = True

    hidden_dim: int = option(AUTO, "Width of each GRU layer; dim by default.", least=1, most=4096)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tied and self.hidden_dim not in (AUTO, self.dim):
            raise InputError(
                f"tied=True requires hidden_dim == dim; got hidden_dim={self.hidden_dim} and dim={self.dim}. "
                "Pass `tied=False`, or omit `hidden_dim`."
            )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        return super().defaults(train, seen) | {"hidden_dim": self.dim}

    def stack(self, dtype: DTypeLike = jnp.float32) -> GRUStack:
        return GRUStack((self.hidden_dim,) * self.blocks, self.dropout, dtype=dtype)

    @property
    def output_dim(self) -> int:
        return self.hidden_dim
