import subprocess
import sys

import pytest

SCRIPT = """\
import dask.array as da, numpy as np, xarray as xr
from distributed import Client, LocalCluster
import opsmith as ops
from opsmith import settings

@ops.ufunc
def scaled(x, y, *, by=1.0):
    return x * by + y if x > 0 else y

@ops.ufunc
def both(x):
    return x + 1, x > 0

@ops.compile
def centred(x):
    return x - x.mean(axis=1, keepdims=True)

if __name__ == "__main__":
    x = np.linspace(-1, 1, 48, dtype="f4").reshape(8, 6)
    lazy = da.from_array(x, chunks=(2, 6))
    results = [scaled(lazy, 2, by=3), *both(lazy), lazy.map_blocks(centred), ops.exp(lazy)]
    results.append(scaled(xr.DataArray(lazy), x[0], by=3).data)
    wanted = [scaled(x, 2, by=3), *both(x), centred(x), ops.exp(x), scaled(x, x[0], by=3)]
    cluster = LocalCluster(None, 2, 1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        for got, expected in zip(results, wanted, strict=True):
            assert isinstance(got, da.Array) and got.dtype == expected.dtype
            np.testing.assert_array_equal(got.compute(), expected, strict=True)
        print("threads", *client.run(settings.num_threads).values())
"""


@pytest.mark.slow
def test_a_cluster_of_processes(tmp_path, monkeypatch):
    monkeypatch.delenv("OPSMITH_NUM_THREADS")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "main.py").write_text(SCRIPT)
    # Not `run`, since a worker may log a traceback of its own as the cluster closes.
    said = subprocess.check_output([sys.executable, tmp_path / "main.py"], text=True, timeout=200)
    assert "threads 1 1" in said
