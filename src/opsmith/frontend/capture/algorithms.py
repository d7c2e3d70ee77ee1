"""The methods of lists, dicts and sets that a procedure keeps in memory, and `heapq`'s functions.

These are traced as a user's functions are, so their branches and loops become statements.
"""

from typing import Any

import numpy as np

from opsmith.frontend.capture import entries as own

_MISSING = "missing"  # stands for an argument that was not given


def _within(at: Any, count: Any, least: int = 0) -> Any:
    """As the end of a slice."""
    return max(at + count, least) if at < 0 else min(at, count + least)


def _span(items: Any, part: slice) -> Any:
    """The positions that a slice names."""
    count, step = len(items), 1 if part.step is None else part.step
    if step > 0:
        start = 0 if part.start is None else _within(part.start, count)
        return range(start, count if part.stop is None else _within(part.stop, count), step)
    start = count - 1 if part.start is None else _within(part.start, count, -1)
    return range(start, -1 if part.stop is None else _within(part.stop, count, -1), step)


class Lists:
    def __len__(self: Any) -> Any:
        return own.size(self)

    def __getitem__(self: Any, key: Any) -> Any:
        if not isinstance(key, slice):
            return own.load(self, own.position(self, key))
        found = own.like(self)
        for k in _span(self, key):
            found.append(self[k])
        return found

    def __setitem__(self: Any, key: Any, x: Any) -> None:
        if not isinstance(key, slice):
            own.admit(self, x)
            return own.store(self, own.position(self, key), x)
        given, span = own.like(self), _span(self, key)
        given.extend(x)
        if key.step is None:
            own.splice(self, span.start, len(span), len(given))
        elif len(span) != len(given):
            raise ValueError("an extended slice is assigned a sequence of another size")
        for k in range(len(given)):
            own.store(self, span.start + k * span.step, given[k])
        return None

    def __delitem__(self: Any, key: Any) -> None:
        if not isinstance(key, slice):
            own.splice(self, own.position(self, key), 1, 0)
        elif key.step is None:
            span = _span(self, key)
            own.splice(self, span.start, len(span), 0)
        else:
            span = _span(self, key)
            for k in range(len(span)):
                own.splice(self, span.start + k * span.step - k * (span.step > 0), 1, 0)

    def __contains__(self: Any, x: Any) -> Any:
        return any(item == x for item in self)

    def __eq__(self: Any, other: Any) -> Any:
        if not isinstance(other, list) or len(self) != len(other):
            return False
        return all(self[k] == x for k, x in enumerate(other))

    def __add__(self: Any, other: Any) -> Any:
        return self.copy().__iadd__(own.as_list(other))

    def __radd__(self: Any, other: Any) -> Any:
        return own.like(self).__iadd__(own.as_list(other)).__iadd__(self)

    def __iadd__(self: Any, other: Any) -> Any:
        self.extend(other)
        return self

    def __mul__(self: Any, count: Any) -> Any:
        return self.copy().__imul__(count)

    __rmul__ = __mul__

    def __imul__(self: Any, count: Any) -> Any:
        size = len(self)
        if count <= 0:
            self.clear()
        for _ in range(count - 1):
            for k in range(size):
                self.append(self[k])
        return self

    def append(self: Any, x: Any) -> None:
        own.admit(self, x)
        own.splice(self, at := len(self), 0, 1)
        own.store(self, at, x)

    def insert(self: Any, at: Any, x: Any) -> None:
        own.admit(self, x)
        own.splice(self, at := _within(at, len(self)), 0, 1)
        own.store(self, at, x)

    def extend(self: Any, other: Any) -> None:
        if own.is_list_in_memory(other):  # which may be this one
            for k in range(len(other)):
                self.append(other[k])
        else:
            for x in other:
                self.append(x)

    def pop(self: Any, at: Any = -1) -> Any:
        x = own.load(self, at := own.position(self, at))
        own.splice(self, at, 1, 0)
        return x

    def clear(self: Any) -> None:
        own.splice(self, 0, len(self), 0)

    def copy(self: Any) -> Any:
        return own.like(self).__iadd__(self)

    def count(self: Any, x: Any) -> Any:
        return sum(1 for item in self if item == x)

    def index(self: Any, x: Any, start: Any = None, stop: Any = None) -> Any:
        for k in _span(self, slice(start, stop)):
            if self[k] == x:
                return k
        raise ValueError("the item is not in the list")

    def remove(self: Any, x: Any) -> None:
        del self[self.index(x)]

    def reverse(self: Any) -> None:
        for k in range(len(self) // 2):
            self[k], self[-1 - k] = self[-1 - k], self[k]

    def sort(self: Any, *, key: Any = None, reverse: Any = False) -> None:
        if reverse:  # before and after, which keeps equal items in order
            self.reverse()
        if key is None and own.has_plain_numbers(self):
            own.sort_numbers(self)
        else:
            items = self.copy()
            order = _merge_order(items if key is None else [key(x) for x in items])
            for k in range(len(items)):
                self[k] = items[order[k]]
        if reverse:
            self.reverse()


def _merge_order(keys: Any) -> Any:
    count, width = len(keys), 1
    order, merged = np.arange(count), np.empty(count, np.int64)
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for k in range(start, stop):
                if left == middle or (right < stop and keys[order[right]] < keys[order[left]]):
                    merged[k] = order[right]
                    right += 1
                else:
                    merged[k] = order[left]
                    left += 1
        order, merged, width = merged, order, 2 * width
    return order


def stacked(items: Any) -> Any:
    """`np.array` of a list of arrays, or of lists."""
    first = np.asarray(items[0])
    found = np.empty((len(items), *first.shape), first.dtype)
    for k in range(len(items)):
        row = np.asarray(items[k])
        if row.shape != first.shape:
            raise ValueError("the items of this list differ in shape")
        found[k] = row
    return found


def _find(table: Any, key: Any) -> Any:
    """The position of its entry, or -1."""
    key, skipped = own.as_key(table, key), np.int64(0)
    hashed = own.hash_of(key)
    while True:
        at, skipped = own.probe(table, hashed, skipped)
        if at < 0 or own.load(table, at)[0] == key:
            return at


def _put(table: Any, key: Any, value: Any) -> None:
    own.admit(table, (key := own.as_key(table, key), value))
    if (at := _find(table, key)) < 0:
        own.store(table, own.add_entry(table, own.hash_of(key)), (key, value))
    else:
        own.store(table, at, (own.load(table, at)[0], value))


class _Tables:
    def __len__(self: Any) -> Any:
        return own.live_size(self)

    def __contains__(self: Any, key: Any) -> Any:
        return bool(_find(self, key) >= 0)

    def clear(self: Any) -> None:
        own.clear_table(self)

    def copy(self: Any) -> Any:
        found = own.like(self)
        found.update(self)
        return found


class Dicts(_Tables):
    def __getitem__(self: Any, key: Any) -> Any:
        if (at := _find(self, key)) < 0:
            raise KeyError(key)
        return own.load(self, at)[1]

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        _put(self, key, value)

    def __delitem__(self: Any, key: Any) -> None:
        self.pop(key)

    def get(self: Any, key: Any, default: Any = None) -> Any:
        at = _find(self, key)
        return default if at < 0 else own.load(self, at)[1]

    def setdefault(self: Any, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self: Any, key: Any, default: Any = _MISSING) -> Any:
        if (at := _find(self, key)) < 0:
            if default is _MISSING:
                raise KeyError(key)
            return default
        value = own.load(self, at)[1]
        own.remove_entry(self, at)
        return value

    def update(self: Any, other: Any) -> None:
        for key, value in other.items() if isinstance(other, dict) else other:
            self[key] = value

    def keys(self: Any) -> Any:
        return own.view(self, 0)

    def values(self: Any) -> Any:
        return own.view(self, 1)

    def items(self: Any) -> Any:
        return own.view(self, None)


class Sets(_Tables):
    def add(self: Any, key: Any) -> None:
        _put(self, key, None)

    def discard(self: Any, key: Any) -> None:
        if (at := _find(self, key)) >= 0:
            own.remove_entry(self, at)

    def remove(self: Any, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self.discard(key)

    def update(self: Any, other: Any) -> None:
        for key in own.in_any_order(other):
            self.add(key)

    def union(self: Any, other: Any) -> Any:
        return self.copy().__ior__(other)

    def difference(self: Any, other: Any) -> Any:
        return self.copy().__isub__(other)

    def intersection(self: Any, other: Any) -> Any:
        return self.difference(self.difference(other))

    def issubset(self: Any, other: Any) -> Any:
        return all(key in other for key in own.in_any_order(self))

    def __ior__(self: Any, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __isub__(self: Any, other: Any) -> Any:  # type: ignore[misc]
        for key in list(own.in_any_order(other)):  # which may be this one
            self.discard(key)
        return self

    def __iand__(self: Any, other: Any) -> Any:  # type: ignore[misc]
        return self.__isub__(self.difference(other))

    def __eq__(self: Any, other: Any) -> Any:
        return (
            isinstance(other, set | frozenset) and len(self) == len(other) and self.issubset(other)
        )

    __or__, __sub__, __and__, __le__ = union, difference, intersection, issubset


# Each of these moves the items as `heapq`'s does, so the list is the same afterwards.


def _rise(heap: Any, top: Any, at: Any, x: Any) -> None:
    while at > top:
        parent = (at - 1) >> 1
        above = heap[parent]
        if not x < above:
            break
        heap[at], at = above, parent
    heap[at] = x


def _sink(heap: Any, top: Any, x: Any) -> None:
    """Moves the lesser children up from there to a leaf, and then lets `x` rise from that."""
    count, at = len(heap), top
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count and not heap[child] < heap[child + 1]:
            child += 1
        heap[at], at = heap[child], child
    _rise(heap, top, at, x)


def heappush(heap: Any, x: Any) -> None:
    heap.append(x)
    _rise(heap, 0, len(heap) - 1, heap[-1])


def heapreplace(heap: Any, x: Any) -> Any:
    least = heap[0]
    _sink(heap, 0, x)
    return least


def heappop(heap: Any) -> Any:
    last = heap.pop()
    return heapreplace(heap, last) if heap else last


def heappushpop(heap: Any, x: Any) -> Any:
    return heapreplace(heap, x) if heap and heap[0] < x else x


def heapify(heap: Any) -> None:
    for k in reversed(range(len(heap) // 2)):
        _sink(heap, k, heap[k])


def bisect_left(items: Any, x: Any) -> Any:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if items[middle] < x else (low, middle)
    return low


def bisect_right(items: Any, x: Any) -> Any:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if x < items[middle] else (middle + 1, high)
    return low


def insort_left(items: Any, x: Any) -> None:
    items.insert(bisect_left(items, x), x)


def insort_right(items: Any, x: Any) -> None:
    items.insert(bisect_right(items, x), x)


def handed(container: Any) -> Any:
    """Python's own list of its items or entries, which is filled one by one."""
    found = own.python_list()
    for k in range(own.compact_size(container)):
        own.hand_to(found, own.load(container, k))
    return found
