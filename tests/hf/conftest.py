from unittest import mock

import pytest

import pymask as pm
from pymask._attention import planner


@pytest.fixture
def tiny_tiles():
    """Enables pymask, and makes it cut even a dozen tokens into tiles."""
    costs = planner.CPU_COSTS._replace(call=0, extra_rows=0, q_block_size=3, min_unmasked=6, min_gap=2)
    with pm.hf.enabled(), mock.patch.object(planner, "CPU_COSTS", costs):
        yield


@pytest.fixture
def real_costs():
    """Enables pymask, with the planner as users have it."""
    with pm.hf.enabled():
        yield
