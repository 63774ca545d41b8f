"""Masks as text and as plots. A large one is summarised by tiles, never built."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from ._checks import integer
from ._operands import Operand
from ._request import Request
from ._tiles import EMPTY, FULL, MIXED, ceil_div, tile_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SYMBOLS = {FULL: "■", EMPTY: "·", MIXED: "▒"}
_COLOURS = {FULL: "#1f4e79", EMPTY: "#f2f2f2", MIXED: "#7fa8cf"}
_LONGEST_EXACT_LINE, _TILES_IN_A_LINE, _TILES_IN_A_PLOT = 100, 64, 512


class _Picture(NamedTuple):
    states: Tensor
    tile_rows: int
    tile_columns: int
    queries: range | list[int]
    keys: range


def _picture(request: Request, sample: int, longest_exact: int, tiles: int) -> _Picture:
    request = request.of_sample(integer("sample", sample, 0, request.batch - 1))

    def places(count: int, offset: int, shift: Operand | None) -> range:
        first = offset + (0 if shift is None else int(shift.tensor))
        return range(first, first + count)

    queries: range | list[int] = places(request.q_len, request.q_offset, request.q_shift)
    if request.q_indices is not None:
        queries = request.q_indices.tensor.flatten().tolist()
    rows, columns = (1 if n <= longest_exact else ceil_div(n, tiles) for n in (request.q_len, request.kv_len))
    keys = places(request.kv_len, request.kv_offset, request.kv_shift)
    return _Picture(tile_states(request, rows, columns)[0].cpu(), rows, columns, queries, keys)


def draw(request: Request, sample: int) -> str:
    picture = _picture(request, sample, _LONGEST_EXACT_LINE, _TILES_IN_A_LINE)
    lines = ["".join(_SYMBOLS[state] for state in row) for row in picture.states.tolist()]
    queries, keys = list(picture.queries[:: picture.tile_rows]), picture.keys
    tiled = picture.tile_rows > 1 or picture.tile_columns > 1
    # Labels are needed once a symbol's place is no longer its position.
    if lines and keys and (tiled or keys.start != 0 or queries != list(range(len(lines)))):
        width = max(len(str(query)) for query in queries)
        lines = [f"q {query:>{width}} {line}" for query, line in zip(queries, lines, strict=True)]
        lines[0] += f"  k {keys[0]}..{keys[-1]}"
        if tiled:
            lines[0] += f", tiles of {picture.tile_rows} x {picture.tile_columns}"
    return "\n".join(lines)


def plot(request: Request, sample: int, ax: "Axes | None") -> "Axes":
    try:
        from matplotlib import pyplot
        from matplotlib.colors import ListedColormap
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ImportError("Mask.plot needs matplotlib: install it, or pymask's `plot` extra") from error

    states, tile_rows, tile_columns, queries, keys = _picture(
        request, sample, _TILES_IN_A_PLOT, _TILES_IN_A_PLOT
    )
    if ax is None:
        ax = pyplot.subplots()[1]
    ax.set(xlabel="key position", ylabel="query position")
    if not (queries and keys):
        return ax
    left, top = keys.start - 0.5, (queries.start if isinstance(queries, range) else 0) - 0.5
    ax.imshow(
        states.numpy(),
        cmap=ListedColormap([_COLOURS[state] for state in (FULL, EMPTY, MIXED)]),
        vmin=FULL,
        vmax=MIXED,
        interpolation_stage="rgba",  # averaging the states themselves would invent one
        aspect="equal" if 0.25 <= len(queries) / len(keys) <= 4 else "auto",
        extent=(left, left + states.shape[1] * tile_columns, top + states.shape[0] * tile_rows, top),
    )
    ax.set(xlim=(left, left + len(keys)), ylim=(top + len(queries), top))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(nbins=4, integer=True, min_n_ticks=1))
        axis.set_major_formatter(lambda place, _: f"{round(place):,}")
    if not isinstance(queries, range):
        ax.yaxis.set_major_formatter(
            lambda row, _: f"{queries[round(row)]:,}" if 0 <= row < len(queries) else ""
        )
    return ax
