"""Exported models that branch, loop, and have sizes that depend on the data."""

import json
import os
import signal
import threading

import numpy as np
import pytest
import torch
from support import cli, refused, run
from test_microcontroller import on_board
from test_model_checks import built, exported, not_built
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as mapped
from torch.export import Dim
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
ROWS = [{0: Dim("rows", max=50)}, None]


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.layer = function, nn.Linear(8, 8)

    def forward(self, x, n):
        return self.function(self.layer, x, n)


def branches_and_loops(layer, x, n):
    def positive(x):
        return layer(x).sin(), x[x[:, 0] > 0] * 2

    def negative(x):
        return x.cos() * x.shape[0], x[:1] + 1

    def trip(i, x):
        return i + 1, torch.cond(i % 2 == 0, lambda x: layer(x).tanh(), lambda x: x * 0.5, (x,))

    def step(carried, row):
        return layer(carried + row).tanh(), carried.sum()

    either, rows = torch.cond(x.sum() > 0, positive, negative, (x,))
    trips, repeated = while_loop(lambda i, x: i < n, trip, (torch.tensor(0), x))
    last, sums = scan(step, torch.zeros(8), x, reverse=True)
    return either, rows.sum(0), trips, repeated, last, sums, mapped(lambda row: row.flip(0), x)


def sizes_from_data(layer, x, n):
    y, k = x.clone(), n.item()
    y[y < 0] *= 0.1
    picked = layer(x[x[:, 0] > 0])
    scaled = torch.cond((n > 1).item(), torch.sin, torch.cos, (x * x.max().item(),))
    scaled = scaled + x[:, : torch.sym_int(x.max().item() * 2)].sum()
    return y, picked, (picked @ picked.T).sum(1), (x > 1).nonzero(), x[k], x[:k], scaled


def inputs(rows, n, sign=1):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows))
    return x * sign * x.sum().sign(), torch.tensor(n)


def saved(function, folder):
    return exported(Model(function), folder, *inputs(7, 3), dynamic_shapes=ROWS)


def assert_like_eager(library, model, *given):
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(model(*given))
    got = library.forward(*(x.numpy() for x in given))
    got = got if isinstance(got, tuple) else (got,)
    torch.testing.assert_close(list(map(torch.as_tensor, got)), wanted, rtol=1e-4, atol=2e-5)


def eagerly(monkeypatch):
    """PyTorch would compile each branch and loop to run it."""

    def plain_while(test, body, state):
        while test(*state):
            state = body(*state)
        return state

    def plain_scan(step, carried, xs, reverse):
        found = []
        for row in xs.flip(0):
            carried, own = step(carried, row)
            found.append(own)
        return carried, torch.stack(found[::-1])

    monkeypatch.setattr(torch, "cond", lambda test, yes, no, xs: (yes if test else no)(*xs))
    own = {"while_loop": plain_while, "scan": plain_scan}
    for name, plain in (own | {"mapped": lambda f, x: torch.stack(list(map(f, x)))}).items():
        monkeypatch.setitem(globals(), name, plain)


def test_branches_and_loops(tmp_path, monkeypatch):
    path = saved(branches_and_loops, tmp_path)
    library, model = built(path), Model(branches_and_loops)
    eagerly(monkeypatch)
    for given in ((7, 3, 1), (7, 0, -1), (2, 1, -1), (50, 8, 1), (3, -2, 1)):
        assert_like_eager(library, model, *inputs(*given))

    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        library.forward(*map(np.asarray, inputs(2, 2**62)))

    # The same program, with no heap.
    cli("build", path, "--target", "cortex-m55", "--name", "t", "-o", "dist", cwd=tmp_path)
    given = inputs(5, 3)
    wanted = [x.detach().numpy() for x in model(*given)]
    outputs = ", ".join(f"outputs + {k}" for k in range(7))
    call = f"t_forward_out(&context, inputs, inputs + 1, {outputs})"
    arrays, room = [x.numpy().copy() for x in given], "T_FORWARD_WORKSPACE_BYTES"
    found = on_board(tmp_path, "cortex-m55", call, arrays, wanted, room)
    for got, own in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, own, rtol=1e-4, atol=2e-5)


