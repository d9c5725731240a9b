"""Random kernels on floats, with reductions, branches, scans and any store."""

import random

import yaml

from opforge.ir.kernel_interpreter import Array
from support.random_writer import RandomWriter

# The seeds of those that are part of the derived library.
COMPILED_KERNELS = (1, 5)

SIGNATURE = "(Tensor x, Tensor w, Tensor s, Tensor ids, int n) -> (Tensor a, Tensor b)"
DECLARATIONS = ["x: T[N, M]", "w: T[M]", "s: T[()]", "ids: i64[N]"]


def random_arguments(draw):
    rows, columns = draw.choice([(2, 3), (3, 2), (3, 3), (1, 2)])

    def floats(*shape):
        return Array.of(shape, (draw.uniform(-1, 1) for _ in range(Array(shape).size)))

    ids = Array.of([rows], draw.choices(range(columns), k=rows))
    return [floats(rows, columns), floats(columns), floats(), ids, draw.randint(0, 3)]


def random_body(seed):
    return _Writer(random.Random(seed)).body()


def random_kernel(seed):
    return "library: lib\n" + ops_yaml([seed])


def ops_yaml(seeds=COMPILED_KERNELS):
    ops = [
        {
            "func": f"random_{s}{SIGNATURE}",
            "types": {"T": "f64"},
            "kernel": random_body(s),
        }
        for s in seeds
    ]
    return yaml.dump({"ops": ops})


