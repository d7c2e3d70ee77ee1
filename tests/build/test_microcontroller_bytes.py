"""Models of bytes on Cortex-M, under QEMU, beside ONNX Runtime, eager PyTorch and the host."""

import os
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from support import cli
from test_microcontroller import BOARDS, on_board
from torch import nn

import opsmith as ops

SEEDS = range(16 if "SWEEP" in os.environ else 2)
ROOM = "T_FORWARD_WORKSPACE_BYTES"


class Net:
    """A graph in the QDQ form. Its scales are powers of two, so ONNX Runtime's floats are exact,
    and halves are common. A tensor is its name and its shape, without the batch."""

    def __init__(self, seed, byte):
        self.rng, self.byte, self.nodes, self.constants = np.random.default_rng(seed), byte, [], []

    def node(self, op, *inputs, **attributes):
        names = []
        for x in inputs:
            if not isinstance(x, str):
                self.constants.append(numpy_helper.from_array(x, f"c{len(self.constants)}"))
            names.append(x if isinstance(x, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def rounded(self, x, shape, relu=False):
        zero = self.rng.choice([-128, -77] if relu else [0, -6, 9]) + 128 * (self.byte is np.uint8)
        grid = np.array(1 / 32, "f4"), np.array(zero, self.byte)
        self.codes = self.node("QuantizeLinear", self.node("Relu", x) if relu else x, *grid)
        return self.node("DequantizeLinear", self.codes, *grid), shape

    def learned(self, *shape):
        levels = self.rng.integers(-128, 128, shape, np.int8)
        power = np.ceil(np.log2(64 * np.sqrt(levels[0].size)))
        scales = np.float32(2.0 ** (self.rng.integers(0, 2, len(levels)) - power))
        bias = self.rng.integers(-2000, 2000, len(levels), np.int32)
        pairs = (levels, scales), (bias, scales / 32)
        return [self.node("DequantizeLinear", *own, axis=0) for own in pairs]

    def conv(self, x, outputs, taps=(1, 1), stride=1, dilation=1, groups=1, pads=None, relu=False):
        channels, *image = x[1]
        reach = [(n - 1) * dilation for n in taps]
        pads = pads or [n // 2 for n in reach] + [n - n // 2 for n in reach]
        sizes = [
            (n + pads[d] + pads[d + len(taps)] - reach[d] - 1) // stride + 1
            for d, n in enumerate(image)
        ]
        steps = {"strides": [stride] * len(taps), "dilations": [dilation] * len(taps)}
        weights = self.learned(outputs, channels // groups, *taps)
        y = self.node("Conv", x[0], *weights, pads=pads, group=groups, **steps)
        return self.rounded(y, (outputs, *sizes), relu)

    def depthwise(self, x, taps=(3, 3), **options):
        return self.conv(x, x[1][0], taps, groups=x[1][0], **options)

    def add(self, a, b):
        return self.rounded(self.node("Add", a[0], b[0]), a[1])

    def pool(self, x, op, taps, stride):
        y = self.node(op, x[0], kernel_shape=[taps] * 2, strides=[stride] * 2)
        return self.rounded(y, (x[1][0], *((n - taps) // stride + 1 for n in x[1][1:])))

    def dense(self, x, outputs):
        flat = self.node("Flatten", x[0]) if x[1][1:] else x[0]
        y = self.node("Gemm", flat, *self.learned(outputs, np.prod(x[1])), transB=1)
        return self.rounded(y, (outputs,))

    def check(self, folder, target, given, results):
        """The board gives just ONNX Runtime's bytes. Returns what the build printed."""
        types = map(helper.np_dtype_to_tensor_dtype, (given.dtype, np.dtype(self.byte)))
        first = helper.make_tensor_value_info("x", next(types), given.shape)
        own = next(types)
        last = [helper.make_tensor_value_info(x, own, None) for x in results]
        graph = helper.make_graph(self.nodes, "net", [first], last, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
        onnx.save(model, folder / "m.onnx")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(folder / "m.onnx", options)
        wanted = session.run(None, {"x": np.ascontiguousarray(given)})
        said = cli("build", "m.onnx", "--target", target, "--name", "t", "-o", "dist", cwd=folder)
        outputs = ", ".join(f"outputs + {k}" for k in range(len(wanted)))
        call = f"t_forward_out(&context, inputs, {outputs})"
        for got, own in zip(
            on_board(folder, target, call, [given], wanted, ROOM), wanted, strict=True
        ):
            assert len(np.unique(own)) > min(8, own.size // 4)
            np.testing.assert_array_equal(got, own)
        return said


def printed(said, label):
    return int(re.search(rf"([\d,]+)  {label}", said)[1].replace(",", ""))


def chains(folder):
    return sum("Chain::Stage" in x.read_text() for x in (folder / "dist/src/kernels").iterdir())


@pytest.mark.parametrize("target", BOARDS)
def test_sizes_round_each_tile(target, tmp_path):
    """MR is 3, NR 2 or 4, a step of K 4 or 16, and a depthwise vector 4 or 8."""
    net = Net(0, np.int8 if target == "cortex-m4" else np.uint8)
    x = net.conv(net.rounded("x", (3, 40, 14)), 7, (3, 3), relu=True)
    x = net.depthwise(net.conv(net.depthwise(x), 8), stride=2)
    x = net.add(net.conv(net.conv(x, 16, relu=True), 8, (3, 3)), x)
    x = net.depthwise(net.conv(x, 9, (2, 2), dilation=2, pads=[1, 0, 0, 1]), (5, 2))
    x = net.pool(net.conv(net.conv(x, 15), 17), "MaxPool", 2, 1)
    x = net.pool(net.conv(net.conv(x, 64, (3, 3)), 259), "AveragePool", 2, 2)
    x = net.conv(net.conv(x, 4, stride=2), 5, (2, 1), pads=[0] * 4)
    net.conv(x, 33)
    given = net.rng.integers(-200, 200, (2, 3, 40, 14)).astype("f4") / 64
    said = net.check(tmp_path, target, given[:, :, ::-1], [net.codes])
    assert chains(tmp_path) == 1 and "plain loops" not in said
    assert printed(said, "of workspace") < 20 * 5 * 259


@pytest.mark.slow
@pytest.mark.parametrize("target", BOARDS)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_nets(seed, target, tmp_path):
    """Results from the middle cut its chains, and a convolution in groups runs between them."""
    net = Net(seed, (np.int8, np.uint8)[seed % 2])
    rng, results, has_groups = net.rng, [], False

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shape = pick(1, 3, 4), *rng.integers(20, 30, 1 + (seed % 4 != 3)).tolist()
    given = rng.integers(0, 256, (2, *shape)).astype(net.byte)
    grid = np.array(1 / 64, "f4"), np.array(3 + 128 * (seed % 2), net.byte)
    x = net.node("DequantizeLinear", "x", *grid), shape
    for _ in range(12):
        channels, *image = x[1]
        taps, outputs = [pick(1, 1, 2, 3, 5) for _ in image], pick(2, 3, 4, 8, 9, 16, 24, 31, 40)
        options = {"dilation": pick(1, 1, 2), "relu": pick(True, False)}
        match pick("conv", "conv", "depthwise", "skip", "pool", "groups"):
            case "depthwise":
                x = net.depthwise(x, taps, stride=pick(1, 2), **options)
            case "skip":
                x = net.add(net.conv(x, channels, taps, **options), x)
            case "pool" if len(image) == 2 and min(image) > 4:
                x = net.pool(x, pick("MaxPool", "AveragePool"), pick(2, 4), pick(1, 2))
            case "groups" if channels % 2 == 0:
                x, has_groups = net.conv(x, 2 * channels, taps, groups=2, **options), True
            case _:
                x = net.conv(x, outputs, taps, pick(1, 1, 2), **options)
        results += [net.codes] * pick(0, 0, 1)
    x = net.conv(x, 2, [1] * len(image))
    net.dense(net.dense(x, pick(17, 128, 150)), pick(11, 12, 13))
    said = net.check(tmp_path, target, given, [*results, net.codes])
    assert ("plain loops" in said) == has_groups


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(16, 20, 3, 1, 1), nn.ReLU6(), nn.Conv2d(20, 16, 1))
        self.last = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, 2), nn.ReLU())
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.first(x)
        return self.head(self.last((self.block(x) + x).relu()).mean((2, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("target", BOARDS)
def test_a_calibrated_model_agrees_with_the_host(target, tmp_path):
    torch.manual_seed(0)
    model, samples = Residual().eval(), torch.randn(8, 3, 3, 32, 18) * 4
    shapes = [{0: torch.export.Dim("batch", max=4)}]
    program = torch.export.export(model, (samples[0],), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    np.savez(tmp_path / "inputs.npz", x=samples)
    command = "build", "m.pt2", "--precision", "int8", "--calibrate", "inputs.npz", "--name", "t"
    said = cli(*command, "--target", target, "-o", "dist", cwd=tmp_path)
    assert chains(tmp_path) == 1 and "elementwise" not in said
    assert printed(said, "of workspace") < 32 * 18 * 16  # which is one image of bytes
    x, wanted = samples[1].numpy().copy(), model(samples[1]).detach().numpy()
    call = "t_forward_out(&context, inputs, outputs)"
    (got,) = on_board(tmp_path, target, call, [x], [wanted], ROOM)
    assert np.linalg.norm(got - wanted) < 0.01 * np.linalg.norm(wanted)
    cli(*command, "--target", "native", "-o", "host", cwd=tmp_path)
    host = ops.load(tmp_path / "host").forward(x)
    assert np.linalg.norm(got - host) < 1e-4 * np.linalg.norm(host)


class Mixed(nn.Module):
    """Chains among other kernels, with a state, a dynamic length and several inputs."""

    def __init__(self):
        super().__init__()
        self.first, self.kept = nn.Conv1d(4, 12, 5, padding=2), nn.Linear(12, 12)
        self.up, self.down = nn.Linear(12, 30), nn.Linear(30, 12)
        self.tokens = nn.Sequential(nn.Linear(6, 21), nn.ReLU(), nn.Linear(21, 5))
        self.register_buffer("last", torch.ones(2, 11, 12))

    def forward(self, x, tokens):
        x = self.first(x).mT + self.last
        self.last.copy_(x)
        x = x + self.down(nn.functional.gelu(self.up(nn.functional.layer_norm(x, [12]))))
        return self.kept(x), self.tokens(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("target", BOARDS)
@pytest.mark.parametrize("options", ["--precision int8 --keep kept", "--weights int8"])
def test_bytes_among_floats(options, target, tmp_path):
    torch.manual_seed(0)
    model, x, tokens = Mixed().eval(), torch.randn(16, 2, 4, 11), torch.randn(16, 1, 7, 6)
    shapes = [None, {1: torch.export.Dim("length", max=9)}]
    program = torch.export.export(model, (x[0], tokens[0]), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    np.savez(tmp_path / "inputs.npz", x=x, tokens=tokens)
    command = f"build m.pt2 {options} --calibrate inputs.npz --name t -o dist --target {target}"
    said = cli(*command.split(), cwd=tmp_path)
    slow = re.findall(r"(\S+) \(aten", said)
    assert slow == ["kept"] * ("keep" in options)
    model.last.fill_(1)
    inputs = x[1], tokens[1, :, :5]
    with torch.no_grad():
        wanted = [y.numpy() for y in model(*inputs)]
    arguments = "&context, state, inputs, inputs + 1, outputs, outputs + 1"
    call = f"({{ static uint64_t state[256]; t_state_init(state) || t_forward_out({arguments}); }})"
    found = on_board(tmp_path, target, call, [y.numpy().copy() for y in inputs], wanted, ROOM)
    for got, own in zip(found, wanted, strict=True):
        assert np.linalg.norm(got - own) < 0.02 * np.linalg.norm(own)
