"""Tiles as one SDPA call each."""

from unittest import mock

import pytest
import torch
from attention_cases import recorded_calls
from gpu_cases import places

import pymask as pm
from pymask._attention import kv_ranges, planner, sdpa_tiles


def test_key_counts_are_few_multiples_of_128():
    counts = {keys: sdpa_tiles.padded_count(keys) for keys in range(1, 2**15, 7)}
    assert all(count % 128 == 0 and keys <= count < 1.5 * keys + 128 for keys, count in counts.items())
    assert len(set(counts.values())) == 16


@pytest.mark.gpu
def test_tiles_have_few_shapes_read_no_padding_and_keep_no_bias(monkeypatch):
    monkeypatch.setattr(planner, "_CALLS_WORTH_PLANNING", 0)
    key, saved = torch.randn(1, 1, 8191, 8, device="cuda", requires_grad=True), []
    with (
        recorded_calls() as calls,
        mock.patch.object(kv_ranges, "find", wraps=kv_ranges.find) as find,
        torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each.numel()) or each, lambda each: each
        ),
    ):
        pm.attention(key, key, key, pm.sliding_window(512) & pm.padding(places(8191) > 99), method="tiles")
    assert {call[2:4] for call in calls} == {(1024, 1024), (1024, 1536), (1023, 1536)}
    assert [call.args[0].program().tensors for call in find.call_args_list] == [[]]
    assert sum(saved) < 5 * key.numel()
