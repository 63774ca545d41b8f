"""Seeded random mask_mods, as source text so that a failure can be read."""

import torch

BATCH, HEADS, LONGEST = 2, 3, 40
INTEGERS = {"i64": torch.int64, "i32": torch.int32, "i16": torch.int16, "i8": torch.int8, "u8": torch.uint8}
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]


def tables(rng):
    """Small values, and in `wild_*` the ends of each dtype."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def random(high, *shape):
        return torch.randint(high, shape, generator=generator)

    scope = {"torch": torch}
    for name, dtype in INTEGERS.items():
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        scope[name] = random(9, LONGEST).to(dtype)
        scope[f"wild_{name}"] = torch.tensor(
            [low, low + 1, high, high - 1, high // 2 + 1, 0, 1, 3], dtype=dtype
        )[random(8, LONGEST)]
        scope[f"one_{name}"] = torch.tensor(rng.choice([0, 3, high]), dtype=dtype)
    scope["real"] = torch.tensor([0.1, 2.0, 3.5, torch.nan, torch.inf, 2.0**24])[random(6, LONGEST)]
    scope |= {
        "ids": random(4, BATCH, LONGEST).sort().values,
        "widths": random(9, HEADS),
        "flags": random(2, LONGEST) > 0,
    }
    scope |= {"grid": random(3, HEADS, LONGEST, LONGEST), "top": random(LONGEST, BATCH, LONGEST, 3) - 1}
    scope["seen"] = scope["grid"] > 0
    return scope


class Writer:
    def __init__(self, rng):
        self.rng, self.wildness = rng, rng.choice([0, 0.1, 0.5])

    def one_of(self, *choices):
        return self.rng.choice(choices)()

    def number(self):
        if self.rng.random() < self.wildness / 2:
            return str(
                self.rng.choice(
                    [
                        2**31,
                        -(2**31),
                        2**62,
                        2**63 - 1,
                        127,
                        200,
                        -129,
                        2.5,
                        3.0,
                        "torch.inf",
                        f"one_{self.kind()}",
                    ]
                )
            )
        return f"({self.rng.randint(-3, 9)})"

    def kind(self):
        return self.rng.choice(list(INTEGERS))

    def index(self, x):
        return self.rng.choice([x, x, x, f"{x} // 3", f"{x} - 5", f"({x} * 7) % 11", f"-1 - {x}"])

    def side(self, x, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.35:
            if rng.random() < self.wildness:
                return f"{rng.choice([f'wild_{self.kind()}'] * 5 + ['real'])}[{self.index(x)}]"
            return rng.choice(
                [x] * 6 + [f"{self.kind()}[{self.index(x)}]", f"ids[b, {x}]", f"ids[b][{x}]", f"{x}.int()"]
            )
        inner, other = self.side(x, depth - 1), self.side(x, depth - 1)
        return self.one_of(
            lambda: f"({inner} {rng.choice('+-*')} {rng.choice([self.number(), other, 'widths[h]'])})",
            lambda: f"({self.number()} - {inner})",
            lambda: f"({inner} {rng.choice(['//', '%'])} {rng.choice([1, 2, 3, 8, -3])})",
            lambda: rng.choice(
                [f"(-{inner})", f"{inner}.abs()", f"{inner}.clamp(2, 20)", f"{inner}.clamp(min=3)"]
            ),
            lambda: f"torch.where({x} > 7, {inner}, {other})",
            lambda: rng.choice(
                [
                    f"torch.maximum({inner}, {other})",
                    f"({inner}.long() >> 1 & 5)",
                    f"torch.stack([{x}, {x} * 2]).sum()",
                ]
            ),
        )

    def mixed(self, depth=2):
        rng = self.rng
        first, second = rng.sample("qk", 2)
        if depth == 0 or rng.random() < 0.4:
            return f"({self.side(first)} {rng.choice('-----++*')} {self.side(second)})"
        inner, terms = self.mixed(depth - 1), [self.number(), self.side(first, 1), self.mixed(0)]
        return self.one_of(
            lambda: rng.choice([f"{inner}.abs()", f"abs({inner})", f"(-{inner})"]),
            lambda: f"({inner} % {rng.choice([1, 2, 3, 5, 8, -4])})",
            lambda: f"({inner} {rng.choice('+-*')} {rng.choice(terms)})",
            lambda: f"({rng.choice([self.number(), self.side(first, 1)])} {rng.choice('+-')} {inner})",
            lambda: rng.choice([inner, inner, f"({inner} // 2)", f"{inner}.long()"]),
        )

    def test(self):
        rng, compare = self.rng, self.rng.choice(COMPARISONS)
        first, second = rng.sample("qk", 2)
        bound = rng.choice([self.number()] * 4 + [self.side(first, 1), "widths[h]", self.mixed(0)])
        row, column = self.index(first), self.index(second)
        return self.one_of(
            *[lambda: f"({self.side(first)} {compare} {self.side(second)})"] * 2,
            *[lambda: f"({self.mixed()} {compare} {bound})"] * 4,
            lambda: f"({bound} {compare} {self.mixed()})",
            lambda: rng.choice(
                [f"({self.side(first)} {compare} {self.number()})", f"flags[{row}]", "(h == 1)", "(b > 0)"]
            ),
            lambda: rng.choice(
                [
                    f"seen[h, {row}, {column}]",
                    f"seen[0][{row}][{column}]",
                    f"(grid[h][{row}, {column}] {compare} 1)",
                    "flags[q - k]",
                ]
            ),
            lambda: rng.choice(
                [
                    f"(top[b, {row}] == {self.side(second, 1)}).any()",
                    "(top[b][q] == k.unsqueeze(-1)).any(dim=-1)",
                ]
            ),
        )

    def truth(self, depth):
        rng = self.rng
        if depth == 0 or rng.random() < 0.25:
            return self.test()
        one, other = self.truth(depth - 1), self.truth(depth - 1)
        return self.one_of(
            *[lambda: f"({one} {rng.choice(['&', '&', '|', '|', '^', '==', '!=', '*', '>'])} {other})"] * 4,
            lambda: rng.choice(
                [
                    f"(~{one})",
                    f"torch.logical_not({one})",
                    f"({one} & True)",
                    f"torch.logical_or({one}, {other})",
                ]
            ),
            lambda: f"torch.where({self.test()}, {one}, {other})",
        )

    def program(self):
        lines = [f"seen_so_far = {self.truth(self.rng.randint(0, 2))}"]
        if self.rng.random() < 0.2:
            change = self.rng.choice([f"&= {self.test()}", f"|= {self.test()}"])
            lines = [
                "x = q + 0",
                "gap = x - k",
                "y = x",
                "x += 2",
                *lines,
                "seen_so_far = seen_so_far & (gap < 9) & (y >= k) & (b + h >= 0)",
                f"seen_so_far {change}",
            ]
        elif self.rng.random() < 0.15:
            alias = self.rng.choice(
                ["x", "x.long()", "x.view(())", "x[...]", "x[None][0]", "+x", "x + 0", "x.abs()"]
            )
            write = self.rng.choice(
                [
                    *("y += 2", "y //= 3", "y *= 2", "y %= 5", "y.sub_(4)", "torch.ops.aten.neg_(y)"),
                    *("torch.nn.functional.relu(y, inplace=True)", "torch.ops.aten.add_.Scalar(y, 3)"),
                ]
            )
            start = self.rng.choice(["q - 7", "q - k", "i64[k]"])
            lines = [
                f"x = {start}",
                f"y = {alias}",
                write,
                *lines,
                "seen_so_far = seen_so_far ^ (x > 3) ^ (y > 5)",
            ]
        return "def function(b, h, q, k):\n" + "".join(
            f"    {line}\n" for line in [*lines, "return seen_so_far"]
        )


def random_program(rng):
    source, scope = Writer(rng).program(), tables(rng)
    exec(source, scope)
    return scope["function"], source
