"""Says at which precision each of a model's products runs, as `--precision` and `--keep` ask."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from opsmith import system
from opsmith.build.calibration import Calls, Samples, is_observable
from opsmith.build.outliers import move_outliers
from opsmith.build.platforms import Platform
from opsmith.errors import InvalidValueError, listing
from opsmith.ir.constants import Constant
from opsmith.ir.convolution import Convolution
from opsmith.ir.dtypes import BFLOAT16, FLOAT32
from opsmith.ir.graph import Graph, Location, Node
from opsmith.ir.precision import Precision, dot_byte
from opsmith.ir.regions import Cond, Loop, with_regions
from opsmith.ir.structural import Attention, Matmul, Take
from opsmith.models.model import Model, NoExample
from opsmith.operators.engine.stateful import StateLayout
from opsmith.operators.engine.tracer import Traced
from opsmith.passes.pack import STORE_AS, held_by
from opsmith.passes.panels import KINDS, Kind
from opsmith.passes.precision import weights_of

# Each precision, with the kinds of weights that go with it.
_WEIGHTS = {"float32": tuple(KINDS), "bfloat16": ("bfloat16", "int8", "int4"), "int8": ("int8",)}
PRECISIONS = tuple(_WEIGHTS)
_MOST_BITS = 6  # for a weight on average, with its share of a scale, under `--weights int4`
_HALVES = Precision(BFLOAT16, is_lossy=True)


def module_of(place: Location | None) -> str:
    """A model's places name a module and then an operator. Others are lines of our own."""
    module, found, _ = str(place).partition(" (")
    return module if found else ""


def _is_product(node: Node) -> bool:
    if not isinstance(op := node.op, Matmul | Convolution | Attention):
        return False
    return node.dtype is FLOAT32 and not (isinstance(op, Matmul) and op.gathers)


def _with_precisions(graph: Graph, choose: Callable[[Node], Precision | None]) -> Graph:
    def rule(old: Node, args: tuple[Node, ...]) -> Node:
        node = old.with_args(args)
        op = node.op
        if isinstance(op, Cond | Loop):
            own = [replace(x, graph=_with_precisions(x.graph, choose)) for x in op.regions]
            return replace(
                node, op=Cond(*own) if isinstance(op, Cond) else replace(op, body=own[0])
            )
        if _is_product(node) and (precision := choose(old)):
            assert isinstance(op, Matmul | Convolution | Attention)
            return replace(node, op=replace(op, precision=precision))
        return node

    return graph.rewrite(rule)


def keep_the_sensitive(matrices: Sequence[Constant], tables: Container[Constant]) -> None:
    """Of those that would have 4 bits, some get 8: the ones that cost most for each byte saved.

    A tied output head's errors go straight into the results. A small matrix, such as that of
    grouped keys or values, does about as much harm as a large one. Only the sizes decide, so that
    fine-tunes agree.
    """
    integers = [x for x in matrices if x.cache[STORE_AS].bits]
    counts = np.array([x.array.size for x in integers])
    spare = sum(x.array.size * (_MOST_BITS - x.cache[STORE_AS].bits - 0.5) for x in integers)
    for x in sorted(integers, key=lambda x: (x not in tables, x.array.size)):
        is_sensitive = x in tables or 3 * x.array.size <= np.median(counts)
        if is_sensitive and x.cache[STORE_AS].bits == 4 and 4 * x.array.size <= spare:
            x.cache[STORE_AS], spare = KINDS["int8"], spare - 4 * x.array.size