class _Writer(RandomWriter):
    """`indices` maps each loop's name to the size that it stays below."""

    def __init__(self, draw):
        super().__init__(draw)
        self.shapes = {"x": "NM", "w": "M", "s": ""}

    def body(self):
        lines, names = [*DECLARATIONS], []
        for name in self.pick("ab", "ab", "tab"):
            if self.chance(0.2):
                lines += self.assignment({}, names)
            shape = self.pick("NM", "NM", "M", "N")
            alike = [other for other, own in self.shapes.items() if own == shape]
            start = self.pick(
                "", "", " = 0", " = 1", " = s[()]", *(f" = {t}" for t in alike)
            )
            lines.append(f"{name}: T[{', '.join(shape)}]{start}")
            if not start:
                lines += self.fill(name, shape, names, updates=False)
            if start or self.chance(0.3):
                lines += self.pick(self.fill, self.scatter)(name, shape, names)
            self.shapes[name] = shape
        return "\n".join(lines)

    def fill(self, name, shape, names, updates=True):
        """A point for each row, and a grid or a scan along it."""
        indices, names = {self.fresh("i"): size for size in shape}, list(names)
        *outer, last = indices
        row = {index: indices[index] for index in outer}
        lines = self.assignment(row, names) if self.chance(0.5) else []
        cell, inner, head = f"{name}[{', '.join(indices)}]", [], "grid"
        if self.chance(0.35):
            lines.append(f"{(carried := self.fresh('c'))} = {self.value(row, names)}")
            names.append(carried)
            inner.append(
                f"{carried} = sin({carried}) * {self.value(indices, names, 1)}"
            )
            head = "range"
            if updates and self.chance(0.4):
                inner += [f"if {self.condition(indices, names)}:", "  break"]
            if updates and self.chance(0.4):
                names.append(f"{name}[{', '.join([*outer, '0'])}]")
        names += [cell] * 3 if updates else []
        value = self.value(indices, names)
        store = (
            self.update(cell, value)
            if updates and self.chance(0.5)
            else f"{cell} = {value}"
        )
        inner += self.maybe(indices, names, store) if updates else [store]
        lines += [f"for {last} in {head}({shape[-1]}):", *_indented(inner)]
        for index in outer:
            lines = [f"for {index} in grid({indices[index]}):", *_indented(lines)]
        if updates and self.chance(0.15):
            lines = [f"for {self.fresh('p')} in range(n):", *_indented(lines)]
        return lines

    def scatter(self, name, shape, names):
        indices = {self.fresh("i"): size for size in "NM"}
        cell, value = self.cell(name, shape, indices), self.value(indices, names)
        store = self.maybe(indices, names, self.update(cell, value))
        return [f"for {', '.join(indices)} in grid(N, M):", *_indented(store)]

    def update(self, cell, value):
        return self.pick(
            *(f"{cell} += {value}", f"{cell} -= {value}", f"{cell} *= {value}"),
            *(f"{cell} = max({cell}, {value})", f"{cell} = min({cell}, {value})"),
        )

    def maybe(self, indices, names, line):
        if self.chance(0.7):
            return [line]
        return [f"if {self.condition(indices, names)}:", f"  {line}"]

    def assignment(self, indices, names):
        name, value = self.fresh("v"), self.reduction(indices, names, 0)
        lines = [f"{name} = {value}"]
        if self.chance(0.4):
            over, size = self.range(indices)
            inner = indices | {(index := self.fresh("k")): size}
            term = self.value(inner, [*names, name], 1)
            step = self.pick(f"{name} += {term}", f"{name} = tanh({name}) * {term}")
            lines += [
                f"for {index} in {over}:",
                *_indented(self.maybe(inner, names, step)),
            ]
        names.append(name)
        return lines

    def range(self, indices):
        size = self.pick("N", "M", "M")
        others = [f"range({i} + 1)" for i, own in indices.items() if own == size]
        others += [
            f"range(ids[{i}])" for i, own in indices.items() if own + size == "NM"
        ]
        return (
            self.pick(*[f"range({size})"] * 3, f"range({size} - 1, -1, -1)", *others),
            size,
        )

    def cell(self, name, shape, indices):
        def subscript(size):
            fitting = [i for i, own in indices.items() if own == size]
            if fitting and self.chance(0.7):
                return self.pick(*fitting)
            picked = [f"ids[{i}]" for i, own in indices.items() if own + size == "NM"]
            moved = (f"({i} + n) % {size}" for i in indices)
            return self.pick(
                "0", *picked, *moved, *(f"max({i} - 1, 0)" for i in fitting)
            )

        return f"{name}[{', '.join(map(subscript, shape)) or '()'}]"

    def condition(self, indices, names):
        if indices and self.chance(0.4):
            return f"{self.pick(*indices)} {self.pick('<', '!=')} n"
        return f"{self.value(indices, names, 2)} > 0.1"

    def reduction(self, indices, names, depth):
        inner, clauses = dict(indices), ""
        for _ in range(self.pick(1, 1, 1, 2)):
            over, size = self.range(inner)
            inner[index := self.fresh("r")] = size
            clauses += f" for {index} in {over}"
        if self.chance(0.25):
            clauses += f" if {self.condition(inner, names)}"
        terms = f"({self.value(inner, names, depth + 1)}{clauses})"
        return self.pick(
            *(f"sum{terms}", f"sum{terms}", f"prod{terms}"),
            *(f"max({terms}, default=0.5)", f"min({terms}, default=s[()])"),
        )

    def value(self, indices, names, depth=0):
        roll = self.draw.random() * (1 if depth < 2 else 0.3)
        if roll < 0.3:
            if names and self.chance(0.4):
                return self.pick(*names)
            name = self.pick(*self.shapes, "x")
            return self.cell(name, self.shapes[name], indices)
        if roll < 0.38:
            return self.reduction(indices, names, depth)
        a, b = (self.value(indices, names, depth + 1) for _ in range(2))
        return self.pick(
            *(
                f"({a} + {b})",
                f"({a} * {b})",
                f"({a} * {b})",
                f"({a} / (2 + cos({b})))",
            ),
            *(f"tanh({a})", f"max({a}, {b})", f"abs({a})"),
            f"({a} if {self.condition(indices, names)} else {b})",
        )


def _indented(lines):
    return [f"  {line}" for line in lines]
