"""Calls the bodies that users wrote in C++, over `native/cuda/gpu_bodies.h`."""

import re
from collections.abc import Iterable

from opsmith.backends import headers
from opsmith.errors import ArgumentError
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Node
from opsmith.ir.leaves import Const, HostValue
from opsmith.ir.native import NativeCall

# In `ufunc`, `std` is ours under every compiler. A host's would not run on the device.
_STANDARD = "namespace ufunc { namespace std = ::opsmith::standard; }\n"
_UNMARKED = re.compile(
    r"(\btemplate\s*<[^<>]*>)(?!\s*(?:struct|class|using)\b)(?![^({]*__device__)(?=[^=;({]*\()"
)


def headers_of(nodes: Iterable[Node]) -> list[str]:
    own = {x for n in nodes if isinstance(n.op, NativeCall) for _, (x, _) in n.op.on_gpu}
    return sorted(headers.renamed(header, _STANDARD + header.text) for header in own)


def for_nvcc(source: str) -> str:
    """nvcc takes an unmarked function for the host's, and NVRTC for the device's."""

    def marked(users: re.Match[str]) -> str:
        return _UNMARKED.sub(r"\1 __device__", users[0])

    return re.sub(r"(?ms)^#define ufunc .*?^#undef ufunc$", marked, source)


def _loop(node: Node, native: NativeCall) -> tuple[str, list[int]]:
    """The key of the loop that serves it, and the operands that its function takes as tensors."""
    loops, tensors = dict(native.on_gpu), list(native.tensors)
    for index, key in ((1, "CUDAFunctorOnSelf"), (0, "CUDAFunctorOnOther")):
        is_number = len(tensors) == 2 and isinstance(
            node.args[tensors[index]].op, HostValue | Const
        )
        if key in loops and is_number:
            return key, [tensors[1 - index]]
    for key in ("CUDAFunctor", "ScalarOnly", "Generic"):
        if key in loops:
            return key, tensors
    raise ArgumentError(
        f"no inner loop of {native.label} serves these CUDA tensors of {node.dtype}"
    )


def call(node: Node, native: NativeCall, args: list[str]) -> str:
    key, tensors = _loop(node, native)
    header, function = dict(native.on_gpu)[key]
    name = f"::OPSMITH_JOIN(opsmith, {header.suffix})::{function}"
    # What a CPU gives vectors gets the same type here, so that it means the same.
    if key == "Generic" and native.on_cpu == (header, function, True):
        if node.dtype is BOOL:
            args = [f"i8({arg})" for arg in args]
        result = f"on_vectors(OPS_BODY({name}), {', '.join(args)})"
        return f"({result} != 0)" if node.dtype is BOOL else result
    scalars = [f"as_scalar({arg})" for arg in args]
    if key.startswith("CUDA"):
        # A functor's constructor takes the scalars, a tensor that is one among them.
        held = ", ".join(arg for index, arg in enumerate(scalars) if index not in tensors)
        name, scalars = f"{name}<decltype({scalars[0]})>({held})", [scalars[k] for k in tensors]
    return f"from_scalar({args[0]}, {name}({', '.join(scalars)}))"
