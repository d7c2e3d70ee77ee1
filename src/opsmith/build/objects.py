"""Reads what an object file loads into memory, piece by piece, under ELF's names for sections."""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

Piece = tuple[str, int]  # a name, such as .text.FUNCTION, and its bytes


def _text(content: bytes, start: int) -> str:
    return content[start : content.index(b"\0", start)].decode()


def _elf(content: bytes) -> Iterator[Piece]:
    for x in ELFFile(io.BytesIO(content)).iter_sections():
        if x["sh_flags"] & SH_FLAGS.SHF_ALLOC and x["sh_type"] != "SHT_NOBITS":
            yield x.name, x["sh_size"]


def _coff(content: bytes) -> Iterator[Piece]:
    count, symbols, symbol_count = struct.unpack_from("<2xH4xII", content)
    for short, size, flags in struct.iter_unpack("<8s8xI16xI", content[20 : 20 + 40 * count]):
        name = short.rstrip(b"\0").decode()
        if name[1:].isdigit():  # where a long name is, among the strings after the symbols
            name = _text(content, symbols + 18 * symbol_count + int(name[1:]))
        if flags & 0x60 and not flags & 0x2000000:  # code or data, and not to be discarded
            yield name.replace(".rdata", ".rodata"), size


def _mach_o(content: bytes) -> Iterator[Piece]:
    """Functions share one section, which their symbols divide."""
    sections: list[tuple[bytes, int, int]] = []
    starts = defaultdict[int, dict[int, str]](dict)  # of each section's symbols
    at = 32
    for _ in range(*struct.unpack_from("<I", content, 16)):
        command, length = struct.unpack_from("<II", content, at)
        if command == 0x19:  # LC_SEGMENT_64
            sections += struct.iter_unpack("<16s16xQQ32x", content[at + 72 : at + length])
        elif command == 2:  # LC_SYMTAB
            table, count, strings = struct.unpack_from("<III", content, at + 8)
            for name, section, address in struct.iter_unpack(
                "<IxB2xQ", content[table : table + 16 * count]
            ):
                starts[section][address] = _text(content, strings + name)
        at += length
    for number, (padded, address, size) in enumerate(sections, 1):
        own = padded.rstrip(b"\0")
        if own not in (b"__bss", b"__common", b"__compact_unwind"):
            kind = {b"__text": ".text", b"__cstring": ".rodata.str"}.get(own, ".rodata")
            names = {address: ""} | starts[number]
            for start, end in pairwise([*sorted(names), address + size]):
                yield f"{kind}.{names[start]}", end - start


def pieces(content: bytes) -> list[Piece]:
    """WebAssembly's objects count as one piece."""
    for magic, read in ((b"\x7fELF", _elf), (b"\x64\x86", _coff), (b"\xcf\xfa\xed\xfe", _mach_o)):
        if content.startswith(magic):
            return list(read(content))
    return [("", len(content))]
