"""A plan: tiles of queries, each against only the keys that it can see."""

from enum import Enum
from typing import Final, NamedTuple, TypeAlias

KvRanges: TypeAlias = tuple[range, ...]


class BlockKind(Enum):
    FULL = "every row sees every key"
    CAUSAL = "each row sees one key more than the row above, and the last sees them all"
    PARTIAL = "only the mask can tell"


class Kernel(Enum):
    FLASH = "the CPU's fused kernel, which holds no scores. Blocks merge by their log-sum-exp"
    MATH = "matmuls, which hold a number for each head and cell, so blocks are small"
    SDPA = "torch's SDPA, which gives no log-sum-exp, so each tile is one block"


FULL: Final = BlockKind.FULL
CAUSAL: Final = BlockKind.CAUSAL
PARTIAL: Final = BlockKind.PARTIAL
FLASH: Final = Kernel.FLASH
MATH: Final = Kernel.MATH
SDPA: Final = Kernel.SDPA


class Block(NamedTuple):
    """One call of a kernel, on a tile's rows."""

    keys: KvRanges  # several are copied together. A causal block has one, as long as the tile is tall
    kind: BlockKind


class Tile(NamedTuple):
    rows: range
    blocks: list[Block]  # none if the rows see nothing


class Partition(NamedTuple):
    """The tiles of one sample and one head of the mask. None stands for all of them."""

    sample: int | None
    head: int | None
    tiles: list[Tile]


Plan: TypeAlias = list[Partition]
