"""Structured arrays, dates and durations under `jit`, against NumPy itself."""

import copy
import itertools
import operator
import warnings

import numpy as np
import pytest

import opsmith as ops
import opsmith.numba as numba
from opsmith.errors import PerformanceWarning

ROW = np.dtype([("id", "i2"), ("price", "f8"), ("ok", "?"), ("at", "M8[s]"), ("xy", "f4", (2,))])
PAIR = np.dtype([("key", "i8"), ("size", "f4")], align=True)
NESTED = np.dtype([("name", "U3"), ("pair", PAIR)])
DAY, NAT = np.timedelta64(1, "D"), np.datetime64("NaT", "s")


def rows(count):
    a, rng = np.zeros(count, ROW), np.random.default_rng(count)
    a["id"], a["price"] = rng.integers(0, 9, count), rng.random(count)
    a["ok"], a["xy"] = a["id"] > 3, rng.random((count, 2))
    a["at"] = rng.integers(-(10**7), 10**7, count)
    return a


def dates(count):
    found = rows(count)["at"].copy()
    found[2::5] = NAT
    return found


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif hasattr(theirs, "dtype"):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.names:
            for name in theirs.dtype.names:
                assert_same(ours[name], theirs[name])
        elif theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, 1e-6)
        else:
            np.testing.assert_array_equal(ours, theirs)
    else:
        assert ours == theirs


def check(function, *calls):
    """No loop may call Python."""
    compiled = ops.jit(function)
    for given in calls:
        ours, theirs = copy.deepcopy(given), copy.deepcopy(given)
        with warnings.catch_warnings(action="error", category=PerformanceWarning):
            found = compiled(*ours)
        with np.errstate(all="ignore"):
            assert_same((found, *ours), (function(*theirs), *theirs))


def totals(a):
    total = 0.0
    for k in range(len(a)):
        if a[k]["ok"]:
            total += a["price"][k] * a[k]["xy"][1]
    return total, a.shape, a["id"].sum()


def writes(a):
    for row in a[1:]:
        row["price"] += row["id"]
        row["xy"][0] = -1
        row["at"] += DAY
    a["id"] = 7
    a[0] = 1, 2.5, True, NAT, 3
    return a


def sorts(a):
    for k in range(1, len(a)):
        held, at = a[k].copy(), k
        while at and a[at - 1]["price"] > held["price"]:
            a[at] = a[at - 1]
            at -= 1
        a[at] = held


def fills(a):
    found, count = np.zeros(len(a), PAIR), 0
    for k, row in enumerate(a):
        if row["price"] > 0.3:
            found[count]["key"] = k
            found["size"][count] = row[1]
            count += 1
    return found[:count]


def picks(a):
    best = a[0]
    for row in a:
        if row["price"] > best["price"]:
            best = row
    best["id"] = -1
    return best, a[a["ok"]], a[np.argsort(a["price"])][::-1], a[["id", "at"]]


def with_python(a):
    b = np.sort(a, order="price")
    b["id"] += 1
    a.reshape(1, -1)[0, 0]["id"] = 99
    return np.concatenate((a, b)), np.empty_like(a).shape, a == b, a.dtype


def nests(a):
    found = np.zeros((len(a), 2), NESTED)
    for k in range(len(a)):
        found[k, 1]["pair"] = a[k]["id"], a[k]["price"]
        found[k, 0] = found[k, 1]
    return found


@pytest.mark.parametrize("function", [totals, writes, sorts, fills, picks, with_python, nests])
def test_records(function):
    check(function, (rows(9),), (rows(40),), (rows(5),))


def test_a_record_and_a_strided_array_are_views():
    @ops.jit
    def change(row, a):
        row["price"] = a[1]["price"] = 5.0
        return a

    a = rows(6)
    assert change(a[0], view := a[::-2]) is view
    assert (a["price"] == 5).tolist() == [True, False, False, True, False, False]


def test_fields_are_attributes_where_they_would_be():
    def body(a):
        a[0].price = a.price[1] + a[2].id

    check(body, (rows(4).view(np.recarray),))
    with pytest.raises(AttributeError):
        ops.jit(body)(rows(4))
    numba.njit(body)(a := rows(4))
    assert a["price"][0] == a["price"][1] + a["id"][2]


def test_another_dtype_is_traced_again():
    other = np.ones(3, [("price", "f4"), ("id", "i8")])
    check(lambda a: a["price"] * a["id"], (rows(3),), (other,), (rows(3),))
    with pytest.raises(ValueError, match="no field"):
        ops.jit(lambda a: a["cost"])(other)


