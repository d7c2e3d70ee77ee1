"""Changes that a body undoes, and the locks that it takes."""

import logging
import pathlib
import threading
import warnings

import numpy as np
import pytest
from worlds import EACH, X, agrees, programs, world

import opsmith as ops

GRAPHS = pytest.mark.parametrize("decorate", [ops.compile, ops.ufunc])
SCOPE = """
STACK = [2.0]
@contextlib.contextmanager
def scaled(k):
    STACK.append(k); yield; STACK.pop()
"""


@EACH
@programs("""
# a push and a pop
STACK = [1.0]
def f(x):
    STACK.append(x * 2); STACK.append(3.0)
    y = STACK[-1] * len(STACK) + STACK[0] + sum(STACK[:2])
    return y + STACK.pop() + STACK.pop()
def change(): STACK.insert(0, len(STACK) + 4.0)

# a pop and a push
QUEUE, SEEN = collections.deque([1.0, 2.0]), {3, 4}
def f(x):
    first = QUEUE.popleft(); SEEN.add(9); SEEN.remove(3)
    y = x * first + QUEUE[0] + len(SEEN) + (3 in SEEN)
    QUEUE.appendleft(first); SEEN.discard(9); SEEN.add(3)
    return y
def change(): QUEUE.rotate(); SEEN.add(len(SEEN) * 10)

# a key is set and deleted
NAMES = {"k": 2.0}
def f(x):
    keys = NAMES.keys()
    NAMES["a"] = x * 2; NAMES["b"] = 5
    y = NAMES["a"] + len(keys) + len(NAMES) + NAMES.pop("b") + ("b" in NAMES)
    del NAMES["a"]
    return y * NAMES["k"] + len(keys)
def change(): NAMES[f"n{len(NAMES)}"] = NAMES["k"] = len(NAMES)

# an attribute is saved and restored
S = types.SimpleNamespace(w=2.0)
def f(x):
    old, S.w, S.extra = S.w, x + 1, x * 3
    y = S.w * S.extra
    S.w = old; del S.extra
    return y
""")
def test_a_change_may_be_undone(text, decorate):
    agrees(text, decorate)


LONG = """
STACK, NAMES, S = [2.0], {"k": 1.0}, types.SimpleNamespace(w=1.0)
def arguments(): return (np.cos(np.arange(300.0)),)
def lent(v):
    if v > 0.5: return
    STACK.append(v)
def f(x):
    s = 0.0
    for v in x:
        s += len(STACK) + NAMES["k"] + S.w
        BODY
    return s + STACK[-1] + len(NAMES) + S.w
"""


def in_a_long_loop(body):
    return LONG.replace("BODY", body.replace(" | ", "\n        "))


@pytest.mark.parametrize(
    "body",
    [
        "STACK.append(v) | s += STACK[-1] * len(STACK) | STACK.pop()",
        "if v > 0: continue | STACK.append(v) | s += STACK.pop()",
        "STACK.append(v) | if v > 0: STACK.append(3); s += sum(STACK); del STACK[-1] | STACK.pop()",
        "if v > 0: NAMES['a'] = v * 2; s += NAMES['a']; del NAMES['a']",
        "old, S.w = S.w, v | s += S.w | S.w = old",
    ],
)
def test_jit_undoes_a_change_under_a_loop(body):
    agrees(in_a_long_loop(body))


@pytest.mark.parametrize(
    "body",
    [
        "STACK.append(v) | if v > 0: continue | STACK.pop()",
        "STACK.append(v) | if v < 0: break | STACK.pop()",
        "STACK.append(v) | if v > 0: STACK.pop()",
        "lent(v) | s += STACK[-1] | STACK.pop()",
        "STACK.append(STACK.pop() + 1)",
        "NAMES['k'] = v | if v > 0: NAMES['k'] = 1.0",
        "NAMES['a'] = v | if v > 0: del NAMES['a']",
        "S.w = 5.0 | if v > 0: continue | S.w = 1.0",
    ],
)
def test_jit_refuses_one_that_some_path_leaves(body):
    with pytest.raises(ops.OpsmithError, match="in an order that is only known as it runs"):
        world(in_a_long_loop(body), ops.jit)["f"](np.ones(300))


@GRAPHS
@pytest.mark.parametrize("other", ["return x - STACK[0]", "raise KeyError(1)"])
def test_each_path_undoes_its_own(decorate, other):
    text = f"""{SCOPE}
def g(x):
    with scaled(3.0):
        if {"x" if decorate is ops.ufunc else "x.min()"} > -5:
            with scaled(x): return STACK[-1] * STACK[-2]
        {other}
def f(x): return g(x) * STACK[-1]
"""
    scope = world(text, decorate)
    assert scope["f"](X).tolist() == (X * 6).tolist() and scope["STACK"] == [2]
    if "return" in other:
        assert scope["f"](X - 20).tolist() == ((X - 22) * 2).tolist()


