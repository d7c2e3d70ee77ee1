"""How many threads run, on which processors, and with what cache."""

import os
import sys
from pathlib import Path

import pytest
from support import cli, run, run_python, wrapper

from opsmith import settings
from opsmith.native_tables import NATIVE

HERE = Path(__file__).parents[1]
INCLUDES = [f"-I{folder}" for folder in NATIVE.iterdir()]
# It prints how many tasks a large call asks its pool for. With an argument, it uses the library's
# pool, and prints the processors of each thread.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "t.h"
static int threads = 1;
static void counted(void* pool, void (*task)(void*, int), void* argument, int count) {
  threads = count, task(argument, 0);
}
int main(int count, char** words) {
  int64_t n = 1 << 22;
  DLTensor x = {calloc(n, 4), {kDLCPU}, 1, {kDLFloat, 32, 1}, &n};
  t_context context = {.parallel_for = count > 1 ? NULL : counted};
  if (t_f_out(&context, &x, &x)) return 1;
  if (count > 1) return system("grep -h Cpus_allowed_list /proc/$PPID/task/*/status");
  printf("%d", threads);
}
"""
# Lines of /proc/self/mountinfo.
OTHERS = """\
612 540 0:58 / / rw,relatime master:1 - overlay overlay rw,lowerdir=/var/lib/a-b:/c,upperdir=/d
613 612 0:61 /a\\040b /mnt/my-disk rw,nosuid shared:5 master:7 - fuse.sshfs me@there:/ rw
"""
V2 = "35 24 0:30 {} /sys/fs/cgroup rw,nosuid,nodev shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = """\
36 27 0:32 / /sys/fs/cgroup ro,nosuid - tmpfs tmpfs ro,mode=755
37 36 0:33 / /sys/fs/cgroup/unified rw,relatime shared:10 - cgroup2 cgroup2 rw
38 36 0:34 {0} /sys/fs/cgroup/cpuset rw,relatime - cgroup cgroup rw,cpuset
39 36 0:35 {0} /sys/fs/cgroup/cpu,cpuacct rw,relatime master:15 - cgroup cgroup rw,cpu,cpuacct
"""
V1_GROUPS = "11:cpuset:/other\n4:cpu,cpuacct:{}\n1:name=systemd:/other\n0::/other\n"


def in_v2(group, limits, root="/"):
    files = {"proc/self/cgroup": f"0::{group}\n", "proc/self/mountinfo": OTHERS + V2.format(root)}
    return files | {f"sys/fs/cgroup/{path}/cpu.max": f"{x}\n" for path, x in limits.items()}


def in_v1(group, quotas, root="/"):
    files = {"proc/self/cgroup": V1_GROUPS.format(group)}
    files["proc/self/mountinfo"] = OTHERS + V1.format(root)
    for path, quota in quotas.items():
        files[f"sys/fs/cgroup/cpu,cpuacct/{path}/cpu.cfs_quota_us"] = f"{quota}\n"
        files[f"sys/fs/cgroup/cpu,cpuacct/{path}/cpu.cfs_period_us"] = "100000\n"
    return files


def siblings(of):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return {name.format(cpu): f"{of(cpu)}\n" for cpu in range(96)}


APART, ADJACENT = (
    siblings(lambda k: f"{k % 48},{k % 48 + 48}"),
    siblings(lambda k: f"{k & ~1}-{k | 1}"),
)
POD = "kubepods.slice/kubepods-pod1.slice"
# The files of a machine with 96 processors, the environment, and the threads that it should run.
MACHINES = {
    "no files": ({}, {}, 96),
    "siblings apart": (APART, {}, 48),
    "siblings adjacent": (ADJACENT, {}, 48),
    "one sibling of each": (ADJACENT, {"PROCESSORS": "01" * 48}, 48),
    "part of the machine": (ADJACENT, {"PROCESSORS": "0011101"}, 3),
    "v2 container": (APART | in_v2("/", {"": "200000 100000"}), {}, 2),
    "v2 unlimited": (APART | in_v2("/a", {"a": "max 100000"}), {}, 48),
    "v2 above the cores": (APART | in_v2("/", {"": "6400000 100000"}), {}, 48),
    "v2 fraction": (in_v2("/", {"": "175000 50000"}), {}, 3),
    "v2 under one": (in_v2("/", {"": "10000 100000"}), {}, 1),
    "v2 ancestor": (
        in_v2(f"/{POD}/c:1/d", {POD: "400000 100000", f"{POD}/c:1": "800000 100000"}),
        {},
        4,
    ),
    "v2 neighbour": (in_v2("/ab", {"a": "100000 100000"}), {}, 96),
    "v1 unlimited": (in_v1("/", {"": -1}), {}, 96),
    "v1 ancestor": (in_v1("/a/b", {"a": 500000, "a/b": -1, "other": 100000}), {}, 5),
    "v1 container": (in_v1("/docker/f00", {"": 200000}, "/docker/f00"), {}, 2),
    "v1 within a container": (
        in_v1("/docker/f00/a", {"": 800000, "a": 300000}, "/docker/f00"),
        {},
        3,
    ),
    "v1 another's mount": (in_v1("/a", {"": 200000}, "/docker/f00"), {}, 96),
    "a launcher's limit": (APART, {"OMP_NUM_THREADS": "4,2"}, 4),
    "a launcher's excess": (APART, {"OMP_NUM_THREADS": "96"}, 48),
    "chosen": (in_v2("/", {"": "200000 100000"}), {"OPSMITH_NUM_THREADS": "7"}, 7),
}
needs_two_cores = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2, reason="needs two processors"
)


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    monkeypatch.delenv("OPSMITH_NUM_THREADS")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    source = (
        "import opsmith as ops\nf = ops.ufunc(lambda x: ops.erf(x), name='f', dtypes='float32')"
    )
    (folder / "ops.py").write_text(source)
    (folder / "main.c").write_text(MAIN)
    cli("build", "ops.py", "--name", "t", "--target", "native", "-o", "dist", cwd=folder)
    run("cc", "main.c", "-Idist", "dist/libt.a", "-lm", "-lpthread", cwd=folder)
    run("cc", "-shared", "-fPIC", HERE / "other_machine.c", "-o", "machine.so", cwd=folder)
    return folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def posing_as(name, built, folder):
    """The environment for one of `MACHINES`, and its threads."""
    files, variables, threads = MACHINES[name]
    write(folder, files)
    own = {"LD_PRELOAD": built / "machine.so", "MACHINE": folder, "PROCESSORS": "1" * 96}
    return own | variables, threads


@pytest.mark.parametrize("name", MACHINES)
def test_a_built_librarys_default(name, built, tmp_path):
    variables, threads = posing_as(name, built, tmp_path)
    assert int(run(built / "a.out", env=variables)) == threads


def test_python_and_its_compilers_have_the_same_default(built, tmp_path):
    variables, threads = posing_as("v2 fraction", built, tmp_path)
    script = """
        import threading
        from opsmith import _core
        from opsmith.backends.cpu.compiler import in_parallel
        _core.watch_jobs(jobs := [])
        ops.exp(np.ones(1 << 20))
        release = threading.Event()
        with in_parallel(lambda _: release.wait(), range(50)):
            print(jobs[0][2], threading.active_count() - 1)
            release.set()
    """
    assert run_python(script, **variables, OPENBLAS_NUM_THREADS=1).split() == [str(threads)] * 2


def allowed(lines):
    """The processors in all the `Cpus_allowed_list` lines that Linux wrote."""
    spans = (span.split("-") for line in lines.splitlines() for span in line.split()[1].split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


@pytest.mark.slow(every=3)
@needs_two_cores
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("import torch", ""),
        ("", "ops.exp(x); import torch"),
        ("ctypes.CDLL('libgomp.so.1')", ""),  # privately, as a wheel loads its own copy
    ],
)
def test_openmps_binding_holds_neither_workers_nor_compilers(first, then, tmp_path):
    log = tmp_path / "log"
    noting = wrapper(tmp_path, f"grep Cpus_allowed_list /proc/self/status >>'{log}'")
    script = f"""if True:
        import ctypes, os
        {first}
        import numpy as np, opsmith as ops
        from opsmith import _core, settings
        x, tasks = np.ones(1 << 20), lambda: set(os.listdir("/proc/self/task"))
        before = tasks()
        {then}
        assert len(os.sched_getaffinity(0)) == 1
        threads = settings.num_threads()
        _core.set_threads(3)
        ops.exp(x)
        workers = [os.sched_getaffinity(int(task)) for task in tasks() - before]
        print(threads, len(workers), *os.sched_getaffinity(0).union(*workers))
        os.environ["CXX"] = {noting!r}
        ops.compile(lambda x: (x @ x).sum(0))(np.ones((3, 3)))
    """
    binding = {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads", "OPENBLAS_NUM_THREADS": "1"}
    said = run(sys.executable, "-c", script, env=os.environ | binding)
    threads, workers, *processors = map(int, said.split())
    assert (threads, workers) == (settings.num_threads(), 2)
    assert set(processors) == allowed(log.read_text()) == os.sched_getaffinity(0)


@needs_two_cores
@pytest.mark.parametrize("library", ["dist/libt.a", "dist/libt.so"])
def test_a_built_library_in_a_program_that_openmp_binds(library, built):
    openmp = ("-Wl,--no-as-needed,-rpath,dist", "-lgomp")
    run("cc", "main.c", "-Idist", library, *openmp, "-lm", "-o", "bound", cwd=built)
    binding = {"OMP_PROC_BIND": "close"}
    assert int(run("./bound", cwd=built, env=binding)) == settings.num_threads()
    everywhere = sorted(os.sched_getaffinity(0))
    # Its places come from what the process was given, so `taskset` still holds.
    for given in (everywhere, everywhere[-1:]):
        taskset = ("taskset", "-c", ",".join(map(str, given)))
        variables = os.environ | binding | {"OPSMITH_NUM_THREADS": "2"}
        assert allowed(run(*taskset, "./bound", "pool", cwd=built, env=variables)) == set(given)


def test_every_thread_follows_torchs_count():
    script = """
        import os, threading, torch
        op, x = ops.ufunc(lambda x: ops.exp(x)), torch.ones(1 << 20)
        jitted = ops.jit(lambda x: x * x + 1)
        op(x[:4]), jitted(x[:4])
        def added(function):
            before = set(os.listdir("/proc/self/task"))
            function(x)
            print(len(set(os.listdir("/proc/self/task")) - before))
        for count in (1, 3):
            torch.set_num_threads(count)
            for function in (op, jitted):
                (thread := threading.Thread(target=added, args=[function])).start()
                thread.join()
    """
    said = run_python(script, OPSMITH_NUM_THREADS=4, OMP_NUM_THREADS=4, MKL_DYNAMIC="false")
    assert said.split() == ["0", "0", "2", "2"]


def cache_reporter(compiler, folder):
    main = 'int main() { printf("%d", opsmith::l2_cache_bytes() >> 10); }'
    (folder / "cache.cpp").write_text(f'#include <stdio.h>\n#include "cpu.h"\n{main}')
    flags = ("-std=c++17", "-w", "-DOPSMITH_RUNTIME", *INCLUDES)
    run(*compiler, *flags, "cache.cpp", cwd=folder)
    return folder / "a.out"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs an x86-64 compiler")
def test_the_cache_of_x86(tmp_path):
    reporter = cache_reporter(["g++"], tmp_path)
    # QEMU's Intel gives 4 MB in leaf 4, and 512 kB in leaf 0x80000006. Its AMD has only the latter.
    for cpu, kilobytes in (("Nehalem", 4096), ("EPYC,check=off", 512)):
        assert int(run("qemu-x86_64", "-cpu", cpu, reporter)) == kilobytes


@pytest.mark.parametrize(
    ("size", "cores", "kilobytes"), [("1024K", "0", 1024), ("2048K", "0-3", 512), (None, "0", 256)]
)
def test_the_cache_of_arm(size, cores, kilobytes, tmp_path):
    folder = tmp_path / "sys/devices/system/cpu/cpu0/cache"
    for index, (level, own) in enumerate([(1, "64K"), (1, "64K"), (2, size), (3, "32768K")]):
        files = {"level": level, "size": own or "", "shared_cpu_list": cores}
        write(folder / f"index{index}", {name: f"{text}\n" for name, text in files.items()})
    compiler = ("clang", "--target=aarch64-linux-gnu", "-fuse-ld=lld", "-static", "-fno-exceptions")
    # QEMU looks for each absolute path under this folder first.
    assert int(run("qemu-aarch64", "-L", tmp_path, cache_reporter(compiler, tmp_path))) == kilobytes
