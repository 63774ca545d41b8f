"""An output that is too large is refused before any work that grows with the length."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pymask as pm
from pymask.flex import create_block_mask, create_mask


def by_chunk(b, h, q, k):
    return q // 100 % 7 == k // 100 % 7


class OnlySmallTensors(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.namespace != "pymask" or op is torch.ops.pymask.dense.default, op
        assert op.overloadpacket is not torch.ops.aten.arange or max(args) <= 2**22
        assert all(each.numel() <= 2**22 for each in args if torch.is_tensor(each))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "build",
    [
        lambda: create_mask(by_chunk, None, None, 2**26, 2**26, device="cpu"),
        lambda: create_block_mask(by_chunk, None, None, 2**31 - 1, 2**31 - 1, device="cpu"),
        lambda: pm.from_mask_mod(by_chunk).to_block_mask(2**26, block_size=1),
        lambda: pm.from_mask_mod(by_chunk).to_mha(2**26, num_heads=1),
        lambda: pm.causal().to_block_mask(2**31 - 1),
        lambda: pm.padding(torch.ones(1).expand(2**14, 2**20)).to_dense(2**20),
        lambda: pm.causal().draw(2**31 - 1),
        lambda: pm.from_mask_mod(by_chunk).plot(1, 2**31 - 1, q_offset=0),
        lambda: pm.dilated(2).to_intervals(2**21),
        lambda: (pm.causal() & pm.dilated(2)).to_intervals(2**21),
    ],
)
def test_it_is_refused_at_once(build):
    with OnlySmallTensors(), pytest.raises(ValueError, match=r"at most 2\*\*(40|28)"):
        build()
