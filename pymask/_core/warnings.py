"""The warning for a call that is legal, and almost surely not what was meant."""

import sys
import warnings
from types import FrameType


class MaskWarning(UserWarning):
    """A call is legal, and almost surely a mistake.

    The message names the argument that was probably meant, and how to say that the call is intended.
    Traced code, pictures, `pymask.hf` and `pymask.legacy` never raise it. To make it an error, use
    `warnings.simplefilter("error", pymask.MaskWarning)`.
    """


def warn_at_caller(message: str) -> None:
    """Raises a MaskWarning at the user's line, so that Python shows it once for each such line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pymask._"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MaskWarning, stacklevel=level)