C_CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include "t.h"
int main(void) {
  float x[3][8] = {{1, 2}, {-1}, {3, 0, 5}};
  int64_t n = 2, shape[] = {3, 8};
  DLTensor in[] = {{x, {kDLCPU}, 2, {kDLFloat, 32, 1}, shape}, {&n, {kDLCPU}, 0, {kDLInt, 64, 1}}};
  t_shape found[8];
  t_context context = {0};
  if (t_forward_infer(0, in, in + 1, found, &context.workspace_bytes)) return 1;
  context.workspace = malloc(context.workspace_bytes);
  DLTensor out[8];
  for (int k = 0; k < 8; k++)
    out[k] = (DLTensor){malloc(4096), {kDLCPU}, found[k].ndim, found[k].dtype, found[k].shape};
  if (t_forward_out(&context, in, in + 1, out, out + 1, out + 2, out + 3, out + 4, out + 5,
                    out + 6, out + 7))
    return 2;
  int64_t *sizes = out[7].data, *places = out[3].data;
  printf("%d:", (int)found[3].shape[0]);
  for (int k = 0; k < found[7].shape[0]; k++) printf(" %d", (int)sizes[k]);
  for (int k = 0; k < 2 * sizes[2]; k += 2) printf(" (%d, %d)", (int)places[k], (int)places[k + 1]);
  n = 3;
  printf(" %d", t_forward_out(&context, in, in + 1, out, out + 1, out + 2, out + 3, out + 4,
                              out + 5, out + 6, out + 7));
}
"""


@pytest.mark.slow
def test_sizes_that_depend_on_the_data(tmp_path):
    library, model = built(saved(sizes_from_data, tmp_path), name="t"), Model(sizes_from_data)
    for given in ((7, 3), (7, 0), (2, -1), (50, 49), (1, 0)):
        assert_like_eager(library, model, *inputs(*given))
    assert_like_eager(library, model, -torch.ones(4, 8), torch.tensor(2))  # nothing is picked
    refused(
        ValueError,
        "select.* out of bounds",
        lambda: library.forward(*map(np.asarray, inputs(4, 4))),
    )

    entry, _ = json.loads((tmp_path / "dist/manifest.json").read_text())["operators"]
    assert entry["result_sizes"] == [[1, 0], [2, 0], [3, 0], [5, 0]]
    assert "dimension 0 of out3" in (tmp_path / "dist/t.h").read_text()
    source = C_CALLER.replace("  t_shape", '  t_load_weights("dist/t.weights");\n  t_shape')
    (tmp_path / "main.c").write_text(source)
    run("cc", "main.c", "-Idist", "dist/libt.a", "-lm", "-lpthread", cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path) == "24: 2 2 3 2 (0, 1) (2, 0) (2, 2) 4"


def unbounded(layer, x, n):
    return torch.arange(n.item()) * x[0, 0]


def bounded(layer, x, n):
    torch._check((k := n.item()) <= 20)
    return torch.arange(k) * x[0, 0]


def test_a_result_needs_an_upper_bound(tmp_path):
    line = Model.forward.__code__.co_firstlineno + 1
    not_built(f"control.py:{line}: result 0 .* no upper bound", saved(unbounded, tmp_path))
    library = built(saved(bounded, tmp_path))
    for n in (0, 5, 20):
        assert_like_eager(library, Model(bounded), *inputs(3, n))
    refused(ValueError, "at most 20", lambda: library.forward(*map(np.asarray, inputs(3, 21))))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(6, 8))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, n):
        self.total += x[0]
        row = torch.cond(n % 2 == 0, lambda x: x.sum(0), lambda x: x[n.view(1)][0] * 2, (x,))
        self.rows.index_copy_(0, n.view(1), row[None])
        return self.rows.sum(0) + self.total


@pytest.mark.slow
def test_a_failed_branch_leaves_the_state_as_it_was(tmp_path, monkeypatch):
    library = built(exported(Cached(), tmp_path, *inputs(7, 3), dynamic_shapes=ROWS))
    state, model = library.new_state(), Cached()
    eagerly(monkeypatch)
    for rows, n in ((7, 2), (2, 3), (4, 1), (9, 6), (3, 0)):
        x, n = inputs(rows, n)
        if n >= min(rows, 6):
            with pytest.raises(ValueError, match="out of bounds"):
                library.forward(x.numpy(), n.numpy(), state=state)
        else:
            got = library.forward(x.numpy(), n.numpy(), state=state)
            np.testing.assert_allclose(got, model(x, n), rtol=1e-5, atol=1e-5)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(8, 12, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(24, 20, num_layers=2, bias=False)

    def forward(self, x, h):
        y, (_, memory) = self.lstm(x)
        return memory, *self.gru(y.transpose(0, 1), h)


@pytest.mark.slow
def test_recurrent_layers_take_any_length(tmp_path):
    batch, model = Dim("batch"), Recurrent().eval()
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        example, sizes = (
            (torch.ones(3, 7, 8), torch.ones(2, 3, 20)),
            [{0: batch, 1: Dim("n")}, {1: batch}],
        )
        path = exported(model, tmp_path, *example, dynamic_shapes=sizes)
    library = built(path)
    for count, length in ((3, 7), (1, 1), (2, 40), (37, 3)):
        assert_like_eager(library, model, torch.randn(count, length, 8), torch.randn(2, count, 20))


class Others(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.LSTM(8, 12, proj_size=8),
                nn.GRU(8, 4, bidirectional=True),
                nn.RNN(8, 8, nonlinearity="relu"),
                nn.RNN(8, 8),
            ]
        )

    def forward(self, x):
        for layer in self.layers:
            x, _ = layer(x)
        return x


@pytest.mark.slow
def test_other_recurrent_layers(tmp_path):
    model = Others().eval()
    assert_like_eager(built(exported(model, tmp_path, torch.ones(5, 8))), model, torch.randn(5, 8))
