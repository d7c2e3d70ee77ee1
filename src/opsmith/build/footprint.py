"""Reads from a library's objects what takes its space, its stack, and the C library's help."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from elftools.elf.elffile import ELFFile

from opsmith.build import objects

# The runtime's parts, by the names of their sections. The first that matches counts.
_PARTS = {
    "weights": r"kWeightsHeader",
    "messages": r"\.rodata.*\.str",
    "tables and constants": r"^\.(rodata|data)",
    "the convolution driver": r"Convolve|Correlate|Patches|convolution",
    "the attention driver": r"Attend",
    "the matmul drivers": r"Multiply|MatmulPlan|Strips|Soon",
    "the reduction driver": r"Reduce",
    "the other drivers": r"\dMap|\dTake|Lines|SparseProduct|BareSteps|Walk",
    "strided copies": r"copy_|Space8transfer",
    "threads": r"Pool|_pool|share_out|_threads|openmp",
    "the C API and its checks": "",
}
_HELPERS_STACK = 128  # for the compiler's own routines, such as a division of 64 bits
_IN_EVERY_LIBC = re.compile(r"__|(mem(cpy|set|cmp|move)|str(len|cmp|chr))$")


@dataclass
class Footprint:
    kernels: Counter[str] = field(default_factory=Counter)  # bytes of each source
    runtime: Counter[str] = field(default_factory=Counter)  # and of each part
    frames: list[int] = field(default_factory=list)  # of each object, the runtime's first
    defined: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)

    def add(self, content: bytes, kernels: Sequence[str], is_bare: bool) -> None:
        """`kernels` are the object's sources, if it is not the runtime's."""
        stems = {Path(file).stem: file for file in kernels}
        for name, size in objects.pieces(content):
            if kernels:
                self.kernels[next((stems[x] for x in stems if x in name), kernels[0])] += size
            else:
                self.runtime[next(x for x in _PARTS if re.search(_PARTS[x], name))] += size
        if is_bare:
            self._add_needs(ELFFile(io.BytesIO(content)))

    def _add_needs(self, elf: ELFFile) -> None:
        # Each holds a function's address, and then its frame's size in seven bits to a byte.
        sizes = (x.data()[4:] for x in elf.iter_sections() if x.name == ".stack_sizes")
        self.frames.append(sum((x & 127) << 7 * k for own in sizes for k, x in enumerate(own)))
        for table in elf.iter_sections("SHT_SYMTAB"):
            for symbol in table.iter_symbols():  # type: ignore[attr-defined]
                (self.used if symbol["st_shndx"] == "SHN_UNDEF" else self.defined).add(symbol.name)

    @property
    def stack(self) -> int:
        """Nothing recurses, and no kernel calls another."""
        return self.frames[0] + max(self.frames[1:], default=0) + _HELPERS_STACK

    @property
    def outside_functions(self) -> list[str]:
        return sorted(x for x in self.used - self.defined if not _IN_EVERY_LIBC.match(x))
