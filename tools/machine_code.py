"""Holds the sm_90 machine code of the built extension to its budgets. Needs no GPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

MAX_DENSE_REGISTERS = 80
MAX_INSTRUCTIONS_PER_STORE = 36
DENSE = ("dense_kernel", "band_kernel", "unmask_kernel")
CELLS = {"h": "bool", "t": "16-bit", "j": "float32", "m": "float64"}


def cuobjdump(*arguments: str) -> str:
    import pymask._C

    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    folders = [str(tool.parent) for root in roots for tool in Path(root).glob("*/bin/cuobjdump")]
    environment = {**os.environ, "PATH": os.pathsep.join([*folders, os.environ["PATH"]])}
    command = ["cuobjdump", "-arch", "sm_90", *arguments, pymask._C.__file__]
    return subprocess.check_output(command, text=True, env=environment)


def readable(symbol: str) -> str:
    match = re.search(r"\d([a-z][a-z_]*_kernel)(?:I(\w)E)?", symbol)
    assert match, symbol
    return match[1] + (f"<{CELLS[match[2]]}>" if match[2] else "")


def instructions_per_store(listing: str) -> float | None:
    """The worst of the innermost loops that make 16-byte stores."""
    code = [
        (int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)
    ]
    jumps = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), address) for address, text in code]
    loops = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) < end]
    costs = []
    for begin, end in loops:
        body = [text for address, text in code if begin <= address <= end]
        stores = sum(bool(re.search(r"\bSTG\.\S*128", text)) for text in body)
        if stores and not any(begin <= b and e <= end and (b, e) != (begin, end) for b, e in loops):
            costs.append(len(body) / stores)
    return max(costs, default=None)


def main() -> int:
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)", cuobjdump("-res-usage"))
    listings = dict(part.split("\n", 1) for part in cuobjdump("-sass").split("Function : ")[1:])
    failures = [f"{name} is missing" for name in DENSE if not any(name in symbol for symbol in listings)]
    print("| Kernel | Registers | Local bytes | Instructions per 16-byte store |\n|---|---|---|---|")
    for symbol, registers, stack, local in sorted(usage, key=lambda entry: readable(entry[0])):
        name, cost = readable(symbol), instructions_per_store(listings[symbol])
        print(
            f"| {name} | {registers} | {int(stack) + int(local)} | {'' if cost is None else f'{cost:.1f}'} |"
        )
        if int(stack) or int(local) or re.search(r"\b(LDL|STL)\b", listings[symbol]):
            failures.append(f"{name} uses local memory")
        if name.startswith(DENSE) and int(registers) > MAX_DENSE_REGISTERS:
            failures.append(f"{name} uses over {MAX_DENSE_REGISTERS} registers")
        if name.startswith(DENSE[:2]) and (cost is None or cost > MAX_INSTRUCTIONS_PER_STORE):
            failures.append(f"{name} has no loop within {MAX_INSTRUCTIONS_PER_STORE} instructions per store")
    for failure in failures:
        print("FAILED:", failure)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
