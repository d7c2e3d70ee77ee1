"""Compiles and links a library's sources, and writes the CMake file that does the same."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from platform import libc_ver

from opsmith.backends import cache
from opsmith.backends.cpu import procedure
from opsmith.backends.cpu.compiler import CODE_FLAGS, Compiler, in_parallel
from opsmith.backends.cpu.targets import X86
from opsmith.build import torch_source
from opsmith.build.footprint import Footprint
from opsmith.build.platforms import Platform, archiver
from opsmith.build.table_entries import Sources

Progress = Callable[[int, int], None]  # takes how many objects are done, and of how many

_MANY, _MOST_IN_BATCH = 128, 96  # kernels
_FLAGS = (
    *CODE_FLAGS,
    *("-fvisibility=hidden", "-ffunction-sections", "-fdata-sections", "-fno-threadsafe-statics"),
)
# For a shared library on each system. The pool's threads outlive a dlclose, so the code must too.
_LINK = {
    "linux": ("-Wl,--gc-sections", "-Wl,--as-needed", "-Wl,-z,nodelete"),
    "macos": ("-Wl,-dead_strip",),
    "windows": ("-Wl,--gc-sections",),
}
# An enumeration of one byte reads right whichever size the caller's compiler gives it.
_BARE = ("-Os", "-fno-pic", "-fshort-enums", "-fno-unwind-tables", "-fomit-frame-pointer")
_CMAKE_TARGETS = "all clean help install package preinstall test".split()  # that it reserves


@dataclass(frozen=True)
class Part:
    """Sources that are compiled alike. Each part has its own namespace, so the linker never takes
    one instruction set's copy of a function for another's."""

    name: str
    files: Sequence[str]
    flags: tuple[str, ...]


def parts(prefix: str, platform: Platform, sources: Sources) -> list[Part]:
    shared = (X86 if platform.machine == "x86_64" else platform.isas)[0].flags
    # The drivers of reductions and matmul are hot enough to be worth their size.
    level = "-O2" if sources.has_drivers else "-Os"
    runtime = (*shared, level, "-DOPSMITH_RUNTIME", f"-Dopsmith={prefix}_runtime")
    if platform.is_bare:
        runtime += (*_BARE, "-Oz")
    elif platform.is_linux:
        runtime += ("-fno-plt",)  # which saves a stub for each of libc's functions
    found = [Part("runtime", ["library.cpp"], runtime)]
    if torch_source.FILE in sources.files:  # PyTorch's exceptions pass through it
        found.append(Part("torch", [torch_source.FILE], (*runtime, "-fasynchronous-unwind-tables")))
    for isa in platform.isas:
        flags = (*isa.flags, *_BARE * platform.is_bare, f"-Dopsmith={prefix}_{isa.name}")
        own = (
            Part(isa.name, sources.kernels, flags),
            Part(f"{isa.name}_procedures", sources.procedures, (*flags, *procedure.FLAGS)),
        )
        found += (part for part in own if part.files)
    return found


def _batches(files: Sequence[str]) -> list[Sequence[str]]:
    """Headers take as long as a kernel to compile. But alone, a kernel is found in the cache."""
    size = 1 if len(files) < _MANY else min(len(files) // 16, _MOST_IN_BATCH)
    return [files[start : start + size] for start in range(0, len(files), size)]


def compile_and_link(
    prefix: str,
    platform: Platform,
    sources: Sources,
    folder: Path,
    work: Path,
    progress: Progress,
) -> Footprint:
    """Builds `folder/src` into `folder`."""
    compiler, source = platform.compiler(), folder / "src"
    headers = sorted(path for path in source.glob("include/*") if path.name != "config.h")
    common = cache.key(compiler.identity(), *_FLAGS, *(path.read_text() for path in headers))
    own = [(source / "include/config.h").read_text(), (folder / f"{prefix}.h").read_text()]

    kernels = {*sources.kernels, *sources.procedures}

    def compiled(job: tuple[Part, Sequence[str]]) -> Path:
        part, files = job
        target = work / f"{part.name}_{Path(files[0]).stem}.o"
        texts = ((source / file).read_text(encoding="utf-8") for file in files)
        name = cache.key(common, *part.flags, *texts, *own * (files[0] not in kernels))
        if (content := cache.read(name)) is not None:
            target.write_bytes(content)
        else:
            others = (word for file in files[1:] for word in ("-include", file))
            words = (*part.flags, "-Iinclude", *others, "-c", files[0], "-o", str(target))
            compiler.run(
                *_FLAGS, *["-fstack-size-section"] * platform.is_bare, *words, folder=source
            )
            cache.write(name, target.read_bytes())
        return target

    jobs = [
        (part, own) for part in parts(prefix, platform, sources) for own in _batches(part.files)
    ]
    footprint, objects = Footprint(), []
    with in_parallel(compiled, jobs) as paths:
        for (_, files), path in zip(jobs, paths, strict=True):
            footprint.add(path.read_bytes(), [x for x in files if x in kernels], platform.is_bare)
            objects.append(path.name)
            progress(len(objects), len(jobs))

    (work / "objects").write_text("\n".join(objects))
    if not platform.is_bare:
        needs_dl = bool(platform.gpus) or torch_source.FILE in sources.files
        _link(compiler, platform, folder / platform.library_name(prefix), work, needs_dl)
    archiver(compiler).run("rcsD", str(folder / f"lib{prefix}.a"), "@objects", folder=work)
    return footprint


def _link(
    compiler: Compiler, platform: Platform, library: Path, work: Path, needs_dl: bool
) -> None:
    def link(*flags: str) -> None:
        compiler.run("@objects", *flags, "-O2", "-s", "-o", str(library), folder=work)

    if platform.is_wasm:
        exported = ("-rdynamic", "-Wl,--export=malloc", "-Wl,--export=free")
        return link("-mexec-model=reactor", "-Wl,-z,stack-size=1048576", *exported)
    shared = ("-shared", *_LINK[platform.system])
    if platform.system == "macos":
        return link(*shared, "-install_name", f"@rpath/{library.name}")
    if platform.system == "windows":
        link(*shared, "-Wl,--out-implib,imports.lib")
        (work / "imports.lib").rename(library.with_suffix(".lib"))
        return
    shared += (f"-Wl,-soname,{library.name}",)
    link(*shared, "-Wl,--no-undefined", "-lm", "-lpthread", "-ldl")
    if compiler.is_zig or libc_ver()[0] != "glibc":
        return
    # That link found every function, but it asks for this machine's version of each. Against
    # empty libraries of the same names, it asks for none.
    names = ["libm.so.6", "libpthread.so.0", "libc.so.6", *["libdl.so.2"] * needs_dl]
    for name in names:
        empty = ("-shared", "-nostdlib", "-xc", os.devnull, f"-Wl,-soname,{name}")
        compiler.run(*empty, "-o", name, folder=work)
    own = ("-nodefaultlibs", "-Wl,--no-as-needed", *names, "-l:libc_nonshared.a", "-lgcc")
    link(*shared, *own, "-Wl,-z,noseparate-code")  # separate code only pads the file


def cmake_lists(prefix: str, platform: Platform, sources: Sources) -> str:
    lines = [
        f"# Builds {prefix} for {platform}. It needs g++ 11, clang++ 14 or later.",
        "cmake_minimum_required(VERSION 3.16)",
        f"project({prefix} LANGUAGES C CXX)",
        "",
        "\n  ".join(["set(kernels", *(f"src/{file}" for file in sources.kernels)]) + ")",
    ]
    objects = []
    for part in parts(prefix, platform, sources):
        target = f"{prefix}_{part.name}"
        files = (
            "${kernels}"
            if part.files is sources.kernels
            else " ".join(f"src/{file}" for file in part.files)
        )
        objects.append(f"$<TARGET_OBJECTS:{target}>")
        lines += [
            "",
            f"add_library({target} OBJECT {files})",
            f"target_include_directories({target} PRIVATE src/include)",
            f"target_compile_options({target} PRIVATE {' '.join((*_FLAGS, *part.flags))})",
        ]
    shared = prefix + "_shared" * (prefix in _CMAKE_TARGETS)
    kinds = {f"{prefix}_static": "STATIC"} | ({shared: "SHARED"} if platform.system else {})
    link = " ".join(_LINK.get(platform.system, ()))
    for target, kind in kinds.items():
        lines += [
            "",
            f"add_library({target} {kind} {' '.join(objects)})",
            f"set_target_properties({target} PROPERTIES OUTPUT_NAME {prefix} LINKER_LANGUAGE C)",
            f"target_include_directories({target} INTERFACE ${{CMAKE_CURRENT_SOURCE_DIR}})",
            *[f"target_link_libraries({target} PRIVATE -lm -lpthread -ldl)"] * platform.is_linux,
            *[f"target_link_options({target} PRIVATE {link})"] * (kind == "SHARED"),
        ]
    return "\n".join([*lines, ""])
