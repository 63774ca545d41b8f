"""Parses nvcc's PTX for ptx_block.cpp, which runs it. Whatever is not understood raises."""

import ctypes
import functools
import re
from dataclasses import dataclass

import networkx

# How many sm_90 instructions ptxas 13.0 makes of an opcode in a kernel of its own, where that is
# more than one. Every other opcode counts as one, even the moves that ptxas removes.
WEIGHTS = {
    64: {
        **dict.fromkeys(["add", "sub", "neg", "and", "or", "xor", "not", "shl", "shr", "selp", "setp"], 2),
        "min": 4,
        "max": 4,
        "abs": 5,
        "mul": 4,
        "mad": 4,
        "mul.hi": 17,
        "div": 91,
        "rem": 85,
        "brev": 2,
        "bfe": 3,
        "bfi": 5,
    },
    32: {"div": 25, "rem": 22, "clz": 2, "bfe": 2, "bfi": 2},
}
WEIGHTS[16] = WEIGHTS[32]

# As in ptx_block.cpp.
SPECIAL_REGISTERS = [
    "%tid.x",
    *(f"%{n}ctaid.{axis}" for n in ("", "n") for axis in "xyz"),
    "%ntid.x",
    "%laneid",
]
WITHOUT_RESULT = ("st", "bar", "bra", "ret")


class UnsupportedPtx(Exception):
    pass


class Instruction(ctypes.Structure):
    """Mirrors ptx_block.cpp."""

    _fields_ = (
        ("name", ctypes.c_char * 24),
        ("offset", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("bits", "is_signed", "width", "guard", "guard_value")),
        ("results", ctypes.c_int32 * 4),
        ("operands", ctypes.c_int32 * 5),
        *((name, ctypes.c_int32) for name in ("next", "target", "weight")),
    )


@dataclass
class Statement:
    name: str
    results: list
    operands: list
    type: str = "b64"
    width: int = 1
    offset: int = 0
    guard: str = ""
    weight: int = 0

    @property
    def bits(self):
        return 1 if self.type == "pred" else int(self.type[1:])


def entries(text):
    """Each kernel's mangled name, and its text."""
    return {match[1]: match[0] for match in re.finditer(r"\.entry (\w+)\(.*?^}$", text, re.S | re.M)}


class Kernel:
    def __init__(self, text):
        head, body = re.sub(r"//.*|\.loc\s.*", "", text).split("{", 1)
        self._symbols, self.parameter_bytes = {}, 0
        for align, bits, name, count in re.findall(
            r"\.param (?:\.align (\d+) )?\.[bus](\d+) (?:\.ptr.*? \d+ )?(\w+)(?:\[(\d+)])?", head
        ):
            self.parameter_bytes += -self.parameter_bytes % int(align or int(bits) // 8)
            self._symbols[name] = self.parameter_bytes
            self.parameter_bytes += int(bits) // 8 * int(count or 1)
        self._blocks = _basic_blocks(body)

    def define(self, library, address):
        """Makes this what runs when the host launches the function at `address`."""
        library.define_ptx_kernel.restype = ctypes.c_char_p
        if unknown := library.define_ptx_kernel(ctypes.c_void_p(address), *self._encoded):
            raise UnsupportedPtx(f"unknown opcode {unknown.decode()}: add it to ptx_block.cpp")

    @functools.cached_property
    def _encoded(self):
        statements, successors = _laid_out(self._blocks)
        names = dict.fromkeys(name for s in statements for name in (*s.results, *s.operands))
        constants = {name: value for name in names if (value := self._constant(name)) is not None}
        order = dict.fromkeys([*SPECIAL_REGISTERS, *constants, *names, "_"])
        register = {name: index for index, name in enumerate(order)}
        code = (Instruction * len(statements))()
        for index, (s, flow) in enumerate(zip(statements, successors, strict=True)):
            code[index] = Instruction(
                *(s.name.encode(), s.offset, s.bits, s.type[0] == "s", s.width),
                *(register[s.guard.lstrip("!")] if s.guard else -1, not s.guard.startswith("!")),
                tuple(register[name] for name in [*s.results, "_", "_", "_", "_"][:4]),
                tuple(register[name] for name in s.operands),
                *(*flow, s.weight),
            )
        values = (ctypes.c_uint64 * len(constants))(*constants.values())
        sizes = map(ctypes.c_int64, (len(values), len(register), self.parameter_bytes))
        return code, ctypes.c_int64(len(code)), values, *sizes

    def _constant(self, name):
        if name in SPECIAL_REGISTERS or re.fullmatch(r"%(p|r|rs|rd)\d+|_|tmp|%tmp", name):
            return None
        if re.fullmatch(r"-?(0x[\dA-Fa-f]+|\d+)U?", name):
            return int(name.rstrip("U"), 0) % 2**64
        if "shared_words" in name:
            return 0
        if name not in self._symbols:
            raise UnsupportedPtx(f"unknown operand {name}")
        return self._symbols[name]


@dataclass
class _Block:
    statements: list
    target: str | None = None  # of its last statement
    next: str | None = None


def _basic_blocks(body):
    block = _Block([])
    blocks = {"entry": block}
    for label, text in re.findall(r"[\s{}]*(?:([$\w]+):|([^;]+);)", body.rstrip().removesuffix("}")):
        if text.startswith((".reg", ".pragma")):
            continue
        if text:
            block.statements += _statements(text)
            last = block.statements[-1]
            if not last.name.startswith(("bra", "ret")):
                continue
            block.target = last.operands.pop() if last.operands else None
            label = f"after {len(blocks)}"
        if not text or last.guard:
            block.next = label
        block = blocks[label] = _Block([])
    return blocks


def _statements(text):
    """One statement of PTX, as those of ptx_block.cpp. The first carries the weight."""
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.S).groups("")
    parts = opcode.split(".")
    types = [part for part in parts if re.fullmatch(r"[bus](8|16|32|64)|pred", part)] or ["b64"]
    vector = next((part for part in parts if part in ("v2", "v4")), "v1")
    name = ".".join(part for part in parts if part not in (*types, vector))
    groups = [re.findall(r"[^\s,|{}\[\]]+", group) for group in re.findall(r"{.*?}|[^,\s][^,]*", rest)]
    results = [] if parts[0] in WITHOUT_RESULT else groups.pop(0)
    operands = [operand for group in groups for operand in group]
    statement = Statement(name, results, operands, types[-1], int(vector[1]), guard=guard)
    if len(name) >= 24 or not parts[0]:
        raise UnsupportedPtx(f"unknown opcode {opcode}")
    if "[" in rest:
        operands[0], _, offset = operands[0].partition("+")
        statement.offset = int(offset or 0)
    weights = WEIGHTS.get(statement.bits, {})
    statement.weight = weights.get(name, weights.get(parts[0], 1))
    if name == "cvt" and int(types[0][1:]) < 32:  # its register may be wider than its type
        return [statement, Statement("cvt", results, results, types[0], guard=guard)]
    if name == "mov" and len(results) + len(operands) > 2:
        return _packing(statement)
    return [statement]


