"""What is released stays: names, signatures and saved pickles."""

import copy
import inspect
import pickle
import pickletools
import re
import typing
from pathlib import Path

import pytest
import torch
from cases import random_case, seeds
from hypothesis import given

import pymask as pm
from pymask._lazy import flattening

DATA = Path(__file__).parent / "data"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def interface(owner, path, names):
    for name in sorted(names):
        member = getattr(owner, name)
        if inspect.ismodule(member):
            yield from interface(member, f"{path}.{name}", member.__all__)
            continue
        yield f"{path}.{name}{'' if member in (pm.Mask, pm.MaskWarning) else signature(member)}"
        if inspect.isclass(member):
            own = [
                n
                for n, value in vars(member).items()
                if isinstance(value, staticmethod) or inspect.isfunction(value)
            ]
            public = [n for n in own if not n.startswith("__" if owner is pm.legacy else "_")]
            yield from interface(member, f"{path}.{name}", public)


def test_names_and_signatures():
    """Add lines and keywords to the file freely. Changing or removing one breaks users."""
    assert list(interface(pm, "pymask", pm.__all__)) == (DATA / "interface.txt").read_text().splitlines()
    for module in (pm, pm.hf):
        assert {name for name in vars(module) if not name.startswith("_")} == set(module.__all__)


def every_pattern():
    ids = torch.tensor([[0, 0, 1, 1, 1, 2], [0, 1, 1, 2, 2, 2]])
    return [
        pm.full() & ~pm.causal() | pm.sliding_window(2, sinks=1),
        pm.window(left=None, right=1) & pm.padding(ids > 0) & pm.padding(lengths=[5, 4]),
        pm.documents(ids)
        | pm.documents(position_ids=[0, 1, 2, 0, 1, 2]) & pm.documents(cu_seqlens=[0, 4, 6]),
        pm.groups(ids - 1) | pm.chunked(2).at(ids) & pm.block_causal(3),
        pm.prefix(1) | pm.prefix(torch.tensor([2, 0])) | pm.dilated(4) & pm.tree([-1, 0, 0, 1], start=2),
    ]


def test_a_pickle_from_0_1_0_still_loads():
    saved = pickle.loads((DATA / "masks-0.1.0.pickle").read_bytes())
    for old, new in zip(saved, every_pattern(), strict=True):
        assert repr(old) == repr(new)
        assert torch.equal(old.to_dense(6), new.to_dense(6))


def every_lazy_mask():
    """Every primitive and kind of axis, in whole masks and in views."""
    ids, table = torch.tensor([[0, 0, 1, 1, 1, 2], [0, 1, 1, 2, 2, 2]]), torch.eye(3, dtype=torch.bool)
    by_row = pm.key_ranges(ids, ids + 3) & pm.query_padding(ids > 0) | pm.from_dense(table, block_size=2)
    return [
        *(mask.to_lazy(6) for mask in every_pattern()),
        pm.per_head([by_row, pm.selected(ids[..., None], block_size=(1, 2))]).to_lazy(6)[1:, :, 2:],
        pm.tree([-1, 0, 0], start=torch.tensor([2, 3])).to_lazy(2, 6, dtype=torch.bfloat16),
        pm.causal().to_lazy(6, q_indices=ids, kv_indices=ids - 1),
        ~pm.causal().to_lazy(3, 4, q_offset=torch.tensor([0, 1]), kv_offset=-2, batch_size=2),
    ]


def test_a_pickle_of_lazy_masks_from_0_3_0_still_loads():
    stored = (DATA / "lazy-masks-0.3.0.pickle").read_bytes()
    for (old, cells), new in zip(pickle.loads(stored), every_lazy_mask(), strict=True):
        assert old.tolist() == cells == new.tolist()
        assert (type(old), old.dtype) == (type(new), new.dtype)
    words = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
    assert words >= set(flattening._KINDS.values())
    assert {word for word in words if "pymask" in word} == {"pymask"}


def test_a_pickle_names_nothing_private():
    words = {
        word
        for _, word, _ in pickletools.genops(
            pickle.dumps([pm.per_head(every_pattern()), pm.causal().to_varlen(2)])
        )
        if isinstance(word, str)
    }
    assert {word for word in words if "pymask" in word} == {"pymask"}


@given(seeds)
def test_copies_give_the_same_mask(rng):
    case = random_case(rng, longest=12)
    for twin in (copy.copy(case.mask), copy.deepcopy(case.mask), pickle.loads(pickle.dumps(case.mask))):
        assert torch.equal(twin.to_dense(**case.geometry), case.dense())


def test_a_deep_copy_has_its_own_tensors_and_lists_stay_portable():
    valid = torch.ones(3)
    twin = copy.deepcopy(pm.padding(valid))
    valid.zero_()
    assert twin.to_dense(3).all()
    listed = pickle.loads(pickle.dumps(pm.documents([0, 0, 1])))
    assert (listed & pm.padding(valid.to("meta"))).to_dense(3).is_meta


def test_repr_reads_like_the_expression():
    text = "(causal() | prefix(3)) & ~(chunked(4) & dilated(2)) & sliding_window(8, sinks=2)"
    text += " & ~window(left=1, right=None)"
    text += " & per_head([causal() | dilated(2), full(), causal() | dilated(2)])"
    text += " & neighborhood((4, 6), 3, dilation=(1, 2), causal=True)"
    assert repr(eval(text, vars(pm))) == text
    assert (
        repr(pm.padding(lengths=[1, 2]) | pm.causal().at([[0]]))
        == "padding(lengths=tensor[2]) | causal().at(tensor[1, 1])"
    )


def test_help_explains_every_argument():
    for line in interface(pm, "pymask", pm.__all__):
        call = eval(line.partition("(")[0], {"pymask": pm})
        if inspect.isfunction(call) and not call.__qualname__.startswith("AttentionMaskConverter._"):
            explained = " ".join(re.findall(r"^ +([\w*, ]+):", call.__doc__, re.MULTILINE))
            assert set(inspect.signature(call).parameters) - {"self"} <= set(re.findall(r"\w+", explained)), (
                line
            )


def test_a_mask_has_nothing_to_assign_to():
    with pytest.raises(AttributeError):
        pm.sliding_window(3).size = 4


def test_source_and_type_hints_can_be_read():
    assert inspect.getsource(pm.Mask).startswith("class Mask:")
    calls = [eval(line.partition("(")[0], {"pymask": pm}) for line in interface(pm, "pymask", pm.__all__)]
    for call in calls:
        hints = typing.get_type_hints(call)
        assert not inspect.isfunction(call) or set(hints) == {
            *inspect.signature(call).parameters,
            "return",
        } - {"self"}
    assert typing.get_type_hints(pm.Mask.to_block_mask)["return"].__name__ == "BlockMask"
    assert typing.get_type_hints(pm.Mask.plot)["return"].__name__ == "Axes"
