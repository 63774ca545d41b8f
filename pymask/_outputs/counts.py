"""How many keys each row sees, without the dense mask."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.request import Request
from .._core import primitives as p
from .._core.checks import output_size
from .._core.expression import ALWAYS, NEVER, all_of, factors, leaves, map_leaves
from .._core.opcodes import LISTED
from .._core.primitives import Lowered, Primitive, ignores_query
from .._core.tracing import statically_known_true
from .dense import write

# Below this many cells in a plane, the kernel visits them all sooner than torch sums them.
_MIN_CELLS_FOR_SUMS = 2**24
_MAX_STEPS = 4  # each dilation that is not a factor of the mask triples the work


def count(request: Request) -> Tensor:
    batch, heads, rows, columns = request.geometry.shape()
    output_size(batch, heads, rows, 1)
    if statically_known_true(batch * heads * rows * columns == 0):
        return torch.zeros(batch, heads, rows, dtype=torch.int64, device=request.geometry.device)
    request = request.with_numbered_documents()
    if not _is_large(request):
        return request.backend.row_runs(request, 0)[0]
    # Rows that are hidden here and there would leave every tile undecided.
    parts = factors(request.lowered())
    if of_rows := [part for part in parts if _ignores_key(part)]:
        rest = request.with_lowering(all_of(*(part for part in parts if not _ignores_key(part))))
        return count(rest) * write(request.with_lowering(all_of(*of_rows)), (batch, heads, rows, 1))[..., 0]
    if _suits_prefix_sums(request):
        return _count_among(request, request.lowered(), step=1).expand(batch, heads, rows).contiguous()
    return request.backend.row_runs(request, 0)[0]


def _is_large(request: Request) -> bool:
    """Whether torch's sums can pay for themselves. Listed columns have no runs to sum over."""
    geometry, columns = request.geometry, request.geometry.columns
    if not (geometry.has_kernels and geometry.has_values()) or columns.placing == LISTED:
        return False
    return geometry.rows.length * columns.length >= _MIN_CELLS_FOR_SUMS


def _ignores_key(part: Lowered) -> bool:
    return not ignores_query(part) and all(isinstance(test, p.QueryFlag) for test in leaves(part))


def _step_of(test: Lowered) -> int:
    """The step of a dilation, or 0 for anything else."""
    return test.size if isinstance(test, p.SameResidue) and test.on_positions() else 0


def _gives_one_run(test: Primitive) -> bool:
    """Whether the keys that pass it are neighbours in every row, given that columns count up."""
    if isinstance(test, (p.Band, p.Sinks, p.SameChunk, p.UpToChunk, p.KeyWithin, p.KeyBelow)):
        return test.key.tensor is None or (test.key.holds_run_starts and isinstance(test, p.Band))
    return isinstance(test, (p.SameSegment, p.QueryFlag))


def _suits_prefix_sums(request: Request) -> bool:
    """Whether a row's keys are a few runs, thinned out by dilation or by tests of the key alone."""
    parts = factors(request.lowered())
    tests = [test for part in parts if not ignores_query(part) for test in leaves(part)]
    steps = {_step_of(test) for test in tests} - {0}
    return (
        (len(steps) > 0 or any(map(ignores_query, parts)))
        and len(steps) <= _MAX_STEPS
        and math.lcm(*steps) <= request.geometry.columns.length
        and all(_step_of(test) or _gives_one_run(test) for test in tests)
    )


def _count_among(request: Request, lowered: Lowered, step: int) -> Tensor:
    """Counts the keys that pass `lowered`, among those whose distance from the query `step` divides."""
    parts = factors(lowered)
    step = math.lcm(step, *filter(None, map(_step_of, parts)))
    of_keys = all_of(*filter(ignores_query, parts))
    rest = all_of(*(part for part in parts if not ignores_query(part) and not _step_of(part)))
    inner = max(map(_step_of, leaves(rest)), default=0)
    if not inner:
        return _sum_over_runs(request, rest, of_keys, step)

    def assuming(result: Lowered) -> Lowered:
        return all_of(map_leaves(rest, lambda test: result if _step_of(test) == inner else test), of_keys)

    # That dilation passes the keys at a finer step, and fails the others.
    passed, failed, both = assuming(ALWAYS), assuming(NEVER), math.lcm(step, inner)
    others = _count_among(request, failed, step) - _count_among(request, failed, both)
    return _count_among(request, passed, both) + others


def _sum_over_runs(request: Request, runs: Lowered, of_keys: Lowered, step: int) -> Tensor:
    """In each of a row's runs, counts every `step`th key that passes `of_keys`, from two prefix sums."""
    geometry = request.geometry
    batch, heads, _, columns = geometry.shape()
    is_open = write(request.with_lowering(of_keys), (batch, heads, 1, columns))[:, :, 0]
    # Entry k counts the open keys among k - step, k - 2 * step and so on.
    before = F.pad(is_open, (step, -columns % step)).unflatten(2, (-1, step))
    before = before.cumsum(2, dtype=torch.int32).flatten(2)
    queries, keys = geometry.positions()
    own = (queries % step - keys[:, :1] % step)[:, None, :, None]

    def open_before(bounds: Tensor) -> Tensor:
        at_step = bounds + (own - bounds) % step
        return torch.gather(before, 2, at_step.flatten(2)).view(at_step.shape).sum(3)

    # Each test adds at most two edges, and so one run.
    _, _, starts, ends = request.backend.row_runs(request.with_lowering(runs), len(leaves(runs)) + 1)
    return open_before(ends) - open_before(starts)