class Narrowing(NamedTuple):
    precision: str = "float32"
    keep: Sequence[str] = ()  # patterns for the modules that stay wider
    samples: Samples | None = None
    machine: str = system.MACHINE
    is_bare: bool = False

    @classmethod
    def of(
        cls,
        precision: str | None,
        calibrate: Path | None,
        keep: Sequence[str],
        weights: str | None,
        platform: Platform,
    ) -> "Narrowing":
        """From the command's options."""
        if (precision := precision or "float32") not in PRECISIONS:
            raise InvalidValueError(
                f"--precision is one of {', '.join(PRECISIONS)}, not {precision!r}"
            )
        if precision == "bfloat16" and platform.is_bare:
            raise InvalidValueError("a microcontroller's --precision is float32 or int8")
        if precision == "int8" and not calibrate:
            raise InvalidValueError(
                "--precision int8 needs --calibrate inputs.npz, with typical inputs. "
                "--weights int8 needs none"
            )
        if weights not in (None, *_WEIGHTS[precision]):
            raise InvalidValueError(f"--precision {precision} does not go with --weights {weights}")
        if keep and precision == "float32" and weights in (None, "float32"):
            raise InvalidValueError("--keep goes with a narrow --precision or --weights")
        samples = Samples.read(calibrate) if calibrate else None
        return cls(precision, keep, samples, platform.machine, platform.is_bare)

    def keeps(self, node: Node) -> bool:
        """A pattern that matches a module also matches those inside it."""
        name = module_of(node.location)
        return any(fnmatchcase(name, own + end) for own in self.keep for end in ("", ".*"))

    def kind_for(self, node: Node, asked: Kind | None) -> Kind | None:
        """How the weights of a product or a table are stored, if `--weights` asked for that. Those
        of a calibrated product become bytes later."""
        if self.precision == "int8":
            return KINDS["int8" if isinstance(node.op, Take) else "bfloat16"]
        kind = asked or (None if self.precision == "float32" else Kind(BFLOAT16))
        if not kind or not self.keeps(node):
            return kind
        return {4: KINDS["int8"], 8: Kind(BFLOAT16)}.get(kind.bits)

    def check_patterns(self, graphs: Sequence[Graph]) -> None:
        products = [x for graph in graphs for x in with_regions(graph.nodes()) if _is_product(x)]
        for pattern in self.keep:
            if not any(map(self._replace(keep=[pattern]).keeps, products)):
                raise InvalidValueError(
                    f"--keep {pattern} matches no module that has a product. Those are: "
                    + (listing(dict.fromkeys(module_of(x.location) for x in products), 8) or "none")
                )

    def _calls(
        self, model: Model, state: StateLayout, traced: Traced, held: Mapping[Node, int]
    ) -> Calls | None:
        """With the samples, or else with the example. Each starts from a new state."""
        block = np.zeros(state.size, np.uint8)
        for offset, start in state.starts.items():
            block[offset : offset + start.nbytes] = start.reshape(-1).view(np.uint8)
        kept = [np.ndarray(cast(Any, x.shape), x.dtype.numpy, block, at) for x, at in held.items()]
        pairs = list(zip(traced.names, traced.graph.inputs, strict=True))[bool(held) :]
        kinds = {name: (x.dtype.numpy, len(x.shape)) for name, x in pairs}
        try:
            samples = self.samples.of(kinds) if self.samples else [model.example_inputs()]
        except NoExample:
            return None
        arguments = [[*[block] * bool(held), *own.values(), *kept] for own in samples]
        return Calls(self.samples.path if self.samples else None, traced, arguments)

    def _may_be_bytes(self, node: Node, graph: Graph) -> bool:
        if not _is_product(node) or self.keeps(node) or not (weights := weights_of(node)):
            return False
        array = held_by(weights)[2]
        # The sums must fit in 32 bits.
        is_short = 0 < array.size < array.shape[-1] << 16
        return is_observable(node.args[0], graph) and is_short and bool(np.isfinite(array).all())

    def applied(
        self,
        model: Model,
        state: StateLayout,
        graph: Graph,
        traced: Traced,
        held: Mapping[Node, int],
    ) -> Graph:
        """Under int8, a product that cannot be of bytes, or is kept, is in bfloat16. On a
        microcontroller, only its weights are."""
        calls = partial(self._calls, model, state, traced, held)
        if not self.is_bare:
            graph = move_outliers(graph, calls, bool(self.samples))
        if self.precision == "float32":
            return graph
        if self.precision == BFLOAT16.name:
            return _with_precisions(graph, lambda x: None if self.keeps(x) else _HALVES)
        products = {x for x in graph.nodes() if self._may_be_bytes(x, graph)}
        factors = list(dict.fromkeys(x.args[0] for x in graph.nodes() if x in products))
        seen = own.observe(graph, factors) if factors and (own := calls()) else {}
        byte, core = dot_byte(self.machine), self.machine * self.is_bare

        def choose(node: Node) -> Precision | None:
            if node in products and node.args[0] in seen:
                return Precision(byte, seen[node.args[0]], True, core)
            return None if self.is_bare else _HALVES

        return _with_precisions(graph, choose)
