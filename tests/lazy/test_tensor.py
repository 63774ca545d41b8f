"""To every operation, a lazy mask is the dense one."""

import copy
import io
import math
import operator
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from cases import DTYPES, assert_same_bits, random_case, seeds
from hypothesis import given
from torch._subclasses.fake_tensor import FakeTensorMode

import pymask as pm
from pymask._lazy.sdpa import described
from pymask._lazy.tensor import LazyMask


def plain(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def pair(case, dtype, **options):
    lazy = case.mask.to_lazy(**case.geometry, dtype=dtype, batch_size=case.batch, **options)
    seen = case.expected().to(lazy.device)
    return lazy, seen if dtype is torch.bool else torch.where(seen, 0, -math.inf).to(dtype)


@given(rng=seeds)
def test_it_holds_the_mask(rng, device, backend):
    case, dtype = random_case(rng, device, longest=24), rng.choice(DTYPES)
    lazy, dense = pair(case, dtype, backend=backend)
    assert isinstance(lazy, LazyMask)
    assert_same_bits(plain(lazy), dense)


def random_operation(rng, x):
    """A function of a tensor like `x` and of another. Its arguments are seldom wrong."""
    rank, shape = x.dim(), list(x.shape)
    dim = rng.randrange(-rank, rank) if rank else 0
    size = shape[dim] if rank else 1
    start, step, times = rng.randint(0, size // 2), rng.choice([1, 1, 1, 2, 3]), rng.randint(1, 3)
    cut = (slice(None),) * (dim % max(rank, 1)) + (slice(start, rng.randint(size // 2, size + 1), step),)
    index = torch.tensor([rng.randrange(max(size, 1)) for _ in range(3)], device=x.device)
    valid = torch.rand(rng.choice([1, shape[0] if rank else 1]), 1, 1, shape[-1] if rank else 1) < 0.7
    valid, dtype = valid.to(x.device), rng.choice([*DTYPES, torch.bool, torch.uint8])
    wider = [rng.randint(1, 3) if each == 1 else each for each in shape]
    leading = math.prod(shape[:-2])
    regrouped = rng.choice([each for each in range(1, leading + 1) if leading % each == 0] or [1])
    order, strides = rng.sample(range(rank), rank), [rng.randint(0, 3) for _ in range(2)]
    views = [
        *[lambda x, y: x[cut]] * 6,
        *[lambda x, y: x.expand(wider)] * 2,
        lambda x, y: x.detach(),
        lambda x, y: x.data,
        lambda x, y: x.select(dim, start),
        lambda x, y: x.unsqueeze(dim),
        lambda x, y: x.squeeze(),
        lambda x, y: x.transpose(0, 1),
        lambda x, y: x.permute(order),
        lambda x, y: x.flatten(0, -3),
        lambda x, y: x.reshape(regrouped, -1, *shape[-2:]),
        lambda x, y: x.view(-1),
        lambda x, y: x.chunk(2, dim)[-1],
        lambda x, y: x.diagonal(dim1=-2, dim2=-1),
        lambda x, y: x.unfold(dim, 2, 1),
        lambda x, y: x.as_strided((2, 2), strides),
        lambda x, y: x.view(torch.uint8),
    ]
    copies = [
        lambda x, y: x.clone(),
        lambda x, y: x.contiguous(),
        lambda x, y: x.to(dtype) if x.dtype is torch.bool or dtype is not torch.uint8 else x,
        lambda x, y: x.cpu().to(x.device),
        lambda x, y: ~x,
        lambda x, y: x == 0,
        lambda x, y: x > -1,
        lambda x, y: x & valid,
        lambda x, y: valid.logical_and(x),
        lambda x, y: x.repeat_interleave(times, dim),
        lambda x, y: x.index_select(dim, index),
        lambda x, y: torch.empty_like(x).copy_(x),
        lambda x, y: torch.ones_like(x),
        lambda x, y: torch.cat([x, x], dim),
        lambda x, y: x | y,
        lambda x, y: x.flip(dim),
        lambda x, y: pickle.loads(pickle.dumps(x)).contiguous().clone(),
        lambda x, y: copy.deepcopy(x).contiguous().clone(),
    ]
    writes = [
        lambda x, y: x[cut].zero_(),
        lambda x, y: x.masked_fill_(valid[0, 0, 0], 1),
        lambda x, y: x.copy_(y.clone()),
        lambda x, y: x.copy_(x.logical_not()),
        lambda x, y: torch.logical_not(x.clone(), out=x),
        lambda x, y: x.tril_(),
        lambda x, y: x.unsqueeze_(0),
        lambda x, y: x.transpose_(0, dim),
    ]
    # What a write does to cells that overlap is undefined.
    may_write = not any(count > 1 and stride == 0 for count, stride in zip(shape, x.stride(), strict=True))
    return rng.choice(rng.choice([views] * 5 + [copies] * 4 + [writes] * (may_write and not overlaps(x))))


def overlaps(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride(), x.storage_offset())
    return places.unique().numel() < x.numel()


@given(rng=seeds)
def test_any_sequence_of_operations_gives_the_dense_results(rng, device):
    with torch.inference_mode(rng.random() < 0.2):
        pairs = [pair(random_case(rng, device, longest=12), rng.choice([torch.bool, *DTYPES]))]
        for _ in range(14):
            (lazy, dense), (other, other_dense) = rng.choice([pairs[-1], *pairs[-3:]]), rng.choice(pairs)
            operation = random_operation(rng, dense)
            try:
                expected = operation(dense, other_dense)
            except (RuntimeError, IndexError, TypeError, ValueError):
                continue
            actual = operation(lazy, other)
            assert (actual is lazy) == (expected is dense)
            pairs.append((actual, expected))
            if actual.stride() != expected.stride():  # so later views would differ
                pairs[-1] = actual.contiguous().clone(), expected.contiguous().clone()
                assert_same_bits(plain(actual), plain(expected))
            if isinstance(actual, LazyMask) and actual.dim() == 4:
                assert_described_rightly(actual, expected)
        for lazy, dense in pairs:
            assert_same_bits(plain(lazy), plain(dense))


def assert_described_rightly(lazy, dense):
    """What attention gets, where it does not get the cells."""
    if described(lazy, lazy.shape) is not None:
        query, key = (
            torch.randn(*lazy.shape[:2], n, 8, device=lazy.device).requires_grad_() for n in lazy.shape[2:]
        )
        seen = dense if dense.dtype is torch.bool else dense == 0
        weights = (query @ key.mT / 8**0.5).masked_fill(~seen, -math.inf).softmax(3).nan_to_num()
        torch.testing.assert_close(pm.attention(query, key, key, lazy), weights @ key, atol=1e-4, rtol=1e-4)


VALID = torch.tensor([[0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]], dtype=torch.bool)
MASK = pm.per_head([pm.causal(), pm.sliding_window(2)]) & pm.padding(VALID)
STAYING = {
    "detach": lambda x: x.detach(),
    "clone": lambda x: x.clone(),
    "contiguous": lambda x: x[:, :, 1:].contiguous(),
    "casts": lambda x: x.float().half().long().bool(),
    "moved": lambda x: x.cpu().to(x.device),
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "inverted": lambda x: ~x,
    "compared": lambda x: x == 0,
    "samples": lambda x: x[1:],
    "heads": lambda x: x[:, 1:],
    "rows": lambda x: x[:, :, 2:5],
    "every other row": lambda x: x[:, :, ::2],
    "columns": lambda x: x[..., 1:4],
    "expanded": lambda x: x[:1, :1, -1:].expand(3, 4, 5, -1),
    "repeated": lambda x: x.repeat_interleave(3, 0),
    "repeated unevenly": lambda x: x.repeat_interleave(torch.tensor([1, 2], device=x.device), 0),
    "repeated heads": lambda x: x.repeat_interleave(2, 1),
    "heads as samples": lambda x: x[:, 0].repeat_interleave(4, 0).view(2, 4, 6, 6),
    "flattened": lambda x: x.flatten(0, 1).clone().view(x.shape),
    "offloaded": lambda x: torch.empty_like(x, device="cpu").copy_(x).to(x.device),
    "one plane with padding": lambda x: x[0, 0] & VALID[:, None, None].to(x.device),
    "with padding": lambda x: x & VALID.flip(0)[:, None, None].to(x.device),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("name", STAYING)
def test_it_stays_lazy(name, is_inference, device, request):
    expected = STAYING[name](MASK.to_dense(6, device=device))
    lazy = MASK.to_lazy(6, device=device)
    with torch.inference_mode(is_inference):
        result = STAYING[name](lazy)
    assert torch.equal(plain(result), expected)
    assert described(result, result.shape) is not None
    assert described(lazy, lazy.shape) is not None


def test_looking_at_a_row_builds_only_that():
    lazy = pm.sliding_window(3).to_lazy(2**22)
    assert lazy[0, 0, 4, :6].tolist() == [False, False, True, True, True, False]
    assert lazy[0, 0, :3, 1].tolist() == [False, True, True]
    assert lazy[0, 0, -1, -1].item() is True
    assert repr(lazy) == "LazyMask(size=[1, 1, 4194304, 4194304], dtype=torch.bool, device='cpu')"


def test_it_holds_copies():
    ids, offset, widths = torch.tensor([0, 0, 1, 1]), torch.tensor(0), torch.tensor([1, 2, 3, 4])
    split = pm.from_mask_mod(lambda b, h, q, k: q - k < widths[q])
    unsplit = pm.from_mask_mod(lambda b, h, q, k: q * k < widths[q] * 2)
    masks = [pm.documents(ids) & split, unsplit]
    lazy, dense = (
        [getattr(mask, to)(4, q_offset=offset) for mask in masks] for to in ("to_lazy", "to_dense")
    )
    ids.zero_(), offset.fill_(1), widths.zero_()
    assert all(map(torch.equal, lazy, dense))


def test_a_function_that_cannot_be_split_keeps_its_runs_and_not_its_cells():
    mask = pm.from_mask_mod(lambda b, h, q, k: (q - k) * (q - k) < 50)
    lazy = mask.to_lazy(3000)
    assert len(pickle.dumps(lazy)) < 100_000
    assert torch.equal(lazy, mask.to_dense(3000))


def test_an_expanded_table_is_not_copied_out():
    lazy = pm.from_dense(torch.ones(1, 1, 1, 4096, dtype=torch.bool).expand(8, 1, 4096, 4096)).to_lazy(4096)
    assert len(pickle.dumps(lazy)) < 100_000


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.numpy().fill(0),
        lambda x: numpy.asarray(x).fill(0),
        lambda x: torch.from_dlpack(x).zero_(),
        lambda x: x.share_memory_().zero_(),
        lambda x: x.apply_(lambda _: False),
        lambda x: x.data.zero_(),
        lambda x: torch.empty(0, dtype=torch.bool).set_(x).zero_(),
        lambda x: copy.copy(x).zero_(),
        lambda x: x.view(torch.uint8).zero_(),
        lambda x: torch._foreach_zero_([x]),
        lambda x: operator.setitem(x, ..., False),
    ],
)
def test_a_write_by_any_road_reaches_every_alias(write):
    lazy = MASK.to_lazy(6)
    alias = lazy[1:, :, 2:]
    write(lazy.detach())
    assert not lazy.any()
    assert not alias.any()
    query = torch.randn(1, 2, 4, 8)
    assert not F.scaled_dot_product_attention(
        query, query.repeat(1, 1, 2, 1)[:, :, :6], torch.ones(1, 2, 6, 8), alias
    ).any()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.resize_(3, 5),
        lambda x: x.copy_(torch.empty_like(x.unsqueeze_(0)).copy_(~x)),
        lambda x: x.resize_(200)[144:].fill_(True),
        lambda x: x.set_(torch.eye(3, dtype=torch.bool)),
        lambda x: setattr(x, "data", torch.eye(3, dtype=torch.bool)),
        lambda x: torch.logical_not(torch.eye(3), out=x.resize_(0)),
    ],
)
def test_it_can_be_given_other_sizes_or_memory(change):
    lazy, dense = MASK.to_lazy(6), MASK.to_dense(6).clone()
    change(lazy), change(dense)
    assert lazy.shape == dense.shape
    assert torch.equal(lazy, dense)


@pytest.mark.parametrize(
    "read",
    [
        torch.utils.dlpack.to_dlpack,
        lambda lazy: lazy.untyped_storage().data_ptr(),
    ],
)
def test_what_reads_its_memory_directly_raises(read):
    with pytest.raises(RuntimeError, match="data pointer"):
        read(MASK.to_lazy(6))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plain_tensor_cannot_take_it_as_its_data(mode):
    with mode():
        plain = torch.ones(3, dtype=torch.bool)
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            plain.data = MASK.to_lazy(6)
        assert plain.tolist() == [True] * 3


def test_other_subclasses_can_still_be_data():
    with FakeTensorMode():
        layer = torch.nn.Linear(2, 2)
        layer.weight.data = torch.zeros(3, 2)
    assert layer.weight.shape == (3, 2)


def test_gradients_pass_through_it():
    def gradients(mask):
        bias = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).requires_grad_()
        mask += bias
        x = torch.arange(2 * 2 * 6 * 4.0).view(2, 2, 6, 4).sin()
        return torch.autograd.grad(F.scaled_dot_product_attention(x, x, x, mask).square().sum(), bias)

    mask = MASK | pm.window(left=0, right=0)
    dense = mask.to_dense(6, dtype=torch.float32, fill=-math.inf)
    torch.testing.assert_close(gradients(mask.to_lazy(6, dtype=torch.float32)), gradients(dense))


def test_aliases_that_are_saved_together_stay_aliases():
    lazy, file = MASK.to_lazy(6), io.BytesIO()
    torch.save([lazy, lazy[1]], file)
    file.seek(0)
    whole, second = torch.load(file, weights_only=True)
    assert described(whole, whole.shape) is not None
    second.zero_()
    assert torch.equal(whole[0], lazy[0])
    assert not whole[1].any()


@pytest.mark.parametrize(
    ("options", "error"),
    [({"dtype": torch.int64}, TypeError), ({"batch_size": 3}, ValueError), ({"batch_size": 2.0}, TypeError)],
)
def test_bad_arguments_are_refused(options, error):
    with pytest.raises(error, match=next(iter(options))):
        MASK.to_lazy(6, **options)