@EACH
@pytest.mark.parametrize(
    "body",
    [
        "return x * STACK.pop()",
        "STACK.append(1.0); return x * len(STACK)",
        "STACK.append(STACK.pop() + 1); return x",
        "NAMES['a'] = NAMES.pop('a'); return x",
        "del NAMES['a']; return x",
        "STACK.reverse(); return x * STACK[0]",
        "S.w = 5.0; return x * copy.copy(S).w",
    ],
)
def test_one_that_lasts_is_made_or_refused(decorate, body):
    text = f"""
    STACK, NAMES, S = [1.0, 2.0, 3.0, 4.0], dict(a=1, b=2), types.SimpleNamespace(w=1.0)
    def f(x): {body}
    """
    if not agrees(text, decorate, may_refuse=True):
        with pytest.raises(ops.OpsmithError):
            (scope := world(text, decorate))["f"](X)
        assert scope["STACK"] == [1, 2, 3, 4] and list(scope["NAMES"]) == ["a", "b"]


def test_a_pop_on_one_path_only_is_refused():
    for sign in "<>":
        text = f"{SCOPE}def f(x):\n STACK.append(1)\n if x {sign} 0: STACK.pop()\n return x"
        with pytest.raises(ops.OpsmithError, match="changes `STACK`"):
            world(text, ops.ufunc)["f"](X)


@GRAPHS
def test_a_traced_value_that_is_kept_cannot_be_used_outside(decorate):
    text = "S = types.SimpleNamespace(h=0)\ndef f(x):\n S.h = x * 2\n return S.h + 1"
    scope = world(text, decorate)
    for scope["S"].h in (0, 1, X):
        assert scope["f"](X).tolist() == (X * 2 + 1).tolist()
        with pytest.raises(ops.OpsmithError, match=r":3: `S.h` was last set inside"):
            np.sum(scope["S"].h)
    for old, new in (("S.h + 1", "x"), ("x * 2", "S.h + x")):
        with pytest.raises(ops.OpsmithError, match="keeps a value of the trace"):
            world(text.replace(old, new), decorate)["f"](X)


@GRAPHS
@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock, threading.Semaphore])
def test_a_call_holds_the_locks_of_its_body(decorate, kind):
    lock, other, state, results = kind(), threading.Lock(), [1.0, 1.0], []

    @decorate
    def difference(x):
        with lock:
            y = x * (state[0] - state[1])
        other.acquire()
        try:
            return y
        finally:
            other.release()

    assert not difference(X).any() and not difference(X).any()
    with other:
        thread = threading.Thread(target=lambda: results.append(difference(X)))
        thread.start()
        with lock:  # the call must not keep this one while it waits for the other
            state[0] = 2.0
            thread.join(0.05)
            state[1] = 2.0
        assert not results
    thread.join()
    assert not results[0].any() and lock.acquire(False) and not other.locked()


@GRAPHS
@pytest.mark.parametrize("use", ["acquire()", "release()", "acquire(False)", "locked()"])
def test_other_uses_of_a_lock_are_refused(decorate, use):
    lock = threading.Lock()
    with pytest.raises(ops.OpsmithError, match="lock"):
        world(f"def f(x): lock.{use}; return x", decorate, lock=lock)["f"](X)
    assert not lock.locked()


@EACH
def test_paths_are_constants(decorate):
    text = """
    import os
    FILE = pathlib.Path("/data/a.txt")
    def f(x):
        own = FILE.parents[0] / pathlib.Path("b", FILE.stem).with_suffix(".npy")
        return x * len(str(own)) + len(own.parts) + (own == FILE) + len(os.path.normpath(FILE))
    def change():
        global FILE
        FILE = FILE / "more.bin"
    """
    agrees(text, decorate, pathlib=pathlib)
    for call in ("FILE.exists()", "FILE.cwd()", "pathlib.Path.exists(FILE)", "FILE.absolute()"):
        with pytest.raises(ops.OpsmithError, match="does not know"):
            world(text.replace("own == FILE", call), decorate, pathlib=pathlib)["f"](X)


@EACH
def test_a_report_has_the_users_line(decorate, caplog):
    text = """
    def f(x):
        for _ in range(1): logging.getLogger("body").warning("here")
        warnings.warn("there")
        return x
    """
    with pytest.warns(UserWarning, match="there") as caught:
        world(text, decorate, logging=logging, warnings=warnings)["f"](X)
    record = caplog.records[-1]
    assert (record.funcName, record.lineno, caught[0].lineno) == ("f", 2, 3)
    assert record.pathname == caught[0].filename and record.pathname.startswith("<world")


@pytest.mark.parametrize("decorate", [ops.compile, ops.ufunc])
@programs("""
# the data raise
STACK, CONFIG = [2.0], types.SimpleNamespace(mode="idle")
def f(x):
    STACK.append(3.0); CONFIG.mode = "busy"
    if x == 1.5: raise KeyError("no")
    CONFIG.mode = "idle"
    return x * STACK.pop()
def arguments(): return (np.array(len(STACK) / 2 + 0.5),)
def change(): STACK.append(1.0)

# every call raises
STACK = [2.0]
def f(x):
    STACK.append(3.0)
    y = x * {}["missing"]
    return y * STACK.pop()
""")
def test_an_error_leaves_the_changes_that_came_before_it(text, decorate):
    assert agrees(text, decorate)
