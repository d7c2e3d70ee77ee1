"""Runs an exported program in PyTorch, to have results that a build can be compared with."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx._pytree import tree_flatten_spec

from opsmith.frameworks.torch.declared_sizes import Shapes
from opsmith.frameworks.torch.folding import PRODUCTS
from opsmith.models.model import Difference, Rounding
from opsmith.passes.rounding import GROUP

Tensors = dict[str, torch.Tensor]
_LEAST_TOLERANCE = 1e-3  # of a result's norm; float32 models differ by 1e-7 to 1e-4
_LEAST_NOISE = 1e-6
_LEAST_SIZE = 1e-2  # smaller elements may be all that cancellation left, so count as this large
_MARGIN = 4  # times the error that rounding is expected to give
_NOISY_RUNS = 10  # at most; in fewer, a result of one number may happen to move little
_CASTS = (torch.ops.aten.to, torch.ops.aten._to_copy, torch.ops.aten.type_as)


def _stable_topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """PyTorch leaves open which of equal elements come first."""
    found = x.sort(dim=dim, descending=largest, stable=True)
    return tuple(own.narrow(dim, 0, k) if x.dim() else own for own in found)


_EXACT = Rounding()


class _Interpreter(fx.Interpreter):
    """With a seed, it adds an error like rounding's to each value: Monte Carlo arithmetic."""

    def __init__(self, module: Any, seed: int | None, quantises: bool) -> None:
        super().__init__(module)
        self.extra_traceback, self._quantises = False, quantises
        self._random = None if seed is None else torch.Generator().manual_seed(seed)

    def _errors(self, x: torch.Tensor, most: float) -> torch.Tensor:
        return torch.empty(x.shape).uniform_(-most, most, generator=self._random)

    def noisy(self, x: Any, least: float = 0) -> Any:
        if not (self._random and isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        level = max(least, torch.finfo(x.dtype).eps, _LEAST_NOISE)
        changed = x.addcmul(x, self._errors(x, level * 3**0.5)).to(x.dtype)
        # Outside matrices, whole numbers are mostly exact, as in a mask or a position.
        return changed if least else torch.where(x == x.round(), x, changed)

    def _quantised(self, x: torch.Tensor) -> torch.Tensor:
        """Each group of elements is rounded in steps that follow its largest."""
        groups = torch.split(x.abs(), GROUP, -1)
        peaks = torch.cat([own.amax(-1, keepdim=True).expand_as(own) for own in groups], -1)
        return x.addcmul(peaks, self._errors(x, 0.5 / 127)).to(x.dtype)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.topk.default:
            return _stable_topk(*args, **kwargs)
        packet = getattr(target, "overloadpacket", None)
        if packet in (torch.ops.aten.sort, torch.ops.aten.argsort):
            named = dict(zip(("dim", "descending"), args[1:], strict=False)) | kwargs
            return packet.stable(args[0], **named | {"stable": True})
        if self._quantises and target in PRODUCTS and args[left := PRODUCTS[target] - 1].numel():
            args = (*args[:left], self._quantised(args[left]), *args[left + 1 :])
        result = super().call_function(target, args, kwargs)
        if (
            packet in _CASTS
            and args[0].is_floating_point()
            and not (result.is_floating_point() or result.is_complex())
        ):
            # PyTorch leaves open which integer NaN becomes.
            result = result.masked_fill(args[0].isnan() & (result.dtype != torch.bool), 0)
        schema = getattr(target, "_schema", None)
        is_new = schema and not any(x.alias_info for x in schema.returns)
        return self.noisy(result) if is_new else result


class Reference(NamedTuple):
    program: Any
    buffers: Collection[str]  # that it writes
    inputs: Collection[str]  # likewise

    def example(self, shapes: Shapes) -> Tensors:
        """The inputs that it was exported with, cut or repeated to these shapes."""
        nodes = self.program.graph.find_nodes(op="placeholder")
        specs = zip(self.program.graph_signature.input_specs, nodes, strict=True)
        own = [node for spec, node in specs if spec.kind is InputKind.USER_INPUT]
        saved = self.program.example_inputs
        flat = (
            tree_flatten_spec(saved, self.program.call_spec.in_spec) if saved else [None] * len(own)
        )
        tensors, random = {}, torch.Generator().manual_seed(0)
        for node, x in (
            (node, x) for node, x in zip(own, flat, strict=True) if node.name in shapes
        ):
            shape = shapes[node.name]
            if x is None or x.device.type != "cpu" or not x.numel():
                x = torch.rand(shape, generator=random).to(node.meta["val"].dtype)
            for d, size in enumerate(shape):
                if size != x.shape[d]:
                    x = x.index_select(d, torch.arange(size) % x.shape[d])
            tensors[node.name] = x.detach()
        return tensors

    def run(self, inputs: Tensors, seed: int | None = None, rounding: Rounding = _EXACT) -> Tensors:
        """Its results, and then what it wrote. A seed adds noise."""
        program, signature = self.program, self.program.graph_signature
        interpreter = _Interpreter(program.graph_module, seed, rounding.quantises)
        stored, arguments, written = {**program.state_dict, **program.constants}, list[Any](), {}
        for spec in signature.input_specs:
            if isinstance(spec.arg, ConstantArgument):
                arguments.append(spec.arg.value)
                continue
            if spec.kind is InputKind.USER_INPUT:
                x, name = inputs[spec.arg.name], f"the input {spec.arg.name}"
                is_written = spec.arg.name in self.inputs
            else:
                x, name = stored[spec.target].detach(), f"the buffer {spec.target}"
                is_written = spec.target in self.buffers
            if spec.kind is InputKind.USER_INPUT:  # an image's pixels may be whole numbers too
                x = interpreter.noisy(x, _LEAST_NOISE * ((seed or 0) >= _NOISY_RUNS // 2))
            elif spec.kind is InputKind.PARAMETER and rounding.weights and x.dim() > 1:
                x = interpreter.noisy(x, rounding.weights)
            if is_written:
                x = written[name] = x.clone()
            arguments.append(x)
        with torch.no_grad():
            outputs = interpreter.run(*arguments, enable_io_processing=False)
        results = []
        for spec, x in zip(signature.output_specs, outputs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results += [x] * (x is not None)
            else:
                kind = "input" if spec.kind is OutputKind.USER_INPUT_MUTATION else "buffer"
                written[f"the {kind} {spec.target}"] = x
        return {f"result {k}": x for k, x in enumerate(results)} | written


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """The norm of their difference, relative to that of `wanted`, where that is finite."""
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return math.inf
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    differs = found != wanted
    a, b = found[differs].to(wide), wanted[differs].to(wide)
    if not (gaps := (a - b)[b.isfinite()].abs()).numel():
        return 0
    norm = wanted.to(wide).nan_to_num(0, 0, 0).norm().clamp(_LEAST_SIZE * gaps.numel() ** 0.5)
    return float((gaps.norm() / norm).nan_to_num(math.inf, math.inf))


def compare(
    found: Mapping[str, torch.Tensor],
    wanted: Tensors,
    source: Reference,
    inputs: Tensors,
    rounding: Rounding = _EXACT,
    tolerance: float | None = None,
) -> Difference:
    """A tensor that is outside its bound, or else the result that differs most.

    Some models magnify rounding, so a bound grows to a few times what noise does to PyTorch's own
    results. Rounded weights may change any choice, so integers are then not compared.
    """
    errors, bounds = {}, {}
    for name, x in wanted.items():
        is_real = x.is_floating_point() or x.is_complex()
        errors[name] = _error(found[name], x) if is_real or not rounding.weights else 0
        level = max(rounding.weights, torch.finfo(x.dtype).eps if is_real else 0)
        bounds[name] = max(_LEAST_TOLERANCE, _MARGIN * level) if tolerance is None else tolerance
    for seed in range(_NOISY_RUNS * (tolerance is None)):
        if not (outside := [name for name in wanted if errors[name] > bounds[name]]):
            break
        try:
            noisy = source.run(inputs, seed, rounding)
        except (RuntimeError, IndexError):  # the noise reached an index or an assertion
            continue
        for name in outside:
            if math.isfinite(spread := _error(noisy[name], wanted[name])):
                bounds[name] = max(bounds[name], _MARGIN * spread)
    name = max(wanted, key=lambda x: (errors[x] > bounds[x], x.startswith("result"), errors[x]))
    return Difference(name, errors[name], bounds[name])
