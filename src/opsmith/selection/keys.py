"""Kernel keys, such as `v1/6;0,1|6;0,1`, and the details of a call that a key cannot hold."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opsmith.ir.dtypes import DType, as_dtype
from opsmith.schema import scalar_types

DEFAULT = "default"
_TENSOR = r"\d{1,3};(?:\d{1,2}(?:,\d{1,2}){0,63},?)?"
KEY = re.compile(rf"default|v\d{{1,3}}(?:/(?:{_TENSOR}(?:\|{_TENSOR})*)?)?", re.ASCII)
_CALL = "opsmith.call"


class KeyTensor(NamedTuple):
    dtype: str  # PyTorch's name
    rank: int


def parse_key(key: str) -> list[KeyTensor]:
    parts = (part.partition(";") for part in key.partition("/")[2].split("|") if part)
    names = dict(enumerate(scalar_types.NAMES))
    return [
        KeyTensor(names.get(int(number), f"dtype {number}"), len(re.findall(r"\d+", order)))
        for number, _, order in parts
    ]


def format_key(tensors: Iterable[tuple[DType, Sequence[int]]]) -> str:
    """Each tensor is a dtype and its dimensions, outermost in memory first."""
    parts = [
        f"{scalar_types.NAMES.index(scalar_types.NAME_OF[dtype])};{','.join(map(str, order))}"
        for dtype, order in tensors
    ]
    return "v1/" + "|".join(parts) if parts else "v1"


def call_feature(name: str, key: str, details: Mapping[str, Any]) -> str:
    """Details travel among the build features, which PyTorch's tools keep and merge."""
    return f"{_CALL} {name} {key} {json.dumps(details, sort_keys=True, separators=(',', ':'))}"


def read_feature(feature: str) -> tuple[str, str, dict[str, Any]] | None:
    """None for a feature that is not a call's. Raises ValueError for a damaged one."""
    if not feature.startswith(_CALL + " "):
        return None
    _, name, key, text = feature.split(" ", 3)
    if text.count("[") + text.count("{") > 500 or not isinstance(details := json.loads(text), dict):
        raise ValueError("its details are not a small JSON object")
    return name, key, details


def encode_value(value: Any) -> Any:
    """A specialising keyword's value as JSON. Raises TypeError if C could not pass it."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple):
        return list(map(encode_value, value))
    return {"dtype": as_dtype(value).name}


def decode_value(value: Any) -> Any:
    if isinstance(value, dict):
        return as_dtype(value.get("dtype")).numpy
    return tuple(map(decode_value, value)) if isinstance(value, list) else value
