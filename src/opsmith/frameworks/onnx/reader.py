"""Traces an ONNX graph, node by node. An operator with no row is expanded by its definition."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import onnx
from onnx import defs, helper, version_converter

from opsmith.errors import FileError, NeedsProcedure, OpsmithError, TraceError, listing
from opsmith.frameworks.onnx import files
from opsmith.frameworks.onnx.narrow_types import Coded, type_named, type_of, typed
from opsmith.frameworks.onnx.operands import Call, knowledge
from opsmith.frameworks.onnx.table import ROWS, Row
from opsmith.frontend.tracing.trace import current, refusal
from opsmith.frontend.tracing.value import Value, as_tuple, lift
from opsmith.models.model import ModuleLocation

OLDEST, NEWEST = 11, 29  # of the opsets
_FAMILIES = """arranging control_flow detection elementwise fused indexed layers quantised random
    recurrent reductions resampling signals""".split()
for _family in _FAMILIES:
    import_module(f"opsmith.frameworks.onnx.rows.{_family}")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets_of(owner: Any) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in owner.opset_import}


def _name_of(node: onnx.NodeProto) -> str:
    return f"{_domain(node.domain)}.{node.op_type}".lstrip(".")


@cache
def _schema(operator: str, version: int, domain: str) -> Any:
    try:
        return defs.get_schema(operator, version, domain)
    except defs.SchemaError:
        return None


def _schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:
    return _schema(node.op_type, opsets.get(domain := _domain(node.domain), 0), domain)


def _is_outdated(node: onnx.NodeProto, opsets: Mapping[str, int]) -> bool:
    """Whether its meaning had changed by the oldest opset that we read."""
    own, oldest = _schema_of(node, opsets), _schema_of(node, {"": OLDEST})
    return bool(own and oldest and own.since_version < oldest.since_version)


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """If ONNX cannot convert an old file, the nodes in the way are listed later."""
    opsets = _opsets_of(model)
    outdated = {x.op_type for x in files.every_node(model.graph) if _is_outdated(x, opsets)}
    if not outdated or ("Scan" in outdated and opsets[""] < 9):  # it would drop the batch
        return model
    try:
        return version_converter.convert_version(model, OLDEST)
    except (RuntimeError, ValueError, version_converter.ConvertError):
        return model


def _type_proto(x: Any) -> Any:
    if not isinstance(x, Value):
        return onnx.TypeProto().SerializeToString()
    shape = [n if isinstance(n, int) else None for n in x.node.shape]
    own = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type_of(x)), shape)
    return own.SerializeToString()


def _definition(
    schema: Any, node: onnx.NodeProto, version: int, inputs: Sequence[Any]
) -> onnx.FunctionProto:
    """An operator may be older than the operators that define it."""
    known = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((x for x in known if x <= version), default=min(known))
    if schema.has_function:
        content = schema.get_function_with_opset_version(version)
    else:
        content = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), list(map(_type_proto, inputs))
        )
    if not content:
        raise refusal("ONNX does not define it for these operands")
    return cast(onnx.FunctionProto, onnx.FunctionProto.FromString(content))


def at_place(place: ModuleLocation | None, error: OpsmithError) -> str:
    return f"{place}: {str(error).removeprefix(f'{place}: ')}" if place else str(error)


def _unsupported(lines: Iterable[str]) -> TraceError:
    return TraceError("\n  ".join(("it uses what is not supported:", *lines)))


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    values: MutableMapping[str, Any]  # an initializer stays a tensor of the file's until it is read
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # a function's
    caller: ModuleLocation | None = None  # of the function at hand


class Reader:
    """`after_node` gets the place of each node that has been traced."""

    def __init__(
        self, model: onnx.ModelProto, path: Path, after_node: Callable[[ModuleLocation], None]
    ) -> None:
        self._model, self._path, self._after_node = _upgraded(model), path, after_node
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._count = 0
        self.place: ModuleLocation | None = None

    def _own_function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    # What is lacking.

    def _lacks(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> Iterator[str]:
        name, schema = _name_of(node), _schema_of(node, opsets)
        if not _domain(node.domain) and opsets.get("", 0) > min(NEWEST, defs.onnx_opset_version()):
            if opsets[""] > defs.onnx_opset_version() or (schema and schema.since_version > NEWEST):
                yield f"{name} of opset {opsets['']}, which is newer than opsmith or onnx"
        elif _is_outdated(node, opsets):
            yield f"{name} of opset {opsets['']}, which is older than {OLDEST}"
        if not (own := ROWS.get(name)):
            if node.domain == "com.microsoft.nchwc":
                yield "one processor's layout (save the file at ORT_ENABLE_EXTENDED or lower)"
            elif not (schema and (schema.has_function or schema.has_context_dependent_function)):
                yield name
            return
        names = [x.name for x in node.attribute]
        unknown = [x for x in names if x not in own.signature.parameters]
        yield from (f"{name} with the attribute {x}" for x in unknown)
        count = max((k + 1 for k, x in enumerate(node.input) if x), default=0)
        try:
            own.signature.bind(*range(count), **dict.fromkeys({*names} - {*unknown}))
        except TypeError as error:
            yield f"{name} with these {count} inputs and attributes: {error}"
        for x in (x for x in node.attribute if x.name == "to" and not x.ref_attr_name):
            if x.i == onnx.TensorProto.STRING:
                yield f"{name} to strings"

    def _survey(
        self, body: Any, opsets: Mapping[str, int], callers: tuple[Any, ...]
    ) -> Iterator[tuple[str, str]]:
        for node in files.needed_nodes(body):
            if not (function := self._own_function(node)):
                yield from ((x, files.label(node)) for x in self._lacks(node, opsets))
            elif function in callers:
                raise FileError(f"its function {function.name} calls itself")
            else:
                yield from self._survey(function, _opsets_of(function), (*callers, function))
            for graph in files.subgraphs(node):
                yield from self._survey(graph, opsets, callers)
        for x in getattr(body, "sparse_initializer", ()):
            yield "a sparse initializer", x.values.name

    def check_supported(self) -> None:
        lacking = defaultdict(list)
        for what, where in self._survey(self._model.graph, _opsets_of(self._model), ()):
            lacking[what].append(where)
        if lacking:
            raise _unsupported(f"{what}, in {listing(nodes, 8)}" for what, nodes in lacking.items())

    # Tracing.

    def _tensor(self, tensor: onnx.TensorProto) -> Value:
        type_named(tensor.data_type)
        return knowledge().constant(files.array_of(tensor, self._path))

    def _value(self, scope: _Scope, name: str) -> Any:
        if name and name not in scope.values:
            raise FileError(f"nothing gives {name}")
        if isinstance(found := scope.values.get(name), onnx.TensorProto):
            found = scope.values[name] = self._tensor(found)
        return found

    def _attribute(self, scope: _Scope, attribute: onnx.AttributeProto) -> Any:
        match found := helper.get_attribute_value(attribute):
            case onnx.TensorProto():
                return self._tensor(found)
            case onnx.GraphProto():
                return partial(self._graph, found, scope)
            case [bytes(), *_]:
                return [x.decode(errors="replace") for x in found]
        return found.decode(errors="replace") if isinstance(found, bytes) else found

    def _by_row(
        self, row: Row, inputs: list[Any], attributes: dict[str, Any], **context: int
    ) -> list[Any]:
        coded = next((x for x in inputs if isinstance(x, Coded)), None)
        if coded is not None and not (row.takes_codes or row.moves):
            raise refusal(f"it is not supported for {coded.stands_for}")
        given = [Value(x.node) if row.moves and x is not None else x for x in inputs]
        while given and given[-1] is None:
            given.pop()
        context = {name: x for name, x in context.items() if name in row.signature.parameters}
        try:
            results = as_tuple(row.body(*given, **attributes, **context))
        except OpsmithError:
            raise
        except (
            TypeError,
            ValueError,
            IndexError,
            KeyError,
            AttributeError,
            ArithmeticError,
        ) as error:
            raise refusal(f"its inputs or attributes do not suit it: {error!r}") from error

        def finished(x: Any) -> Value:
            own = x if isinstance(x, Coded) or coded is None or not row.moves else coded
            return typed(knowledge().simplified(Value(lift(x).node)), type_of(lift(own)))

        return [None if x is None else finished(x) for x in results]

    def _by_function(
        self, node: onnx.NodeProto, scope: _Scope, inputs: list[Any], place: ModuleLocation
    ) -> list[Any]:
        if function := self._own_function(node):
            defaults = list(function.attribute_proto)
        else:
            schema = _schema_of(node, scope.opsets)
            assert schema
            function = _definition(schema, node, scope.opsets[_domain(node.domain)], inputs)
            defaults = [x.default_value for x in schema.attributes.values() if x.default_value.name]
        wanted = [x for x, name in zip(function.output, node.output, strict=False) if name]
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        attributes = {x.name: x for x in (*defaults, *node.attribute)}
        inner = _Scope({**scope.opsets, **_opsets_of(function)}, values, attributes, place)
        self._nodes(onnx.FunctionProto(node=function.node, output=wanted), inner)
        return [self._value(inner, x) if x in wanted else None for x in function.output]

    def _node(self, node: onnx.NodeProto, scope: _Scope, uses: Counter[str]) -> None:
        self._count += 1
        outer, name = self.place, _name_of(node)
        place = scope.caller or ModuleLocation(f"{files.label(node)} ({name})", self._count)
        self.place = place
        if any(x.ref_attr_name for x in node.attribute):
            node = _resolved(node, scope.attributes)
        with current().at(place):
            inputs = [self._value(scope, x) for x in node.input]
            if self._own_function(node) or name not in ROWS:
                results = self._by_function(node, scope, inputs, place)
            else:
                attributes = {x.name: self._attribute(scope, x) for x in node.attribute}
                version = getattr(_schema_of(node, scope.opsets), "since_version", 1)
                results = self._by_row(
                    ROWS[name], inputs, attributes, version=version, outputs=len(node.output)
                )
                if results and results[0] is not None and node.output:
                    given = {**attributes, "version": version}
                    call = Call(name, inputs, given, uses[node.output[0]] == 1)
                    knowledge().calls.setdefault(results[0].node, call)
            for k, own in enumerate(node.output):
                if own and (k >= len(results) or results[k] is None):
                    raise refusal(f"its result {k} is not supported")
        scope.values.update((x, own) for x, own in zip(node.output, results, strict=False) if x)
        self._after_node(place)
        self.place = outer

    def _nodes(self, body: Any, scope: _Scope) -> None:
        nodes = files.needed_nodes(body)
        uses = Counter(
            (*files.names_of(body.output), *(x for y in nodes for x in files.names_read(y)))
        )
        is_main, refused, untraced = self.place is None, [], set[str]()
        for node in nodes:
            try:
                if not untraced or untraced.isdisjoint(files.names_read(node)):
                    self._node(node, scope, uses)
                    continue
            except TraceError as error:
                if not is_main or isinstance(error, NeedsProcedure):
                    raise
                # Go on with the nodes that do not need this one, to name all that are refused.
                refused.append((self.place, error))
                self.place = None
            untraced.update(node.output)
        if len(refused) == 1:
            self.place, only = refused[0]
            raise only
        if refused:
            raise _unsupported(at_place(*x) for x in refused)

    def _graph(self, graph: onnx.GraphProto, outer: _Scope, *inputs: Value) -> list[Value]:
        values: dict[str, Any] = {x.name: x for x in graph.initializer}
        names = [x.name for x in graph.input if x.name not in values]
        if len(names) != len(inputs):
            raise refusal(f"its subgraph takes {len(names)} inputs, and gets {len(inputs)}")
        values |= zip(names, inputs, strict=True)
        self._nodes(graph, scope := replace(outer, values=ChainMap(values, outer.values)))
        results = [self._value(scope, x.name) for x in graph.output]
        return [typed(knowledge().folder.folded(x, True), type_of(x)) for x in results]

    def traced(self, inputs: Sequence[Value]) -> list[Value]:
        self.place = None
        return self._graph(self._model.graph, _Scope(_opsets_of(self._model), {}), *inputs)


def _resolved(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """A function's node, with the caller's attributes in place of references to them."""
    new = onnx.NodeProto()
    new.CopyFrom(node)
    del new.attribute[:]
    for x in node.attribute:
        if own := given.get(x.ref_attr_name) if x.ref_attr_name else x:
            new.attribute.append(own)
            new.attribute[-1].name = x.name
    return new
