"""Yuan, Karatzoglou, Arapakis, Jose and He, *A Simple Convolutional Generative Network for Next Item
Recommendation*, WSDM 2019, with the ReZero gate of Wang, Yuan et al., *StackRec*, SIGIR 2021.

The defaults add dropout, outer norms, a tied table, AdamW and weight averaging; `configs/paper/nextitnet.yaml`
disables them. Unlike the authors' code, this never embeds padding or counts it in the loss.
"""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Seen
from jaxrec.distributed.hardware import Hardware
from jaxrec.errors import InputError
from jaxrec.layers.nextitnet import Block, DilatedStack, choose_convolution
from jaxrec.models.options import AUTO, option
from jaxrec.models.sequential.base import SequenceModel
from jaxrec.models.sequential.defaults import has_long_histories
from jaxrec.ops import recurrence
from jaxrec.types import Params

# The options that determine the shapes or the meaning of the parameters, apart from the depth.
_ARCHITECTURE_OPTIONS = (
    *("dim", "block", "kernel_size", "residual", "rezero", "outer_norm", "tied", "item_bias"),
    *("use_item_features", "use_user", "use_context", "fusion", "fusion_at"),
    *("use_time", "use_request_time", "repeat_head", "recurrent_block"),
)


@dataclass(frozen=True, kw_only=True)
class NextItNet(SequenceModel):
    """Residual blocks of dilated causal convolutions that predict each next event."""

    name = "nextitnet"
    uses_cache = True
    final_activation = staticmethod(nn.relu)

    block: Block = option(
        "b", "Block type: a bottleneck around one dilated convolution (a), or two dilated convolutions (b)."
    )
    dilations: tuple[int, ...] = option(
        AUTO, "Dilation of each block; the list is repeated to cover all blocks.", least=1, most=4096
    )
    kernel_size: int = option(3, "Width of the dilated convolutions.", least=1, most=64)
    residual: bool = option(True, "Add each block's input to its output.")
    rezero: bool = option(AUTO, "Scale each block's branch by a learned gate that starts at 0.")
    recurrent_block: bool = option(
        AUTO,
        "Follow the convolutions with a block of gated-scan, which reads the whole history.",
        if_missing=False,
    )
    growth: Literal["append", "adjacent", "cross"] = option(
        AUTO, "How a trained stack's blocks are copied into a deeper one: append, adjacent or cross."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rezero and not self.residual:
            raise InputError(
                "rezero=True requires residual=True: otherwise the initial gates of 0 block all input. "
                "Pass `rezero=False`."
            )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        defaults = super().defaults(train, seen) | {"dilations": (1, 4), "rezero": self.residual}
        defaults["recurrent_block"] = has_long_histories(train)
        defaults["growth"] = "append" if self.residual and self.rezero is not False else "cross"
        return defaults | {"blocks": len(self.dilations)} if self.dilations else defaults

    def stack(self, dtype: DTypeLike = jnp.float32) -> DilatedStack:
        dilations = tuple(islice(cycle(self.dilations), self.blocks))
        return DilatedStack(
            dilations,
            self.kernel_size,
            self.block,
            self.residual,
            self.rezero,
            self.dropout,
            dtype,
            is_recurrent=self.recurrent_block,
        )

    def choose_kernels(self, batch_size: int, hardware: Hardware) -> dict[str, str]:
        stack = getattr(self.network(), "stack", None)
        if type(stack) is not DilatedStack:  # A subclass has replaced it.
            return {}
        shape = batch_size, self.length, self.dim
        kernels = {"convolution": choose_convolution(stack, *shape, hardware)}
        if stack.is_recurrent:
            kernels["recurrence"] = recurrence.choose_implementation(*shape, hardware)
        return kernels

    @property
    def window(self) -> int | None:
        if (receptive_field := getattr(self.stack(), "receptive_field", None)) is None:
            return super().window  # A subclass may have replaced the stack.
        # The gap before the earliest event that is read needs one more event.
        return max(receptive_field, self.repeat_event_count) + self.uses_event_times

    def deepen_params(self, shallow_model: "NextItNet", shallow_params: Params, /) -> Params:
        """Returns initial parameters whose blocks are copied from those of `shallow_model`.

        StackRec's strategies "adjacent" and "cross" reset every ReZero gate to 0. "append" resets only the gates
        of the new blocks, and so preserves the trained function.
        """
        self._check_can_deepen(shallow_model)
        shallow_depth, shallow_stack, stack = shallow_model.blocks, shallow_params["stack"], {}
        if self.recurrent_block:
            stack["recurrent"] = shallow_stack["recurrent"]
        for index in range(self.blocks):
            source = (
                index * shallow_depth // self.blocks if self.growth == "adjacent" else index % shallow_depth
            )
            stack[f"block_{index}"] = shallow_stack[f"block_{source}"]
            if self.rezero:
                gate_scale = 1 if self.growth == "append" and index < shallow_depth else 0
                stack[f"gate_{index}"] = shallow_stack[f"gate_{source}"] * gate_scale
        return shallow_params | {"stack": stack}

    def _check_can_deepen(self, shallow_model: "NextItNet") -> None:
        for name in _ARCHITECTURE_OPTIONS:
            if (required := getattr(shallow_model, name)) != (value := getattr(self, name)):
                raise InputError(
                    f"`grow` changes only the depth, so `{name}` must stay {required!r}; got {value!r}."
                )
        if self.blocks <= shallow_model.blocks:
            raise InputError(
                f"`blocks` must exceed that of `grow`, {shallow_model.blocks}; got {self.blocks}."
            )
        if self.growth == "append" and not (
            self.rezero and self.stack().dilations[: shallow_model.blocks] == shallow_model.stack().dilations
        ):
            raise InputError(
                "growth='append' preserves the trained function, which requires rezero=True and "
                f"dilations={list(shallow_model.dilations)}; got rezero={self.rezero} and "
                f"dilations={list(self.dilations)}. Otherwise pass `growth='cross'`."
            )
