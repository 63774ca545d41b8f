"""The numbers that Python and C++ share. csrc/core/program.h says what each means."""

from enum import IntEnum, auto


class Relation(IntEnum):
    MERGE = 0
    ALWAYS = auto()
    BAND = auto()
    SINKS = auto()
    SAME_CHUNK = auto()
    UP_TO_CHUNK = auto()
    SAME_RESIDUE = auto()
    SAME_GROUP = auto()
    KEY_WITHIN = auto()
    KEY_BELOW = auto()
    KEY_FLAG = auto()
    QUERY_FLAG = auto()
    SAME_SEGMENT = auto()
    ANCESTOR = auto()
    RANGES = auto()
    SELECTION = auto()
    TABLE = auto()


class Join(IntEnum):
    PUSH = 0
    AND = auto()
    OR = auto()


class Reads(IntEnum):
    POSITION = 0
    INDEX = auto()
    AT_POSITION = auto()
    AT_INDEX = auto()


class Placing(IntEnum):
    COUNTED = 0
    SHIFTED = auto()
    LISTED = auto()


class TileState(IntEnum):
    """Bit 0 says that a tile holds a seen cell, and bit 1 that it holds a hidden one."""

    FULL = 1
    EMPTY = 2
    PARTIAL = 3


# Ops take plain ints.
PUSH, AND, OR = map(int, Join)
COUNTED, SHIFTED, LISTED = map(int, Placing)
FULL, EMPTY, PARTIAL = map(int, TileState)
