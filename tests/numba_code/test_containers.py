"""Lists, dicts and sets that change as a function runs, against Python and against Numba."""

import bisect
import collections
import gc
import heapq
import sys

import numpy as np
import pytest

import opsmith as ops
import opsmith.numba as numba
from opsmith.numba import typed

Edge = collections.namedtuple("Edge", "weight end")


def lists(x, k):
    kept, window = [], [0] * k
    for v in x:
        if v % 3:
            kept.append(int(v))
        elif kept and v % 2:
            kept.insert(-2, kept.pop(0) + kept.pop() if len(kept) > 1 else 7)
        window[v % k] += 1
    more = kept[1:-1] + kept[::-2] + [k]
    more.reverse()
    del more[1:3]
    more[:1] = window
    flags = 5 in kept, kept == more, kept.count(4), more.index(k) if k in more else -1
    return kept, more, sorted(more, reverse=True), flags, np.array(window) * 2


def breadth_first(x, k):
    neighbours = [[int(v) for v in x[i : i + k] if v < len(x)] for i in range(len(x))]
    queue, seen = [0] * min(len(x), 1), {0}
    for at in queue:
        for other in neighbours[at]:
            if other not in seen:
                seen.add(other)
                queue.append(other)
    return queue, sorted(seen), seen, neighbours


def tables(x, k):
    counts, groups = {}, {}
    for i, v in enumerate(x):
        counts[v % 7, v / 2 > k] = counts.get((v % 7, v / 2 > k), 0) + 1
        if v % k not in groups:
            groups[v % k] = [i]
        else:
            groups[v % k].append(i)
        if i % 5 == 4 and (v % 7, True) in counts:
            del counts[v % 7, True]
    sizes = {key: len(own) for key, own in groups.items()}
    return counts, groups, sizes, sum(sizes.values()), list(counts)


def heaps(x, k):
    heap, order, ranked = [Edge(-1.0, 0)], [], [0]
    for i, v in enumerate(x):
        heapq.heappush(heap, Edge(float(v % 5), i))
        if len(heap) > k:
            order.append(heapq.heappop(heap).end)
        bisect.insort(ranked, int(v))
    heapq.heapify(order)
    return heap, order, ranked, sorted(heap, key=lambda edge: -edge.weight)


def arrays(x, k):
    rows, own = [], x * 2
    for i in range(len(x) - k):
        rows.append(x[i : i + k] + i if i % 2 else own[i : i + k])
    for row in rows:
        row[0] += 1
    return rows, own


def swapped(x, k):
    now, then = [1], [2]
    for v in x:
        now, then = then, now if v % 4 else [int(v)]
        now.append(then[-1] + k)
    return now, then


def optional(x, k):
    best, span = None, range(0)
    for i, v in enumerate(x):
        if v % k == 0 and (best is None or v > best):
            best, span = v, range(i, len(x), k)
    return best, len(span), [i for i in span]


def mixed(x, k):
    totals = [0]
    for v in x:
        totals.append(totals[-1] + v / k)
    return totals, {v for v in x if v % 2} - {1, 3}


def described(thing, is_exact):
    if isinstance(thing, dict):
        return "dict", described(list(thing.items()), is_exact)
    if isinstance(thing, set):
        return "set", described(sorted(thing), is_exact)
    if isinstance(thing, list | tuple):
        return type(thing), [described(x, is_exact) for x in thing]
    return type(thing) if is_exact else None, np.asarray(thing).tolist()


