"""Bodies that are written in PyTorch: `framework="torch"`, and its spellings in any body."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from opsmith.errors import TraceError
from opsmith.frameworks.adapter import as_tuple
from opsmith.frameworks.torch import decompositions, importer, lowerings
from opsmith.frameworks.torch.spellings import Spellings
from opsmith.frameworks.torch.tensors import DTYPES
from opsmith.frontend.aliases import VIEWS
from opsmith.frontend.promotion import TORCH
from opsmith.frontend.trace import current, located, untraced
from opsmith.frontend.value import Value, from_dim, handed_over, lift
from opsmith.ir.sizes import Dim

_tracing = threading.RLock()  # make_fx patches PyTorch while it runs
_SPELLINGS = {
    **{"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul"},
    **{"subtract": "sub", "negative": "neg", "clip": "clamp", "concat": "cat", "absolute": "abs"},
    **{"floordiv": "floor_divide", "mod": "remainder", "expit": "sigmoid", "swish": "silu"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
}
_CASTS |= {"bfloat16": "bfloat16", "bool": "bool"}
_SHAPED = ("view", "reshape", "expand", "permute")  # these methods also take their sizes one by one
_METHODS: dict[str, Callable[..., Any]] = {
    "to": lambda x, dtype: x.astype(dtype.dtype if isinstance(dtype, Value) else dtype),
    "type_as": lambda x, other: x.astype(other.dtype),
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.size,
    "where": lambda x, condition, other: call("where", (condition, x, other), {}),
    "relu6": lambda x: call("hardtanh", (x, 0, 6), {}),
    "logsigmoid": lambda x: -call("softplus", (-x, 1, 40), {}),
    "hardsigmoid": lambda x: call("clamp", (x + 3, 0, 6), {}) / 6,
    "hardswish": lambda x: x * call("clamp", (x + 3, 0, 6), {}) / 6,
    "mish": lambda x: x * call("tanh", (call("softplus", (x,), {}),), {}),
}


def _own_name(name: str) -> str:
    name = name.removeprefix("special_").replace("log_sigmoid", "logsigmoid")
    return _SPELLINGS.get(name, name)


def knows(name: str) -> bool:
    return name in _METHODS or name in _CASTS or lowerings.by_name(_own_name(name)) is not None


def _is_view(name: str, x: Any, result: Any) -> bool:
    if name in ("to", "type_as"):
        return bool(result.type == x.type)
    if name == "contiguous":
        return x.node.op not in ("view", "slice")
    return name == "flatten" or (name in VIEWS and name != "flip")


def call(name: str, args: Sequence[Any], kwargs: dict[str, Any], method: bool = False) -> Any:
    """`torch.<name>`, `F.<name>` or `Tensor.<name>` on traced values."""
    if name.startswith("__") and name.endswith("__") and not knows(name):
        name = name[2:-2]
        if name[0] == "r" and knows(name[1:]):
            name, args = name[1:], args[::-1]
    name = _own_name(name)
    in_place = kwargs.get("inplace") and name != "dropout"  # which here changes nothing
    kwargs = {k: v for k, v in kwargs.items() if k not in ("inplace", "_stacklevel")}
    args = [lift(x) if isinstance(x, torch.Tensor) else x for x in args]
    kwargs = {k: lift(x) if isinstance(x, torch.Tensor) else x for k, x in kwargs.items()}
    if name == "dropout":
        args, kwargs = [args[0], kwargs.get("p", 0.5), kwargs.get("training", True)], {}
    if name in _CASTS:
        return args[0].astype(_CASTS[name], copy=False)
    if name in _SHAPED and not isinstance(args[-1], Sequence):
        args = [args[0], tuple(args[1:])]
    found = _METHODS.get(name) if method or name != "where" else None
    if (found := found or lowerings.by_name(name)) is None:
        raise TraceError(located(f'torch\'s {name} is not supported here; try framework="torch"'))
    with current().following(TORCH):
        result = found(*args, **kwargs)
    result = handed_over(result, args[0] if args and _is_view(name, args[0], result) else None)
    if in_place:
        args[0].outdate()
    return result


class _Fakes:
    """Tensors for PyTorch to trace with, whose symbolic sizes stand for ours."""

    def __init__(self) -> None:
        self.environment = ShapeEnv()
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self.environment)
        self.sizes: dict[Dim, Any] = {}

    def size(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return dim
        if dim not in self.sizes:
            # PyTorch takes a symbol to be at least 2.
            if (example := current().shapes.example(dim)) is None:
                example = 2
            elif from_dim(dim) < 2:
                return from_dim(dim).__index__()
            source = torch._dynamo.source.ConstantSource(f"size{len(self.sizes)}")
            symbol = self.environment.create_symbol(example, source, DimDynamic.DYNAMIC)
            self.sizes[dim] = self.environment.create_symintnode(symbol, hint=example)
        return self.sizes[dim]

    def tensor(self, value: Value) -> torch.Tensor:
        shape = list(map(self.size, value.node.shape))
        with self.mode:
            return torch.empty(shape, dtype=DTYPES[value.type], device=lowerings.traced_device())


def _constant(module: torch.fx.GraphModule, node: torch.fx.Node) -> Value:
    return lift(getattr(module, str(node.target)))


def trace_body(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Lets PyTorch trace `function`, and imports the graph. A number is a 0-d tensor to it."""
    values = [*args, *kwargs.values()]
    places = [index for index, value in enumerate(values) if isinstance(value, Value)]

    def run(*tensors: torch.Tensor) -> Any:
        given = dict(enumerate(values)) | dict(zip(places, tensors, strict=True))
        whole = list(given.values())
        named = dict(zip(kwargs, whole[len(args) :], strict=True))
        with Spellings():
            return function(*whole[: len(args)], **named)

    with _tracing, _disable_current_modes(), torch.no_grad():
        made = _Fakes()
        examples = [made.tensor(_as_tensor(values[index])) for index in places]
        symbols = {size.node.expr: from_dim(dim) for dim, size in made.sizes.items()}
        with untraced():
            module = make_fx(
                torch.func.functionalize(run),
                decompositions.table(),
                "symbolic",
                _allow_non_fake_inputs=True,
            )(*examples)
    module.graph.eliminate_dead_code()
    nodes = list(module.graph.nodes)
    if lacking := importer.unsupported(nodes):
        names = ", ".join(dict.fromkeys(str(node.target) for node in lacking))
        hint = "; return the new value, and use mutates=" * ("copy_" in names)
        raise TraceError(f"{function.__name__} uses what is not supported: {names}{hint}")
    for guard in made.environment.guards:  # testing each makes it ours
        bool(importer.evaluate(guard.expr, symbols))
    known = dict(zip(nodes, (values[index] for index in places), strict=False))
    known |= {node: _constant(module, node) for node in nodes if node.op == "get_attr"}
    importer.run_nodes((node for node in nodes if node.op == "call_function"), known, symbols)
    results = as_tuple(torch.fx.node.map_arg(nodes[-1].args[0], known.__getitem__))
    return results if len(results) > 1 else results[0]


def _as_tensor(value: Value) -> Value:
    return value.astype(TORCH.default(value.type)) if value.weak else value
