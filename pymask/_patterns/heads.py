"""Masks that differ by head."""

from collections.abc import Sequence

from torch.compiler import is_dynamo_compiling

from .._core.checks import describe
from .._core.expression import ByHead
from .._core.pattern import Formula, are_same, fingerprint
from .._mask import Mask


def per_head(masks: Sequence[Mask]) -> Mask:
    """Head `h` sees what `masks[h]` sees. Equal entries are built once.

    Args:
        masks: A list or tuple with a Mask for each head.

    Returns:
        A Mask whose outputs have `len(masks)` heads.

    Raises:
        TypeError: `masks` is not a list of Masks.
        ValueError: It is empty, or a head has more than 64 patterns.

    >>> print(per_head([causal(), sliding_window(1)]).draw(3, head=1))
    ■··
    ·■·
    ··■
    """
    if not isinstance(masks, (list, tuple)):
        raise TypeError(f"masks must be a list with a Mask for each head, got {describe(masks)}")
    if not masks:
        raise ValueError("masks must have a Mask for each head, got none")
    distinct: list[Formula] = []
    by_fingerprint: dict[int, list[int]] = {}
    choices = []
    for head, mask in enumerate(masks):
        if not isinstance(mask, Mask):
            raise TypeError(f"masks[{head}] must be a pymask.Mask, got {describe(mask)}")
        alike = by_fingerprint.setdefault(0 if is_dynamo_compiling() else fingerprint(mask._formula), [])
        same = [index for index in alike if are_same(distinct[index], mask._formula)]
        choices.append(same[0] if same else len(distinct))
        if not same:
            alike.append(len(distinct))
            distinct.append(mask._formula)
    # One entry is that mask, since one head goes with any number.
    return masks[0] if len(masks) == 1 else Mask(ByHead(tuple(distinct), tuple(choices)))
