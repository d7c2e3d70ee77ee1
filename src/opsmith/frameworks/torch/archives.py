"""Opens a `.pt2` file, and says in a few words why one cannot be opened."""

import json
import logging
import re
import textwrap
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from opsmith.errors import FileError, listing

_OLD_PROGRAM = "serialized_exported_program.json"  # up to PyTorch 2.7
_LOGS = "torch.export", "torch._export.serde.serialize"
_MOST_LINES = 12


def brief(error: Exception) -> str:
    """PyTorch's errors may hold a whole node, or a whole traceback."""
    first = str(error).strip().partition("\n")[0]
    return textwrap.shorten(f"{type(error).__name__}: {first}", 200)


def operators_text(modules: dict[str, list[str]]) -> str:
    """A line for each operator, with the modules that use it, and then the remedy."""
    lines = [f"\n  {name}, in {listing(own)}" for name, own in modules.items()]
    lines[_MOST_LINES:] = [f"\n  and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
    remedy = (
        "Replace them in the model. Or, if you wrote them with opsmith, name their .py files too."
    )
    return "".join(lines) + "\n" + remedy


@contextmanager
def _quietly() -> Iterator[None]:
    levels = {log: log.level for log in map(logging.getLogger, _LOGS)}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


def _check_whole(archive: zipfile.ZipFile) -> None:
    """PyTorch checks no CRC, so it would take a broken download's zeros for weights."""
    for entry in (entry for entry in archive.infolist() if entry.CRC):  # writing them is optional
        with archive.open(entry) as file:
            while file.read(1 << 20):
                pass


def _undefined_operators(text: bytes) -> dict[str, list[str]]:
    modules = defaultdict(list)
    for node in json.loads(text)["graph_module"]["graph"]["nodes"]:
        if (name := node["target"].removeprefix("torch.ops.")) == node["target"]:
            continue
        try:
            attrgetter(name)(torch.ops)
        except AttributeError:
            # Each module is written as `key,path,class`.
            innermost = node["metadata"].get("nn_module_stack", "").rpartition(";")[2]
            modules[name].append("".join(innermost.split(",")[1:2]) or "the model")
    return modules


def _load(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        _check_whole(archive)
        names = (x for x in archive.namelist() if x.endswith(("models/model.json", _OLD_PROGRAM)))
        if (name := next(names, None)) is None:
            raise FileError(f"{path}: it holds no program; write it with torch.export.save")
        text = archive.read(name)
    # PyTorch loads a program only once the classes that hold its results are defined.
    for module in set(re.findall(rb'type\\": \\"([\w.]+)\.\w+\\"', text)):
        import_module(module.decode())
    if b"torch.ops.transformers." in text:
        import_module("transformers.integrations.moe")
    if undefined := _undefined_operators(text):
        raise FileError(f"{path} uses operators that are not defined:{operators_text(undefined)}")
    if name == _OLD_PROGRAM:
        return torch.export.load(path)
    # Not torch.export.load, which hides the cause of a failure.
    return (
        import_module("torch.export.pt2_archive._package").load_pt2(path).exported_programs["model"]
    )


def load(path: Path) -> Any:
    try:
        with _quietly():
            return _load(path)
    except FileError:
        raise
    except OSError as error:
        cause = error.strerror or brief(error)
    except zipfile.BadZipFile as error:
        cause = f"{error}. If torch.export.save wrote it, it is damaged; download or save it again"
    except ImportError as error:
        cause = f"{error}. Install the package that defines its operators and its results' types"
    except Exception as error:
        cause = f"{brief(error)}. Export it again with PyTorch {torch.__version__}"
    raise FileError(f"{path}: cannot load it as an exported program: {cause}")
