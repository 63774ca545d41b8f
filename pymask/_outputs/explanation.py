"""Why one cell is seen or hidden."""

from .._backends import reference
from .._backends.request import Request
from .._core.checks import describe, integer
from .._core.expression import AllOf, AnyOf, Not, for_head
from .._core.geometry import Origin
from .._core.opcodes import LISTED
from .._core.pattern import Formula, Pattern, text
from .dense import write
from .pictures import chosen_plane, places_on


def explain(request: Request, cell: object, sample: int, head: int) -> str:
    geometry = request.geometry
    if not isinstance(cell, (tuple, list)) or len(cell) != 2:
        raise TypeError(f"cell must be a pair (row, column), got {describe(cell)}")
    origin = chosen_plane(geometry, sample, head)._replace(
        row=integer("the row of cell", cell[0], 0, geometry.rows.length - 1),
        column=integer("the column of cell", cell[1], 0, geometry.columns.length - 1),
    )
    q = places_on(geometry.rows, origin.sample)[origin.row]
    k = places_on(geometry.columns, origin.sample)[origin.column]
    subject = f"Cell ({origin.row}, {origin.column})"
    if geometry.columns.placing == LISTED and k < 0:
        return f"{subject} is hidden, since kv_indices marks its column as an empty slot with {k}."
    lines, hiders = _account(for_head(request.formula, origin.head), request, origin)
    verdict = f"hidden by {' and '.join(hiders)}" if hiders else "seen"
    return "\n".join([f"{subject}, where q = {q} and k = {k}, is {verdict}.", *lines])


def _account(formula: Formula, request: Request, cell: Origin) -> tuple[list[str], list[str]]:
    """An outline of what holds at the cell, and the parts that hide it."""
    is_seen = bool(write(Request(formula, request.geometry, reference), (1, 1, 1, 1), origin=cell))
    label = "holds" if is_seen else "hides"
    if isinstance(formula, Pattern) or (isinstance(formula, Not) and isinstance(formula.parts[0], Pattern)):
        return [f"{label}  {text(formula)}"], [] if is_seen else [text(formula)]
    kind = "all of" if isinstance(formula, AllOf) else "any of" if isinstance(formula, AnyOf) else "not"
    lines, hiders = [f"{label}  {kind}"], []
    for part in formula.parts:
        own_lines, own_hiders = _account(part, request, cell)
        lines += [line.replace("  ", "    ", 1) for line in own_lines]
        hiders += own_hiders
    return lines, [] if is_seen else [text(formula)] if isinstance(formula, Not) else hiders
