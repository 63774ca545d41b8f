"""pymask.flex against torch's functions of the same names."""

import inspect

import pytest
import torch
from cases import assert_same_bits, seeds
from flex_checks import assert_same_block_mask, torchs_mask
from hypothesis import given, note, settings
from programs import BATCH, HEADS, LONGEST, random_program
from torch.nn.attention import flex_attention as theirs

import pymask as pm

OPTIONS = [
    name
    for name in inspect.signature(theirs.create_block_mask).parameters
    if "_" in name[1:] and name.islower()
]


@pytest.mark.parametrize("name", ["create_block_mask", "create_mask"])
def test_signatures_and_defaults(name):
    ours, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (pm.flex, theirs)
    )
    assert ours[: len(expected)] == expected


@settings(max_examples=settings.default.max_examples // 2)
@given(seeds)
def test_random_programs(rng):
    function, source = random_program(rng)
    note(source)
    shape = (
        rng.choice([None, BATCH]),
        rng.choice([None, HEADS]),
        rng.randint(1, LONGEST),
        rng.randint(1, LONGEST),
    )
    if torchs_mask(function, *shape) is not None:
        options = {name: rng.random() < 0.5 for name in OPTIONS if name != "mask_mod"}
        assert_same_block_mask(function, *shape, "cpu", rng.choice([1, 4, (8, 3), 128]), **options)


@pytest.mark.parametrize(
    "function", [lambda s, b, h, q, k: torch.where(k <= q, s, -torch.inf), lambda b, h, q, k: q - k]
)
def test_create_mask_takes_what_is_no_mask_mod(function):
    assert_same_bits(
        *(module.create_mask(function, 2, 1, 3, 4, "cpu").contiguous() for module in (pm.flex, theirs))
    )


@pytest.mark.parametrize(
    "function",
    [lambda b, h, q, k: q >= k, lambda b, h, q, k: k > b, lambda b, h, q, k: q * h > 2, theirs.noop_mask],
)
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (None, 1, 1, 6), (2, 2, 0, 3)])
def test_create_mask_stores_no_more_than_torchs(function, shape):
    actual = pm.flex.create_mask(function, *shape, "cpu")
    if 0 in shape:
        assert actual.shape == shape
        return
    expected = theirs.create_mask(function, *shape, "cpu")
    assert torch.equal(actual, expected)
    assert actual.untyped_storage().nbytes() <= expected.untyped_storage().nbytes()
