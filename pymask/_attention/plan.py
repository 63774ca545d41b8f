"""A plan: tiles of queries, each against only the keys that it can see."""

from collections.abc import Sequence
from enum import Enum
from typing import Final, NamedTuple, TypeAlias

from torch import Tensor

KvRanges: TypeAlias = tuple[range, ...]


class Strided(NamedTuple):
    """Token `j` of cluster `i` is `starts[i] + offsets[j]`, so a view holds them all."""

    starts: range
    offsets: range


class Listed(NamedTuple):
    """Each cluster's tokens, in aligned blocks of `size`."""

    blocks: Tensor  # int64 `[clusters, count]`
    size: int


Clusters: TypeAlias = Strided | Listed  # a batch of them, from one sample
Tokens: TypeAlias = range | KvRanges | Clusters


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


class ClusterBlock(NamedTuple):
    """One call of a kernel, on a batch's rows."""

    keys: Clusters
    kind: BlockKind
    bits: Tensor | None = None  # the mask of a partial block, as uint8 `[clusters, rows, keys / 8]`


class Batch(NamedTuple):
    """Clusters of one shape. A cluster is some rows that see nearly the same keys."""

    rows: Clusters
    blocks: list[ClusterBlock]


class Partition(NamedTuple):
    """The tiles of one sample and one head of the mask. None stands for all of them."""

    sample: int | None
    head: int | None
    tiles: list[Tile]
    batches: Sequence[Batch] = ()  # in place of tiles. They leave out the rows that see nothing


Plan: TypeAlias = list[Partition]
