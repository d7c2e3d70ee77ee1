import gc
import os
import signal
import zlib
from collections import Counter

import pytest

# Threads must run even where the tests get one core. opsmith reads this on import.
os.environ.setdefault("OPSMITH_NUM_THREADS", "3")

from opsmith import _core, settings
from opsmith.backends import cache
from opsmith.backends.cpu import targets
from opsmith.passes import lower

lower.always_verifies = True
gc.set_threshold(20_000)  # each pass over the frameworks' objects takes a while
# A job that a script starts in the background ignores Ctrl-C, which some tests send to themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ.setdefault("OPSMITH_CACHE_DIR", str(shared / "kernels"))


@pytest.fixture(autouse=True)
def no_warm_start_when_patched(request):
    """A stored trace knows nothing of a test's changes to the compiler."""
    with pytest.MonkeyPatch.context() as patch:
        if "monkeypatch" in request.fixturenames and request.path.name != "test_warm_start.py":
            patch.setattr(cache, "INSTALLATION", None)
        yield


@pytest.fixture(params=targets.runnable(), ids=lambda target: target.name)
def target(request, monkeypatch):
    """Compiles operators that the test defines for each instruction set that runs here."""
    monkeypatch.setattr(targets, "host", lambda: request.param)
    return request.param


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    """The emulator, or None where there is a real GPU."""
    import emulator
    import on_gpu

    return None if on_gpu.REAL else emulator.Emulator(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def set_threads():
    yield _core.set_threads
    _core.set_threads(settings.num_threads())


def pytest_collection_modifyitems(items):
    """`make test-all` sets EVERY. Without it, a test runs on the host's target and one other."""
    others, seen = targets.runnable()[:-1], Counter()

    def is_quick(item):
        target = getattr(item, "callspec", None) and item.callspec.params.get("target")
        if target in others:
            turn = zlib.crc32(item.nodeid.replace(target.name, "").encode())
            return target is others[turn % len(others)]
        if not (slow := item.get_closest_marker("slow")):
            return True
        seen[item.function] += 1
        return "every" in slow.kwargs and seen[item.function] % slow.kwargs["every"] == 1

    if not {"EVERY", "SWEEP"} & set(os.environ):
        items[:] = filter(is_quick, items)
    gc.freeze()
