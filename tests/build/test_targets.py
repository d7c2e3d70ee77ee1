"""The names of targets, and quick checks of other systems. tests/systems has the long ones."""

import pytest
from support import refused

from opsmith import system
from opsmith.backends.cpu.compiler import CODE_FLAGS
from opsmith.build import objects
from opsmith.build.platforms import find_platform
from opsmith.native_tables import NATIVE


@pytest.mark.parametrize(
    ("host", "text", "wanted", "library"),
    [
        ("x86_64-linux", "x86_64-windows", "x86_64-windows (sse2, avx2, avx512)", "t.dll"),
        ("x86_64-linux", "sse2,avx2-pc-windows-gnu", "x86_64-windows (sse2, avx2)", "t.dll"),
        ("x86_64-linux", "arm64-apple-darwin", "aarch64-macos (neon)", "libt.dylib"),
        ("x86_64-linux", "musl", "x86_64 (sse2, avx2, avx512, musl)", "libt.so"),
        ("x86_64-windows", "avx2", "x86_64-windows (avx2)", "t.dll"),
        ("x86_64-windows", "aarch64", "aarch64 (neon)", "libt.so"),
        ("aarch64-macos", None, "aarch64-macos (neon)", "libt.dylib"),
        ("aarch64-macos", "aarch64-linux", "aarch64 (neon)", "libt.so"),
        ("aarch64-macos", "wasm32-wasi", "wasm32 (simd128)", "t.wasm"),
    ],
)
def test_names(host, text, wanted, library, monkeypatch):
    for name, value in zip(("MACHINE", "NAME"), host.split("-"), strict=True):
        monkeypatch.setattr(system, name, value)
    platform = find_platform(text)
    assert (str(platform), platform.library_name("t")) == (wanted, library)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x86_64-windows-musl", "one operating system"),
        ("avx2-windows,sse2-macos", "one operating system"),
        ("aarch64-windows", "are for x86_64"),
        ("wasm32-musl", "not for Linux"),
        ("windows", "Did you mean 'x86_64-windows'"),
    ],
)
def test_wrong_names(text, message):
    refused(ValueError, message, lambda: find_platform(text))


@pytest.mark.parametrize("target", ["x86_64-windows", "aarch64-macos", "aarch64-linux"])
def test_the_platform_layer_compiles_and_its_object_is_read(target, tmp_path):
    headers = [path.name for path in NATIVE.glob("platform/*.h") if "linux" not in path.name]
    (tmp_path / "a.cpp").write_text(
        "".join(f'#include "{name}"\n' for name in (*headers, "pool.h"))
        + "auto shares = opsmith::share_in_pool;\nextern const char table[4096] = {1};\n"
    )
    flags = "-ffunction-sections", "-fdata-sections", *(f"-I{x}" for x in NATIVE.iterdir())
    compiler = find_platform(target).compiler()
    compiler.run(*CODE_FLAGS, *flags, "-c", "a.cpp", "-o", "a.o", folder=tmp_path)
    pieces = objects.pieces((tmp_path / "a.o").read_bytes())
    assert [size for name, size in pieces if name.startswith(".rodata") and "table" in name] == [
        4096
    ]
    assert any(name.startswith(".text") and "Pool" in name and size > 99 for name, size in pieces)
