"""A `jit` function calls Python, and changes its objects, as it does without the decorator."""

import tracemalloc

import numpy as np
from worlds import agrees, programs, world

import opsmith as ops


@programs("""
# a flag is tested with `is`
def f(x):
    found = False
    for v in x:
        if v < 0: found = True
    return found is True

# a list is shuffled
def f(x):
    order = list(range(6)); random.shuffle(order)
    return np.tile(x, 2)[order], order

# views that a library gives
def arguments(): return (np.asfortranarray(np.arange(12.0).reshape(3, 4)),)
def f(a):
    np.asfortranarray(a)[0] = 7
    pieces = np.array_split(a, 2)
    pieces[1][0, 0] = -1
    return pieces

# a vectorized function runs as often as in Python
LOG = []
def noted(v):
    LOG.append(float(v))
    return v * 2
g = np.vectorize(noted)
def f(x): return g(x)

# an iterator in a loop
def f(x):
    sign = itertools.cycle((1, -1))
    for i in range(len(x)): x[i] *= next(sign)

# a counter with slots, and a global
@dataclasses.dataclass(slots=True)
class Tally:
    n: int = 0
TALLY, CALLS = Tally(), 0
def f(x):
    global CALLS
    CALLS += 1
    own = Tally()
    for _ in range(5):
        TALLY.n += 1; own.n += 2
    return own.n + TALLY.n + CALLS

# an error has its values
class Bad(Exception):
    def __init__(self, at, why): super().__init__(at, why); self.at = at
def f(x):
    for i in range(len(x)):
        if x[i] < 0: raise Bad(i, f"bad {x[i]:.2f} at {i}")
        x[i] = 0

# Python's float beside float32
def arguments(): return (np.zeros(1, "f4"),)
def f(x):
    b = x[0]
    if b <= 1: b = 1.0 + 1e-8
    return b - 1, (b - 1) * np.float32(2)

# a zero that no trip has replaced
SIZE = 0
def arguments(): return (np.ones(SIZE),)
def f(x):
    s = 0.0
    for v in x: s += v
    return s / len(x)
def change():
    global SIZE
    SIZE = 2 - SIZE

# a zero that no branch has replaced
SIGN = 1
def arguments(): return (np.ones(3) * SIGN,)
def f(x):
    s, n = 0, 0.0
    for i in ops.prange(len(x)):
        if x[i] > 0: s += x[i]; n += 1
    return s, s * 2, s / n
def change():
    global SIGN
    SIGN = -SIGN

# flat, in any order
def arguments(): return (np.arange(12.0).reshape(3, 4).T,)
def f(a):
    a.flat[:] += 1
    total = 0.0
    for i in range(a.size): total += i * a.flat[i]
    for v in a.flat: total += v
    return total

# a generator of an argument
def arguments(): return np.zeros(3), 5
def f(x, seed):
    rng = np.random.default_rng(seed)
    for i in range(len(x)): x[i] = rng.normal()
    return rng.integers(9, size=2)

# tuples compare, a range waits, and a dict is a table
TABLE = {0: 1.5, 1: 2.5, 2: 4.0}
def arguments(): return np.zeros(3), 2
def f(out, n):
    p, r = (n, 1), range(n - 2, n + 1)
    while p != (0, 0): p = (max(p[0] - 1, 0), 0); out[0] += 1
    for i in r: out[i] += out.dtype.type(TABLE[i])
def change(): TABLE[1] += 1

# results are structures and text
@dataclasses.dataclass
class Result:
    x: object
    note: str
def f(x): return Result(x[1:], f"{x[0]}"), {"n": len(x)}, np.float32(x[0]).view(np.uint32)

# a manager sees each way out
LOG = []
class Section:
    def __init__(self, a): self.a = a
    def __enter__(self): LOG.append("in"); self.a += 1
    def __exit__(self, *error): LOG.append("out"); self.a[:] -= 1
@contextlib.contextmanager
def shown():
    print("before"); yield; print("after")
def f(x):
    for v in x:
        with Section(x):
            if v < 0: break
    with Section(x), shown():
        return x * 2

# a member of an IntEnum depends on the data
class State(enum.IntEnum):
    GOOD = 0; BAD = 1
def f(x):
    s = State.GOOD
    for v in x:
        if v < 0: s = State.BAD
    return s, s is State.BAD, isinstance(s, State), s.value + 1

# an IntEnum is called on the data
class State(enum.IntEnum):
    GOOD = 0; BAD = 1
def f(x):
    count = 0
    for i in range(len(x)):
        count += State(int(x[i] > 0)) == State.BAD
    return count, State(int(x[0] > 0)), State(len(x) % 2)

# a list that is stored twice stays one
S = types.SimpleNamespace()
def f(x):
    own = [x[0]]
    S.a = own; S.b = own
def change(): S.a.append(1)

# a log and a cache
LOG, CACHE = [], {}
def f(x):
    for i in range(len(x)): LOG.append((i, x[i]))
    if "w" not in CACHE: CACHE["w"] = x * 2
    return CACHE["w"] + 1

# a generator, and a variable of the function round it
def pairs(x):
    for i in range(len(x) - 1): yield x[i], x[i + 1]
def f(x):
    total = 0.0
    def add(v):
        nonlocal total
        total += v
    for a, b in pairs(x): add(a * b)
    return total
""")
def test_jit_does_what_python_does(text):
    agrees(text)


def test_a_trial_is_tiny_and_zeros_stay_untouched():
    x = np.ones(30_000_000, np.uint8)
    tracemalloc.start()
    assert ops.jit(lambda x: np.median(x))(x) == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.nbytes
    marked = world("def f(n):\n z = np.zeros((n, n)); z[0, 0] = 1\n return z", ops.jit)["f"]
    assert "renew_as_zeros(frame" in marked.source(3)
    assert marked(5000).sum() == marked(3).sum() == 1
