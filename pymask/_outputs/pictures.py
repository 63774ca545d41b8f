"""Masks as text and as plots. A large one is summarised by tiles, never built."""

import functools
from typing import NamedTuple

from torch import Tensor

from .._backends.binding import GeometryArgs
from .._backends.request import Request
from .._core.checks import MAX_LENGTH, ceil_div, integer, length
from .._core.geometry import Axis, Geometry, Origin, as_rows
from .._core.opcodes import EMPTY, FULL, LISTED, PARTIAL
from .._core.optional import axes
from .tiles import tile_states

_SYMBOLS = {FULL: "■", EMPTY: "·", PARTIAL: "▒"}
_COLOURS = {FULL: "#1f4e79", EMPTY: "#f2f2f2", PARTIAL: "#7fa8cf"}
_LONGEST_EXACT_LINE, _TILES_IN_A_LINE, _TILES_IN_A_PLOT = 100, 64, 512
_MAX_SIDE = 2**28


class _Picture(NamedTuple):
    states: Tensor
    tile_rows: int
    tile_columns: int
    queries: range | list[int]  # the position of each row, and below of each column
    keys: range | list[int]


def within_limit(args: GeometryArgs) -> GeometryArgs:
    """Refuses a picture that would take minutes and gigabytes, since each token is visited once."""
    for name, given in (("q_len", args.q_len), ("kv_len", args.kv_len)):
        if given is not None and length(name, given) > _MAX_SIDE:
            raise ValueError(
                f"a picture may have at most 2**28 tokens on a side, got {name}={given}. "
                "Draw a part, with q_offset and kv_offset"
            )
    return args


def chosen_plane(geometry: Geometry, sample: int, head: int) -> Origin:
    sample = integer("sample", sample, 0, geometry.batch - 1)
    head = integer("head", head, 0, MAX_LENGTH if geometry.heads == 1 else geometry.heads - 1)
    return Origin(sample, head if geometry.heads > 1 else 0)


def _picture(request: Request, sample: int, head: int, longest_exact: int, tiles: int) -> _Picture:
    geometry = request.geometry
    plane = chosen_plane(geometry, sample, head)
    rows, columns = (1 if n <= longest_exact else ceil_div(n, tiles) for n in geometry.shape()[2:])
    states = tile_states(request, rows, columns, plane)[0, 0].cpu()
    queries, keys = (places_on(axis, plane.sample) for axis in (geometry.rows, geometry.columns))
    return _Picture(states, rows, columns, queries, keys)


def places_on(axis: Axis, sample: int) -> range | list[int]:
    first = axis.offset
    if axis.places is not None:
        is_listed = axis.placing == LISTED
        given = as_rows(axis.places.tensor) if is_listed else axis.places.tensor.reshape(-1)
        own = given[sample if len(given) > 1 else 0]
        if is_listed:
            return own.tolist()
        first += int(own)
    return range(first, first + axis.length)


def draw(request: Request, sample: int, head: int) -> str:
    picture = _picture(request, sample, head, _LONGEST_EXACT_LINE, _TILES_IN_A_LINE)
    lines = ["".join(_SYMBOLS[state] for state in row) for row in picture.states.tolist()]
    queries, keys = list(picture.queries[:: picture.tile_rows]), picture.keys
    tiled = picture.tile_rows > 1 or picture.tile_columns > 1
    # Labels are needed once a symbol's place is no longer its position.
    if lines and keys and (tiled or keys != range(len(keys)) or queries != list(range(len(lines)))):
        width = max(len(str(query)) for query in queries)
        lines = [f"q {query:>{width}} {line}" for query, line in zip(queries, lines, strict=True)]
        if isinstance(keys, range):
            lines[0] += f"  k {keys[0]}..{keys[-1]}"
        else:
            lines[0] += f"  k {' '.join(map(str, keys[:: picture.tile_columns]))}"
        if tiled:
            lines[0] += f", tiles of {picture.tile_rows} x {picture.tile_columns}"
    return "\n".join(lines)


def plot(request: Request, sample: int, head: int, ax: "axes.Axes | None") -> "axes.Axes":
    try:
        from matplotlib import pyplot
        from matplotlib.colors import ListedColormap
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ImportError("Mask.plot needs matplotlib: install it, or pymask's `plot` extra") from error

    states, tile_rows, tile_columns, queries, keys = _picture(
        request, sample, head, _TILES_IN_A_PLOT, _TILES_IN_A_PLOT
    )
    if ax is None:
        ax = pyplot.subplots()[1]
    ax.set(xlabel="key position", ylabel="query position")
    if not (queries and keys):
        return ax
    left, top = ((places.start if isinstance(places, range) else 0) - 0.5 for places in (keys, queries))
    ax.imshow(
        states.numpy(),
        cmap=ListedColormap([_COLOURS[state] for state in (FULL, EMPTY, PARTIAL)]),
        vmin=FULL,
        vmax=PARTIAL,
        interpolation_stage="rgba",  # averaging the states themselves would invent one
        aspect="equal" if 0.25 <= len(queries) / len(keys) <= 4 else "auto",
        extent=(left, left + states.shape[1] * tile_columns, top + states.shape[0] * tile_rows, top),
    )
    ax.set(xlim=(left, left + len(keys)), ylim=(top + len(queries), top))
    for axis, places in ((ax.xaxis, keys), (ax.yaxis, queries)):
        axis.set_major_locator(MaxNLocator(nbins=4, integer=True, min_n_ticks=1))
        axis.set_major_formatter(functools.partial(_label, places))
    return ax


def _label(places: range | list[int], tick: float, _: object = None) -> str:
    if isinstance(places, range):
        return f"{round(tick):,}"
    return f"{places[round(tick)]:,}" if 0 <= round(tick) < len(places) else ""
