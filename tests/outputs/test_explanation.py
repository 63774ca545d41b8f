"""`explain`."""

import pytest
from cases import some_cases

import pymask as pm


def test_explain_names_what_hides_a_cell():
    mask = (pm.sliding_window(2) | pm.prefix(1)) & pm.padding([1, 1, 1, 0]) & ~(pm.causal() & pm.dilated(3))
    assert mask.explain(2, 4, cell=(1, 1)).splitlines() == [
        "Cell (1, 1), where q = 3 and k = 1, is hidden by sliding_window(2) and prefix(1).",
        "hides  all of",
        "hides    any of",
        "hides      sliding_window(2)",
        "hides      prefix(1)",
        "holds    padding(tensor[4])",
        "holds    not",
        "hides      all of",
        "holds        causal()",
        "hides        dilated(3)",
    ]
    assert "is hidden by ~(causal() & dilated(3))." in mask.explain(4, cell=(0, 0))
    assert "is seen." in mask.explain(4, cell=(1, 0))
    assert "empty slot" in mask.explain(1, q_offset=3, kv_indices=[2, -1], cell=(0, 1))
    heads = pm.per_head([pm.causal(), pm.sliding_window(1)])
    assert "hidden by sliding_window(1)." in heads.explain(2, cell=(1, 0), head=1)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"cell": 1}, TypeError), ({"cell": (0, 2)}, ValueError), ({"cell": (0, 0), "sample": 1}, ValueError)],
)
def test_explain_refuses_a_cell_that_is_not_there(options, error):
    with pytest.raises(error):
        pm.causal().explain(2, **options)


def test_explain_agrees_with_the_dense_mask():
    for case, dense, rng in some_cases(50, 12):
        sample, head, *cell = place = [rng.randrange(size) for size in dense.shape]
        verdict = case.mask.explain(**case.geometry, cell=cell, sample=sample, head=head).splitlines()[0]
        assert verdict.endswith("is seen.") == dense[tuple(place)]
