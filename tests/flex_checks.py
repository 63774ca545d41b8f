"""Holds pymask to torch's own FlexAttention helpers."""

import torch
from cases import TABLES, assert_same_bits
from programs import LONGEST
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import create_mask

import pymask as pm
from pymask._backends import native
from pymask._backends.binding import GeometryArgs, bind


def is_split(function, length=LONGEST, **sizes):
    return bind(pm.from_mask_mod(function, **sizes)._formula, GeometryArgs(length)).backend is native


def torchs_mask(function, *shape):
    """None if torch does not accept the function."""
    try:
        return create_mask(function, *shape, device="cpu")
    except (RuntimeError, TypeError, OverflowError):
        return None


def assert_same_block_mask(*arguments, **options):
    actual, expected = (module.create_block_mask(*arguments, **options) for module in (pm.flex, theirs))
    assert type(actual) is type(expected)
    assert vars(actual).keys() == vars(expected).keys() >= set(TABLES)
    for name, value in vars(expected).items():
        if isinstance(value, torch.Tensor):
            assert_same_bits(getattr(actual, name), value)
        else:
            assert getattr(actual, name) == value, name
