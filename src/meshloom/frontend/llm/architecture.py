"""The shape of a decoder-only transformer."""

from typing import Annotated, Literal

from msgspec import Meta

from meshloom.errors import BadInput
from meshloom.ir.record import Record

MAX_LAYERS = 4096

ModelSize = Annotated[int, Meta(ge=1, le=2**22)]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Rotary(Record, frozen=True):
    """Rotary position embedding of the first `width` values of each head. `scaling` has its method's parameters."""

    width: int
    theta: float
    method: str = "default"
    scaling: dict[str, float | tuple[float, ...]] = {}


class Architecture(Record, frozen=True):
    """Each of `kv_heads` heads of keys and values serves an equal group of the `heads` of queries.

    `windows` has, for each layer, how many positions a token sees, or 0 for all. With no `rotary`, a learned table of
    `positions` rows is added to the embedding. `head_norm` normalises each query and key. With `experts`, a layer has
    that many feed-forward networks, and a token goes through `chosen` of them. `notes` are for the user.
    """

    name: str
    family: str
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    intermediate: int
    vocabulary: int
    windows: tuple[int, ...]
    positions: int
    rotary: Rotary | None
    epsilon: float
    activation: Activation = "silu"
    gated: bool = True
    layer_norm: bool = False
    scaled: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    tied: bool = False
    experts: int = 0
    chosen: int = 0
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        width = self.rotary.width if self.rotary else 0
        for wrong, problem in (
            (self.heads % self.kv_heads, f"{self.heads} heads cannot share {self.kv_heads} heads of keys and values"),
            (width and self.head_width % 2, f"a rotary head cannot have the odd width {self.head_width}"),
            (width % 2 or width > self.head_width, f"{width} of a head's {self.head_width} values cannot rotate"),
            (self.chosen > self.experts, f"a token cannot choose {self.chosen} of {self.experts} experts"),
        ):
            if wrong:
                raise BadInput(problem)

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads
