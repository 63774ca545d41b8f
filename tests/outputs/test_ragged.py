"""to_ragged, decoded back to cells by FlashAttention's rules."""

import functools
import itertools
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from cases import random_case, seeds
from hypothesis import given

import pymask as pm


def decoded(ragged, batch, q_len, kv_len):
    """How often each flattened row is shown each flattened key."""
    shown = torch.zeros(batch * q_len, batch * kv_len, dtype=torch.int64)
    rows, columns = (
        range(n) if listed is None else listed.tolist()
        for listed, n in zip(ragged, shown.shape, strict=False)
    )
    (left, right), ends = ragged.window_size, (each.tolist() for each in ragged[2:4])
    for (q0, q1), (k0, k1) in zip(*map(itertools.pairwise, ends), strict=True):
        assert q1 - q0 <= ragged.max_seqlen_q and k1 - k0 <= ragged.max_seqlen_k
        for i, j in itertools.product(range(q0, q1), range(k0, k1)):
            ahead = (j - k1) - (i - q1)
            shown[rows[i], columns[j]] += (left < 0 or -ahead <= left) and (right < 0 or ahead <= right)
    assert (q1, k1) == (len(rows), len(columns)) if len(ragged.cu_seqlens_q) > 1 else len(rows) == 0
    return shown


def flattened(dense):
    return torch.block_diag(*dense[:, 0].long().cpu())


def random_served_case(rng, device):
    """A random geometry, under an & of patterns that were drawn for it."""
    kinds = ("causal", "window", "valid", "lengths", "ids", "position_ids", "cu_seqlens", "chunked")
    kinds += ("query_padding", "query_ids", "document_lengths", "seq_len", "causal")
    return random_case(rng, device, longest=14, kinds=kinds, only_and=True)


@given(rng=seeds)
def test_it_gives_exactly_the_mask(rng, device, backend):
    case = random_served_case(rng, device)
    ragged, dense = (
        case.mask.to_ragged(**case.geometry, batch_size=case.batch, backend=backend),
        case.expected(),
    )
    assert torch.equal(decoded(ragged, case.batch, *dense.shape[2:]), flattened(dense))
    assert ragged.cu_seqlens_q[-1] == dense.any(3).sum()
    assert ragged.cu_seqlens_q.dtype is ragged.cu_seqlens_k.dtype is torch.int32
    assert (ragged.cu_seqlens_q is ragged.cu_seqlens_k) == torch.equal(
        ragged.cu_seqlens_q, ragged.cu_seqlens_k
    )
    pm.testing.assert_same_mask(ragged, case.mask, **case.geometry, batch_size=case.batch)


@given(rng=seeds)
def test_any_other_mask_is_exact_or_refused(rng):
    case = random_case(rng, longest=10)
    try:
        ragged = case.mask.to_ragged(**case.geometry, batch_size=case.batch)
    except ValueError as error:
        assert "to_block_mask" in str(error)
        return
    assert torch.equal(decoded(ragged, case.batch, *case.expected().shape[2:]), flattened(case.expected()))


@given(rng=seeds)
def test_shared_prompts_on_any_rows(rng, device):
    prompts, width = [rng.randint(0, 4) for _ in range(rng.randint(1, 3))], rng.randint(0, 3)
    shared = pm.shared_prompts(prompts, torch.randint(0, 4, (len(prompts), width), device=device))
    length = shared.position_ids.shape[1]
    mask = shared.mask & rng.choice(
        [
            pm.full(),
            pm.sliding_window(3),
            pm.padding(torch.rand(2, length).lt(0.8).tolist() if length else [[], []]),
        ]
    )
    rows = rng.choice([list(range(length)), rng.sample(range(length), length // 2)])
    geometry = {"q_len": len(rows), "kv_len": length, "q_indices": rows, "batch_size": 2}
    assert torch.equal(
        decoded(mask.to_ragged(**geometry), 2, len(rows), length), flattened(mask.to_dense(**geometry))
    )


def listed(ragged):
    return [each.tolist() if torch.is_tensor(each) else each for each in ragged]


PACKED = pm.causal() & pm.documents(cu_seqlens=[0, 4, 7])


@pytest.mark.parametrize(
    ("mask", "lengths", "geometry", "expected"),
    [
        (PACKED, (7,), {}, [None, None, [0, 4, 7], [0, 4, 7], 4, 4, (-1, 0)]),
        (PACKED, (3, 7), {"q_indices": [3, 5, 6]}, [None, None, [0, 1, 3], [0, 4, 7], 2, 4, (-1, 0)]),
        (
            PACKED,
            (3, 7),
            {"q_indices": [0, 2, 3]},
            [None, [0, 0, 1, 2, 3], [0, 1, 3], [0, 1, 5], 2, 4, (-1, 0)],
        ),
        (
            pm.documents([5, 5, 6], query_ids=[5, 9, 6, 6]),
            (4, 3),
            {},
            [[0, 2, 3], None, [0, 1, 3], [0, 2, 3], 2, 2, (-1, -1)],
        ),
        (pm.causal() & pm.padding([0, 1, 1]), (3,), {}, [[1, 2], [1, 2], [0, 2], [0, 2], 2, 2, (-1, 0)]),
        (
            pm.window(left=1, right=2),
            (2, 9),
            {"q_offset": 3},
            [None, [2, 3, 4, 5, 6], [0, 2], [0, 5], 2, 5, (3, 0)],
        ),
        (
            pm.shared_prompts([2], [[1, 1]]).mask,
            (4,),
            {},
            [None, [0, 1, 0, 1, 2, 0, 1, 3], [0, 2, 3, 4], [0, 2, 5, 8], 2, 3, (-1, 0)],
        ),
    ],
)
def test_literal_metadata(mask, lengths, geometry, expected):
    assert listed(mask.to_ragged(*lengths, **geometry)) == expected


def test_lists_that_would_grow_with_the_cells_are_refused():
    valid = torch.arange(8192) < 4096
    with pytest.raises(ValueError, match="add query_padding"):
        (pm.causal() & pm.padding(valid)).to_ragged(8192)
    assert len((pm.causal() & pm.padding(valid) & pm.query_padding(valid)).to_ragged(8192).columns) == 4096


def test_each_kernels_keywords():
    ragged = PACKED.to_ragged(3, 7, q_indices=[3, 5, 6])
    q, k = ragged.cu_seqlens_q, ragged.cu_seqlens_k
    assert ragged.kwargs("torch") == {
        "cu_seq_q": q,
        "cu_seq_k": k,
        "max_q": 2,
        "max_k": 4,
        "window_size": (-1, 0),
    }
    flash = {"cu_seqlens_q": q, "cu_seqlens_k": k, "max_seqlen_q": 2, "max_seqlen_k": 4, "causal": True}
    assert ragged.kwargs("flash_attn") == flash | {"window_size": (-1, 0)}
    assert ragged.kwargs("flash_attn_4") == flash | {"window_size": (None, 0)}
    both_ways = pm.window(left=2, right=None).to_ragged(5).kwargs("flash_attn_4")
    assert (both_ways["causal"], both_ways["window_size"]) == (False, (2, None))


@pytest.mark.parametrize("options", [{}, {"max_sequences": 4}])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_tensors_of_other_sizes_are_refused(options, is_compiled, fresh_dynamo):
    mask, fits = pm.causal() & pm.padding([0, 1, 1, 1]), torch.zeros(1, 2, 4, 8)
    ragged = mask.to_ragged(4, **options)

    def gather(*tensors):
        return (mask.to_ragged(4, **options) if options else ragged).gather(*tensors)

    gather = torch.compile(gather, backend="eager") if is_compiled else gather
    assert gather(fits, fits, fits)[0].shape[1:] == (2, 8)
    for other in (torch.zeros(2, 2, 4, 8), torch.zeros(1, 2, 5, 8), fits.transpose(1, 2)):
        for tensors in ((other, fits, fits), (fits, other, other)):
            with pytest.raises(ValueError, match=r"must be \[1, H, 4, D\]"):
                gather(*tensors)
        with pytest.raises(ValueError, match="like must be"):
            pickle.loads(pickle.dumps(ragged)).scatter(torch.zeros(3, 2, 8), like=other)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its varlen_attn takes no window")
def test_the_installed_varlen_attn_takes_them():
    from torch.nn.attention.varlen import varlen_attn

    ragged = PACKED.to_ragged(3, 7, q_indices=[0, 2, 3])
    ragged = pm.Ragged(*(each.to("meta") if torch.is_tensor(each) else each for each in ragged))
    query, key = (torch.empty(1, 2, n, 16, dtype=torch.float16, device="meta") for n in (3, 7))
    output = varlen_attn(*ragged.gather(query, key, key), **ragged.kwargs("torch"))
    assert ragged.scatter(output, like=query).shape == query.shape


@pytest.mark.gpu
@given(rng=seeds)
def test_torchs_kernel_gives_dense_attention(rng):
    from torch.nn.attention.varlen import varlen_attn

    case = random_served_case(rng, "cuda")
    ragged, seen = case.mask.to_ragged(**case.geometry, batch_size=case.batch), case.expected().cuda()
    if not seen.any():
        return
    query, key = (torch.randn(case.batch, 2, n, 16, device="cuda").half() for n in seen.shape[2:])
    output = ragged.scatter(
        varlen_attn(*ragged.gather(query, key, key), **ragged.kwargs("torch")), like=query
    )
    expected = F.scaled_dot_product_attention(*(each.cpu().float() for each in (query, key, key)), seen.cpu())
    torch.testing.assert_close(output.cpu().float(), expected, atol=1e-2, rtol=0)


@given(rng=seeds)
def test_a_fixed_size_is_exact_on_the_tokens_of_documents(rng, device, backend):
    batch, length = rng.randint(1, 3), rng.randint(0, 12)
    places, cuts = (
        torch.arange(length, device=device),
        torch.randint(0, length + 1, (2, batch, 1), device=device),
    )
    parts = [
        pm.padding(places >= cuts[0] // 2),
        pm.padding(lengths=cuts[1, :, 0]),
        pm.documents((torch.rand(batch, length, device=device) < 0.3).cumsum(1) * 7 % 101),
        pm.documents(lengths=[rng.randint(0, 4) for _ in range(3)]),
        pm.chunked(3),
        pm.causal(),
        pm.window(left=2, right=1),
    ]
    mask = functools.reduce(operator.and_, rng.sample(parts, rng.randint(0, 4)), pm.full())
    room, options = batch * length + rng.randint(1, 3), {"batch_size": batch, "device": device}
    ragged = mask.to_ragged(length, **options, max_sequences=room, backend=backend)
    assert (ragged.rows, ragged.columns, *ragged[4:6]) == (None, None, length, length)
    assert ragged.cu_seqlens_q is ragged.cu_seqlens_k
    assert (len(ragged.cu_seqlens_q), ragged.cu_seqlens_q[-1]) == (room + 1, batch * length)
    dense = flattened(mask.to_dense(length, **options))
    is_real = dense.diagonal() > 0
    assert torch.equal(decoded(ragged, batch, length, length)[is_real], dense[is_real])


def test_literal_fixed_sizes():
    mask = pm.causal() & pm.documents(lengths=[[2, 1], [1, 0]])
    assert mask.to_ragged(5, max_sequences=7).cu_seqlens_q.tolist() == [0, 2, 3, 5, 6, 10, 10, 10]
    bounded = mask.to_ragged(5, max_sequences=6, max_seqlen=2)
    assert (bounded.cu_seqlens_q.tolist(), bounded.max_seqlen_k) == ([0, 2, 3, 5, 6, 8, 10], 2)


@pytest.mark.parametrize(
    ("mask", "options", "error", "text"),
    [
        (PACKED, {"max_sequences": 1}, ValueError, "max_sequences must count"),
        (PACKED, {"max_sequences": 2, "max_seqlen": 3}, ValueError, "max_seqlen must"),
        (PACKED, {"max_sequences": 2, "q_offset": 1}, ValueError, "packed self-attention"),
        (pm.documents([0, 1, 0, 0, 0, 0, 0]), {"max_sequences": 9}, ValueError, "contiguous"),
        (pm.padding([1, 0, 1, 1, 1, 1, 1]), {"max_sequences": 9}, ValueError, "hole"),
        (pm.query_padding([0, 1, 1, 1, 1, 1, 1]), {"max_sequences": 9}, ValueError, "queries too"),
        (PACKED, {"max_sequences": 0}, ValueError, "max_sequences"),
        (PACKED, {"max_sequences": 2.0}, TypeError, "max_sequences"),
        (PACKED, {"max_seqlen": 7}, TypeError, "only with max_sequences"),
        (pm.sliding_window(2, sinks=1), {}, ValueError, "Use to_slices"),
        (pm.per_head([PACKED, pm.full()]), {}, ValueError, "all heads"),
        (PACKED, {"device": "meta"}, RuntimeError, "Give max_sequences"),
    ],
)
def test_what_is_refused(mask, options, error, text, backend):
    with pytest.raises(error, match=text):
        mask.to_ragged(7, **options, backend=backend)


def fixed_forms(positions):
    mask = pm.sliding_window(5) & pm.documents(position_ids=positions)
    return mask.to_ragged(positions.shape[1], max_sequences=9, max_seqlen=7), mask.to_intervals(
        positions.shape[1], max_runs=2
    )


def test_fixed_sizes_compile_once_and_assert(fresh_dynamo):
    graphs = []
    compiled = torch.compile(
        fixed_forms, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True
    )
    for length, period in ((12, 5), (21, 7)):
        positions = torch.arange(length).repeat(2, 1) % period
        assert list(map(listed, compiled(positions))) == list(map(listed, fixed_forms(positions)))
    assert len(graphs) == 1
    for period, text in ((2, "max_sequences"), (8, "max_seqlen")):
        with pytest.raises(RuntimeError, match=text):
            compiled(torch.arange(21).repeat(2, 1) % period)


@pytest.mark.gpu
def test_fixed_sizes_replay_from_a_graph():
    positions, graph = torch.arange(21, device="cuda").repeat(2, 1) % 7, torch.cuda.CUDAGraph()
    fixed_forms(positions)
    with torch.cuda.graph(graph):  # in which a sync is an error
        captured = fixed_forms(positions)
    positions.copy_(torch.arange(21, device="cuda") % 6)
    graph.replay()
    assert list(map(listed, captured)) == list(map(listed, fixed_forms(positions.cpu())))
