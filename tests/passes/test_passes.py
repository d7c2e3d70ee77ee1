"""Each pass on its own, before and after."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import refused, run_python

import opsmith as ops
from opsmith.backends.tables import CONTROL_KINDS, STEP_KINDS
from opsmith.ir import sizes
from opsmith.ir.dtypes import COMPLEX64, FLOAT16, FLOAT32, FLOAT64
from opsmith.ir.graph import Check, Graph, Node
from opsmith.ir.interpret import interpret
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import ADD, EXP, PRIMITIVES, WHERE
from opsmith.ir.structural import Concat, Matmul, Reshape, Structural, Take, View
from opsmith.ir.verify import Malformed, verify
from opsmith.operators.operator import engine_of
from opsmith.passes import lower as lowering
from opsmith.passes.contract import contract
from opsmith.passes.for_gpu import delay_concats, round_factors
from opsmith.passes.fuse import Policy, fuse
from opsmith.passes.lower import lower
from opsmith.passes.memory import plan_workspace, safe_overwrites
from opsmith.passes.pack import pack_constants
from opsmith.passes.plan import make_plan
from opsmith.passes.ranges import use_ranges
from opsmith.passes.results import cast_results
from opsmith.passes.sink import sink_views

X = np.random.default_rng(0).normal(size=(6, 6)).astype("f4")


def traced(body, dtype="f4"):
    arrays = [(X + k).astype(dtype) for k in range(body.__code__.co_argcount)]
    return engine_of(ops.compile(body)).graph_for(arrays, {}), arrays


def spelled(node):
    if isinstance(node.op, Input):
        return "xyz"[node.op.index]
    if node.number is not None:
        return f"{node.number:g}"
    return f"{node.op.name}({', '.join(map(spelled, node.args))})"


def changes(rewrite, body, before, after=None, dtype="f4"):
    graph, arrays = traced(body, dtype)
    result = verify(rewrite(graph))
    assert [spelled(g.outputs[0]) for g in (graph, result)] == [before, after or before]
    tolerance = 20 * np.finfo(dtype).eps
    for new, old in zip(interpret(result, arrays), interpret(graph, arrays), strict=True):
        np.testing.assert_allclose(new, old, tolerance, tolerance)


def planned(body):
    graph, _ = traced(body)
    return make_plan(graph, fuse(graph, Policy()), None)


def test_contract():
    changes(contract, lambda x, y, z: x * y + z, "add(multiply(x, y), z)", "fma(x, y, z)")
    changes(
        contract, lambda x, y, z: z - x * y, "subtract(z, multiply(x, y))", "fma(negative(x), y, z)"
    )
    changes(contract, lambda x, y: x * x - y * y, "subtract(multiply(x, x), multiply(y, y))")
    changes(contract, lambda x, y: (x * y + x, x * y), "add(multiply(x, y), x)")


def test_use_ranges():
    changes(
        use_ranges,
        lambda x: ops.exp(-abs(x)),
        "exp(negative(abs(x)))",
        "falling_exp(negative(abs(x)))",
    )
    changes(
        use_ranges,
        lambda x: ops.exp(x - x.max(1, keepdims=True)),
        "exp(subtract(x, reduce(x)))",
        "falling_exp(subtract(x, reduce(x)))",
    )
    changes(
        use_ranges, lambda x: ops.exp(x - x.min(1, keepdims=True)), "exp(subtract(x, reduce(x)))"
    )


def test_sink_views():
    changes(sink_views, lambda x, y: (x + y)[1:], "slice(add(x, y))", "add(slice(x), slice(y))")
    changes(
        sink_views, lambda x: (x * 2).ravel(), "reshape(multiply(x, 2))", "multiply(reshape(x), 2)"
    )
    changes(sink_views, lambda x: (x.cumsum(0) + x)[1:], "slice(add(scan(x), x))", dtype="f8")


def test_delay_concats():
    changes(
        delay_concats,
        lambda x, y: -ops.concat([x, y]),
        "negative(concat(x, y))",
        "concat(negative(x), negative(y))",
    )
    changes(delay_concats, lambda x: (-(y := ops.concat([x, x])), y), "negative(concat(x, x))")


def test_round_factors():
    body = lambda x, y: (x + y) @ y
    changes(
        round_factors,
        body,
        "convert(matmul(add(x, y), y))",
        "convert(matmul(cast(add(x, y)), y))",
        "f2",
    )
    changes(round_factors, body, "matmul(add(x, y), y)")


@pytest.mark.parametrize(
    ("body", "dtype", "after"),
    [
        (lambda x: -x, FLOAT32, "negative(x)"),
        (lambda x: -x, FLOAT64, "convert(negative(x))"),
        (lambda x: -x, FLOAT16, "cast(negative(x))"),
        (lambda x: -x, COMPLEX64, "complex(negative(x), 0)"),
        (lambda x: x < 0, FLOAT32, "where(less(x, 0), 1, 0)"),
    ],
)
def test_cast_results(body, dtype, after):
    graph = verify(cast_results(traced(body)[0], [dtype]))
    assert (spelled(graph.outputs[0]), graph.outputs[0].dtype) == (after, dtype)
    np.testing.assert_array_equal(interpret(graph, [X])[0], body(X).astype(dtype.numpy))


@pytest.mark.parametrize(
    ("body", "labels"),
    [
        (lambda x, y: ops.exp(x.T + y) * 2, ["map"]),
        (lambda x: ops.softmax(x) * 2, ["reduce"]),
        (lambda x: x.sum(0, keepdims=True) * x.sum(1, keepdims=True), ["reduce", "map"]),
        (lambda x, y: ops.relu(x @ y + x), ["matmul"]),
        (lambda x, y: (x + 1) @ y, ["map", "matmul"]),
        (lambda x: x[x.argmax(1)] + 1, ["reduce", "take", "map"]),
    ],
)
def test_fuse_and_plan(body, labels):
    assert [step.label for step in planned(body).steps] == labels


def test_split_into_sweeps():
    count = lambda body: len(planned(body).steps[0].kernel.sweeps)
    assert count(lambda x: x.sum(1) + x.max(1)) == 1
    assert count(lambda x: x / x.sum(1, keepdims=True)) == 2
    assert count(lambda x: ops.softmax(x)) == 3


def test_a_product_computes_only_the_rows_that_are_used():
    random = np.random.default_rng(0)
    x, w, b = (random.standard_normal(shape) for shape in ((2, 9, 5), (5, 7), (9, 1)))
    bodies = {
        lambda x, w, b: np.tanh(x @ w + b)[:, -1]: 2 * 7 * 8,
        lambda x, w, b: (x @ w * w[0])[:, 7:1:-2]: 2 * 3 * 7 * 8,
        lambda x, w, b: (y := x @ w)[:, :1] + y.sum(1, keepdims=True): 2 * 9 * 7 * 8,
    }
    for body, written in bodies.items():
        compiled = ops.compile(body)
        np.testing.assert_allclose(compiled(x, w, b), body(x, w, b))
        assert compiled.explain(x, w, b).kernels[0].bytes_written == written


def test_pack_constants():
    weight = np.arange(6 * 32, dtype="f4").reshape(6, 32)
    before = planned(lambda x: x @ weight)
    after = pack_constants(before)
    assert (before.steps[0].kernel.b, after.steps[0].kernel.b) == (FLOAT32, None)
    panels = after.constants[sizes.lone_atom(after.steps[0].reads[1].address)].array
    np.testing.assert_array_equal(np.hstack(panels), weight)
    assert pack_constants(planned(lambda x, y: x @ y)).steps[0].kernel.b is FLOAT32


def test_plan_workspace():
    plan = planned(lambda x: x @ x @ x @ x @ x @ x)
    assert (len(plan.temporaries), len(plan_workspace(plan)[0])) == (4, 2)


def test_safe_overwrites():
    assert safe_overwrites(planned(lambda x, y: x + y.T)) == [{0}]
    assert safe_overwrites(planned(lambda x, y, z: x @ y + z)) == [{2}]
    assert safe_overwrites(planned(lambda x, y: (x + 1) @ y)) == [{0}]


A, B = Node(Input(0, (2, 3)), (), FLOAT32, (2, 3)), Node(Input(1, (4,)), (), FLOAT64, (4,))


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        (Node(ADD, (A,), FLOAT32, (2, 3)), "number of operands"),
        (Node(EXP, (A,), FLOAT32, (2, 4)), "size 3 is not 4"),
        (Node(EXP, (A,), FLOAT32, (6,)), "ranks disagree"),
        (Node.of(EXP, (A,), FLOAT64), "do not follow its rule"),
        (Node.of(PRIMITIVES["gcd"], (A, A), FLOAT32), "not defined for float32"),
        (Node.of(WHERE, (A, A, A), FLOAT32), "needs a bool"),
        (Node.of(Matmul(), (A, A), FLOAT32), "size 3 is not 2"),
        (Node.of(Reshape((7,)), (A,), FLOAT32), "size 6 is not 7"),
        (Node.of(View((1, 0), (3, 2)), (A,), FLOAT64), "changes their dtype"),
        (Node.of(Concat(0), (A, B), FLOAT32), "ranks disagree"),
        (replace(A), "not that input"),
    ],
)
def test_verify(node, problem):
    with pytest.raises(Malformed, match=problem):
        verify(Graph((A, B), (node,)))


def test_verify_names_the_pass(monkeypatch):
    def broken(graph):
        return replace(graph, checks=(Check(graph.outputs[0], ValueError, "?"),))

    monkeypatch.setattr(lowering, "contract", broken)
    graph, _ = traced(lambda x: -x)
    with pytest.raises(Malformed, match="after broken"):
        lower(graph, (), Policy())


def test_a_row_must_be_whole():
    @dataclass(frozen=True)
    class Partial(Structural):
        def result_shape(self, *operands):
            return ()

    with pytest.raises(TypeError, match=r"derivative.*reference"):
        Partial()
    with pytest.raises(AttributeError):
        Take(0).axis = 1


def test_an_unknown_kind_of_step_is_an_error(monkeypatch):
    monkeypatch.setitem(STEP_KINDS, "map", min(CONTROL_KINDS.values()) - 1)
    refused(RuntimeError, "no known kind", lambda: ops.compile(lambda x: -x)(X))


def test_a_body_means_the_same_before_and_after_torch_is_imported():
    script = """
        x = np.arange(6.0).reshape(2, 3)
        def outcome(body):
            try:
                return ops.compile(body)(x).tolist()
            except ops.OpsmithError as error:
                return type(error)
        bodies = (
            lambda x: x.transpose(0, 1), lambda x: x.unsqueeze(0), lambda x: x.sum(dim=0),
            lambda x: x + hasattr(x, "numel"), lambda x: x.float(),
        )
        before = list(map(outcome, bodies))
        import torch
        print(before == list(map(outcome, bodies)), before[0] == x.tolist())
    """
    assert run_python(script) == "True True\n"