def gaps(t, limit):
    longest, last, count = np.timedelta64(0, "s"), NAT, 0
    for now in t:
        if not np.isnat(now):
            count += now - last > limit
            longest, last = max(longest, now - last), now
    return longest, last, count


def buckets(t, limit):
    found, days = np.zeros(len(t), "M8[ms]"), np.zeros(len(t))
    for k in range(len(t)):
        found[k] = t[k].astype("M8[D]") + 2 * limit
        days[k] = (t[k] - t[0]) / DAY + (t[k] - t[0]) // limit
    return found, days, t.view(np.int64), t.astype(np.int64).view("m8[h]")


def whole_arrays(t, limit):
    t[:2] += limit
    months = t.astype("M8[M]")
    return np.diff(t), np.sort(t), t[~np.isnat(t)].max(), months, np.where(t > t[0], t, NAT)


@pytest.mark.parametrize("function", [gaps, buckets, whole_arrays])
def test_dates(function):
    hours = np.timedelta64(30, "h")
    check(function, (dates(9), hours), (dates(30), 40 * hours), (dates(4), DAY))


@pytest.mark.parametrize("name", "add sub truediv floordiv mod lt ge eq ne".split())
def test_arithmetic_is_numpys(name):
    function, ticks = getattr(operator, name), np.array([-7, 0, 3, 90, np.iinfo(np.int64).min])
    compiled = ops.jit(lambda a, b: function(a, b))
    for first, second in itertools.product(("M8[m]", "m8[2h]"), ("m8[s]", "M8[D]", "m8[M]")):
        a, b = ticks.view(first)[:, None], ticks.view(second)
        try:
            with np.errstate(all="ignore"):
                wanted = function(a, b)
        except TypeError:
            with pytest.raises(TypeError):
                compiled(a, b)
        else:
            with np.errstate(all="ignore"):
                assert_same(compiled(a, b), wanted)


def in_a_list(a):
    chosen, stamps = [], []
    for row in a:
        if row["ok"]:
            chosen.append(row)
            stamps.append(row["at"])
    for row in chosen:
        row["id"] = 0
    first, *_, last = a[0]
    return len(chosen), chosen[-1], stamps[0], first, last, stamps[0] in a["at"]


def in_order(a):
    b = np.zeros(100000 * len(a), PAIR)
    for k in ops.prange(1, len(b)):
        b[k]["key"] = b[k - 1]["key"] + 1
    return b


@pytest.mark.parametrize("function", [in_a_list, in_order])
def test_a_record_stays_a_view(function):
    check(function, (rows(9),), (rows(14),))


def test_signatures_name_records_and_times():
    own = numba.from_dtype(ROW)

    @numba.njit(numba.types.NPTimedelta("s")(own[:], numba.types.NPDatetime("s")))
    def since(a, start):
        return a[-1].at - start

    a = rows(3)
    assert since(a, a["at"][0]) == a["at"][2] - a["at"][0]
    with pytest.raises(ops.OpsmithError, match="no signature"):
        since(np.zeros(3, PAIR), NAT)


def scales(t, limit):
    spans, found = t - t[0], np.zeros((len(t), 7), "m8[s]")
    for k, span in enumerate(spans):
        scaled = span * 1.5, span / (k - 3), span // (3 - k), span / (k * 0.5), 2 * span
        for column, own in enumerate((*scaled, DAY * k + DAY / 2, np.int64(span))):
            found[k, column] = own
    return found


def looks_up(t, limit):
    ordered, counts, best, total = np.sort(t), {}, None, 0
    for now in t:
        total += np.searchsorted(ordered, now, "right")
        if not np.isnat(now):
            day = now.astype("M8[W]")
            counts[day] = counts.get(day, 0) + 1
        if now - t[0] > 100 * limit:
            best = now
    return total, len(counts), best


@pytest.mark.parametrize("function", [scales, looks_up])
def test_times_in_a_loop_need_no_python(function):
    check(function, (dates(9), DAY), (dates(30), DAY), (dates(9), 1000 * DAY))


def test_numbas_ways_with_records():
    @numba.njit
    def scaled(a):
        if not len(a):
            return a
        for row in a:
            for name in numba.literal_unroll(("id", "price")):
                row[name] = row[name] * 20000

    a = rows(5)
    wanted = (a["id"].astype(int) * 20000).astype("i2")
    assert scaled(a) is None and scaled(a[:0]).dtype == ROW
    np.testing.assert_array_equal(a["id"], wanted)
