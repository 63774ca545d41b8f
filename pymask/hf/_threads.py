"""What the running thread's calls tell each other, where transformers gives no argument for it."""

import threading
from typing import Any


class _State:
    def __init__(self) -> None:
        self.call: Any = None  # the innermost `Call` that a hook has seen
        self.asked: Any = None  # the `Asked` of the mask that is about to be built
        self.prompt: Any = None  # the `Prompt` of the running `generate`


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = _State()  # torch 2.13 loses what compiled code assigns to a `threading.local` itself


thread = _Local()