@pytest.mark.parametrize("decorate", [ops.jit, pytest.param(numba.njit, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "function", [lists, breadth_first, tables, heaps, arrays, swapped, optional, mixed]
)
def test_they_are_as_in_python(function, decorate):
    compiled, rng, is_exact = decorate(function), np.random.default_rng(0), decorate is ops.jit
    for size, k in (300, 4), (0, 3), (41, 2), (2000, 9):
        x = rng.integers(0, size + 1, size)
        assert described(compiled(x, k), is_exact) == described(function(x, k), is_exact)


def test_errors():
    @ops.jit
    def function(x, which):
        items, table = [], {}
        for v in x:
            items.append(v)
            table[v] = 1
        if which == 0:
            return items[len(x)]
        if which == 1:
            return table[x[0] - 1]
        for key in table:
            table[key + 100] = 2
        return None

    for which, (kind, text) in enumerate(
        ((IndexError, "range"), (KeyError, "-1"), (RuntimeError, "size"))
    ):
        with pytest.raises(kind, match=text):
            function(np.arange(50), which)


def test_what_no_memory_can_hold_is_unrolled_or_refused():
    def function(x):
        shapes = []
        for i in range(len(x)):
            shapes.append(x[: i + 1] if i % 2 else x[i])
        return shapes

    assert described(ops.jit(function)(np.arange(3)), True) == described(
        function(np.arange(3)), True
    )
    with pytest.raises(ops.OpsmithError, match=r"test_containers.py:\d+"):
        ops.jit(function)(np.arange(300))


def test_the_order_of_a_set_is_refused():
    @numba.njit
    def function(x):
        return [v for v in set(x)]

    with pytest.raises(ops.OpsmithError, match=r"test_containers.py:\d+.*sorted"):
        function(np.arange(300))


def test_typed_containers_cast_and_are_updated():
    @numba.njit
    def function(rows, table, plain):
        made = typed.List.empty_list(numba.int8)
        for row in rows:
            row[0] = -1
            table[len(row)] = row.sum()
            made.append(100 * len(row))
            plain.append((len(row), 2))
        rows.pop(0)
        return made

    first, table = np.ones(2), typed.Dict.empty(numba.int32, numba.float32)
    rows, plain = typed.List([first, np.full(3, 0.1)]), [(1, 1.5)]
    made = function(rows, table, plain)
    assert made == [-56, 44] and numba.typeof(made) == numba.types.ListType(numba.int8)
    assert first[0] == -1 and len(rows) == 1 and plain == [(1, 1.5), (2, 2.0), (3, 2.0)]
    assert table == {2: 0, 3: np.float32(-0.8)}
    made.append(257.5)
    assert numba.njit(lambda items: items[-1])(made) == 1


def test_a_container_lets_go_of_its_arrays():
    @numba.njit
    def function(rows):
        table = {}
        for i, row in enumerate(rows):
            table[i % 3] = [row, row]
        return table[len(rows)][0]

    rows = [np.zeros(3) for _ in range(20)]
    counts = list(map(sys.getrefcount, rows))
    with pytest.raises(KeyError):
        function(rows)
    gc.collect()
    assert list(map(sys.getrefcount, rows)) == counts


def test_an_error_keeps_the_changes_so_far():
    @numba.njit
    def function(items, table, x, k):
        for i in range(k):
            items.append(x[i])
            table[i] = [i, table[i - 1][0]] if i else [0]
            if x[i] < 0:
                raise ValueError(x[i])
        return len(items)

    for x, k, error in ([1, 2, 3], 5, IndexError), ([1, -2, 3], 3, ValueError):
        items, table = [0], typed.Dict({7: typed.List([7])})
        with pytest.raises(error):
            function(items, table, np.array(x), k)
        count = 3 if error is IndexError else 2
        assert items == [0, *x[:count]] and list(table) == [7, *range(count)]
    assert function(items, table, np.array(x), 1) == 4 and items[-1] == 1

    @numba.njit
    def always(items):
        items.pop()
        raise KeyError

    with pytest.raises(KeyError):
        always(items)
    assert items == [0, 1, -2]


def test_an_array_of_an_empty_list_is_float64():
    def function(x):
        found = [i for i in range(len(x)) if x[i]]
        return np.array(found), np.array(found, np.int32), np.asarray([(i, i) for i in found])

    compiled = ops.jit(function)
    for x in np.ones(200), np.zeros(200):
        for ours, theirs in zip(compiled(x), function(x), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
