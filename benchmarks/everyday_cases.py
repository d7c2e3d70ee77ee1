"""Draws everyday operations at random: a formula, its dtype, and each array's shape and layout."""

import math

import numpy as np
from cases import Array, Case, Random

DTYPES = {"float32": 8, "float64": 5, "int32": 2, "int64": 2, "uint8": 1, "float16": 1}
LAYOUTS = {"C": 9, "F": 4, "permuted": 2, "padded": 2, "stepped": 2, "reversed": 1}
MOST_BYTES, MOST_PRODUCTS = 64 << 20, 1 << 30


class Draw(Random):
    def laid_out(self, shape: tuple[int, ...], dtype: str) -> Array:
        return Array(shape, dtype, self.among(LAYOUTS))

    def array(self, floats: bool = False, rank: int = 0, most: int = MOST_BYTES) -> Array:
        dtype = self.among({k: n for k, n in DTYPES.items() if not floats or "float" in k})
        count = self.between(64, most / np.dtype(dtype).itemsize)
        shares = [self.uniform(0.15, 1) for _ in range(rank or self.choice([1, 2, 2, 2, 3, 3, 4]))]
        shape = tuple(max(3, round(count ** (share / sum(shares)))) for share in shares)
        return self.laid_out(shape, dtype)

    def elementwise(self) -> Case:
        exact = ["a + b", "a * b + a", "np.where(a > b, a, b)", "np.maximum(a, b)", "a < b"]
        formula = self.choice([*exact, "a / b", "np.exp(a) * b", "np.sqrt(a + b)"])
        a = self.array(floats=formula not in exact)
        shape = self.choice([a.shape, a.shape, a.shape[-1:], (*a.shape[:-1], 1)])
        b = self.choice([Array(shape, a.dtype, a.layout), self.laid_out(shape, a.dtype)])
        return Case("elementwise", formula, formula.replace("np.", "torch."), (a, b))

    def reduction(self) -> Case:
        name = self.choice(["sum", "sum", "sum", "max", "min", "argmax", "mean", "var"])
        a = self.array(floats=name in ("mean", "var"))
        axis = self.choice([None, *range(len(a.shape)), *range(len(a.shape))])
        theirs = {"max": "amax", "min": "amin"}.get(name, name)
        options = f"dim={axis}" + ", correction=0" * (name == "var")
        return Case("reduction", f"a.{name}({axis})", f"a.{theirs}({options})", (a,))

    def scan(self) -> Case:
        a = self.array(most=MOST_BYTES // 4)
        axis = self.randrange(len(a.shape))
        if self.random() < 0.7:
            return Case("scan", f"a.cumsum({axis})", f"a.cumsum({axis})", (a,))
        return Case("scan", f"np.maximum.accumulate(a, {axis})", f"a.cummax({axis})[0]", (a,))

    def matmul(self) -> Case:
        dtype = self.among({"float32": 9, "float64": 6, "int32": 1, "int64": 1, "complex64": 1})
        most = MOST_PRODUCTS >> 4 * dtype.startswith("int")
        form = self.among({"plain": 12, "vector": 3, "row": 2, "gram": 2, "batch": 3})
        while True:
            m, k, n = (self.between(2, self.choice([2048, 2048, 100000])) for _ in range(3))
            batch = self.between(2, 2000) if form == "batch" else 1
            m, n = {"vector": (m, 1), "row": (1, n), "gram": (n, n)}.get(form, (m, n))
            if batch * m * k * n <= most and batch * max(m * k, k * n, m * n) <= MOST_BYTES / 8:
                break
        shapes = {
            "vector": [(m, k), (k,)],
            "row": [(k,), (k, n)],
            "gram": [(k, n)],
            "batch": [(batch, m, k), (batch, k, n)],
        }.get(form, [(m, k), (k, n)])
        formula = "a.T @ a" if form == "gram" else "a @ b"
        arrays = tuple(self.laid_out(shape, dtype) for shape in shapes)
        return Case("matmul", formula, formula, arrays, batch * m * k * n)

    def convolution(self) -> Case:
        dtype = self.among({"float32": 7, "float64": 1})
        while True:
            rank, taps, stride = map(self.choice, ([1, 2, 2, 2], [1, 3, 3, 5, 7], [1, 1, 2]))
            batch, ins, outs = self.between(1, 16), self.between(1, 512), self.between(4, 512)
            groups, outs = self.choice([(1, outs), (1, outs), (1, outs), (ins, ins)])
            image = (self.between(7, 224 if rank == 2 else 16000),) * rank
            pixels = batch * math.prod(image)
            products = pixels * outs * ins // groups * taps**rank // stride**rank
            if products <= MOST_PRODUCTS and pixels * max(ins, outs) <= MOST_BYTES / 8:
                break
        layout = self.choice(["C", "channels last"])
        a = Array((batch, ins, *image), dtype, layout)
        b = Array((outs, ins // groups, *[taps] * rank), dtype)
        options = [stride] * rank, [taps // 2] * rank, [1] * rank, False, [0] * rank, groups
        formula = f"aten.convolution(a, b, None, {', '.join(map(str, options))})"
        return Case("convolution", formula, formula, (a, b), products)

    def indexed(self) -> Case:
        a = self.array(rank=self.choice([1, 1, 2, 2, 3]), most=MOST_BYTES // 4)
        form = self.among({"take": 4, "along": 2, "add": 2})
        axis = 0 if form == "add" else self.randrange(len(a.shape))
        length = a.shape[axis]
        b = Array((self.between(max(2, length / 8), 2 * length),), "int64", below=length)
        if form == "take":
            return Case("gather", f"np.take(a, b, {axis})", f"a.index_select({axis}, b)", (a, b))
        if form == "along":
            b = Array(a.shape, "int64", below=length)
            return Case(
                "gather", f"np.take_along_axis(a, b, {axis})", f"a.gather({axis}, b)", (a, b)
            )
        c = self.laid_out((*b.shape, *a.shape[1:]), a.dtype)
        return Case("scatter", "at(np.add, a, b, c)", "a.index_add(0, b, c)", (a, b, c))

    def sort(self) -> Case:
        a = self.array(rank=self.choice([1, 1, 2, 2, 3]), most=MOST_BYTES // 16)
        axis, name = self.randrange(len(a.shape)), self.choice(["sort", "sort", "argsort"])
        theirs = f"a.sort({axis})[{int(name == 'argsort')}]"
        return Case("sort", f"np.{name}(a, {axis})", theirs, (a,))

    def stencil(self) -> Case:
        a = self.array(floats=True, rank=self.choice([1, 2, 2, 3]))
        axes = range(len(a.shape))
        reads = [
            "a[" + ", ".join(side if d == axis else "1:-1" for d in axes) + "]"
            for axis in axes
            for side in (":-2", "2:")
        ]
        formula = self.choice([" + ".join(reads), f"{reads[0]} - {reads[1]}"])
        return Case("stencil", formula, formula, (a,))

    def method(self) -> Case:
        """Of a ufunc, outside any compiled function."""
        a = self.array(rank=self.choice([1, 2, 2, 3]), most=MOST_BYTES // 8)
        axis, name = self.randrange(len(a.shape)), self.choice(["add", "maximum"])
        form = self.choice(["reduce", "accumulate", "at"])
        if form != "at":
            return Case("method", f"{name}.{form}(a, {axis})", "", (a,), way="method")
        b = Array((a.shape[0],), "int64", below=a.shape[0])
        return Case("method", f"at({name}, a, b, a)", "", (a, b), way="method")


KINDS = {
    "elementwise": 5,
    "reduction": 8,
    "scan": 2,
    "matmul": 6,
    "convolution": 2,
    "indexed": 3,
    "sort": 2,
    "stencil": 1,
    "method": 1,
}


def everyday_cases(seed: int, count: int) -> list[Case]:
    draws = (Draw(f"{seed} {index}") for index in range(count))
    return [getattr(draw, draw.among(KINDS))() for draw in draws]