def _packing(move):
    """mov d, {a, b} and mov {a, b}, d."""
    parts = max(move.results, move.operands, key=len)
    size = move.bits // len(parts)
    if parts is move.results:
        steps = [("shr", [part], [*move.operands, str(i * size)]) for i, part in enumerate(parts)]
    else:
        whole = move.results
        steps = [("bfi", whole, [part, *whole, str(i * size), str(size)]) for i, part in enumerate(parts)]
    return [Statement(*step, move.type, guard=move.guard, weight=int(i == 0)) for i, step in enumerate(steps)]


def _laid_out(blocks):
    """The statements in an order that only loops go back in, each with its next and its target."""
    graph = networkx.DiGraph(
        (label, to) for label, block in blocks.items() for to in (block.target, block.next) if to
    )
    graph.add_node("entry")
    graph = graph.subgraph({"entry", *networkx.descendants(graph, "entry")})
    rank = {label: index for index, label in enumerate(blocks)}
    blocks = {label: _Block(list(b.statements), b.target, b.next) for label, b in blocks.items()}

    def ordered(labels):
        parts = networkx.condensation(graph.subgraph(labels))
        members = {part: sorted(inside, key=rank.get) for part, inside in parts.nodes(data="members")}
        for part in networkx.lexicographical_topological_sort(parts, lambda part: rank[members[part][0]]):
            loop = members[part]
            if len(loop) == 1:
                yield loop[0]
                continue
            head = next(label for label in loop if label == "entry" or set(graph.pred[label]) - set(loop))
            # Every way back passes one place at the loop's end, where early lanes wait for the rest.
            end = f"end of {head}"
            for block in map(blocks.get, loop):
                block.target, block.next = (end if to == head else to for to in (block.target, block.next))
            blocks[end] = _Block([], next=head)
            yield from (head, *ordered(set(loop) - {head}), end)

    order, starts, statements, successors = list(ordered(graph)), {None: -1}, [], []
    for label in order:
        starts[label] = len(statements)
        statements += blocks[label].statements or [Statement("mov", ["_"], ["_"])]
    for label in order:
        block = blocks[label]
        successors += [(starts[label] + i, -1) for i in range(1, len(block.statements))]
        successors.append((starts[block.next], starts[block.target]))
    return statements, successors
