"""Counts the instructions of MLPerf Tiny's four models on a Cortex-M4 and a Cortex-M55, under QEMU.

    python benchmarks/microcontroller.py [model ...] [--target cortex-m4]

The models have those shapes, and random weights. ONNX Runtime quantises them, and its results check
the board's. They take and give int8, with channels last. Instructions are not cycles.
"""

import argparse
import logging
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_static

EXAMPLE = Path(__file__).parents[1] / "examples/microcontroller"
BOARDS = {
    "cortex-m4": ("mps2-an386", "cortex_m4+vfp4d16sp"),
    "cortex-m55": ("mps3-an547", "cortex_m55+mve_fp+fp_armv8d16"),
}
# Under -icount each instruction takes the same time, and a loop of known length finds how long.
COUNTER = """
#include <stdint.h>
void print(const char*);
void print_number(uint32_t);
int infer(void);
extern int8_t result[];
extern const int result_size;

int main(void) {
  volatile uint32_t* systick = (uint32_t*)0xE000E010;
  systick[1] = 0xffffff, systick[2] = 0, systick[0] = 5;
  while (!systick[2]) {}
  uint32_t trips = 5000000, start = systick[2];
  __asm__ volatile("1: subs %0, #1; bne 1b" : "+r"(trips) : : "cc");
  uint32_t middle = systick[2];
  if (infer()) return 1;
  print_number((middle - systick[2]) * 10000000ull / (start - middle));
  for (int i = 0; i < result_size; i++) print(" "), print_number(result[i] + 128);
  return 0;
}
"""
CALL = """
#include "m.h"
static char workspace[M_FORWARD_WORKSPACE_BYTES];
int8_t input[] = {{{elements}}}, result[{size}];
const int result_size = {size};
static int64_t input_shape[] = {{{shape}}}, result_shape[] = {{1, {size}}};
static DLTensor x = {{input, {{kDLCPU}}, {rank}, {{kDLInt, 8, 1}}, input_shape}};
static DLTensor y = {{result, {{kDLCPU}}, 2, {{kDLInt, 8, 1}}, result_shape}};
int infer(void) {{ return m_forward_out(&(m_context){{workspace, sizeof workspace}}, &x, &y); }}
"""


class Net:
    """Writes an ONNX graph. A tensor is its name and its shape, with channels last."""

    def __init__(self, *shape):
        self.rng, self.nodes, self.weights, self.shape = np.random.default_rng(0), [], [], shape
        x = "x", shape
        self.input = self.node("Transpose", [x], shape, perm=[0, 3, 1, 2]) if shape[1:] else x

    def node(self, op, inputs, shape, relu=False, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [x for x, _ in inputs], [name], **attributes))
        return self.node("Relu", [(name, shape)], shape) if relu else (name, shape)

    def learned(self, *shape):
        """Weights and a bias that keep the activations' size."""
        weights = self.rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        for x in (weights, self.rng.normal(0, 0.1, shape[0])):
            self.weights.append(numpy_helper.from_array(x.astype("f4"), f"w{len(self.weights)}"))
        return [(x.name, ()) for x in self.weights[-2:]]

    def conv(self, x, outputs, taps, stride=1, groups=1, relu=True):
        """With TensorFlow's "same" padding."""
        *image, inputs = x[1]
        shape = [-(-n // stride) for n in image]
        pads = [
            max((m - 1) * stride + k - n, 0) for n, m, k in zip(image, shape, taps, strict=True)
        ]
        pads = [n // 2 for n in pads] + [n - n // 2 for n in pads]
        operands = [x, *self.learned(outputs, inputs // groups, *taps)]
        options = {"strides": [stride] * 2, "pads": pads, "group": groups}
        return self.node("Conv", operands, (*shape, outputs), relu, **options)

    def separable(self, x, outputs, stride=1):
        channels = x[1][-1]
        return self.conv(self.conv(x, channels, (3, 3), stride, channels), outputs, (1, 1))

    def dense(self, x, outputs, relu=True):
        return self.node("Gemm", [x, *self.learned(outputs, x[1][-1])], (outputs,), relu, transB=1)

    def classified(self, x, classes):
        pooled = self.node("Flatten", [self.node("GlobalAveragePool", [x], x[1][-1:])], x[1][-1:])
        return self.node("Softmax", [self.dense(pooled, classes, relu=False)], (classes,))


def keywords(net):
    """DS-CNN"""
    x = net.conv(net.input, 64, (10, 4), 2)
    for _ in range(4):
        x = net.separable(x, 64)
    return net.classified(x, 12)


def images(net):
    """ResNet-8"""
    x = net.conv(net.input, 16, (3, 3))
    for outputs, stride in ((16, 1), (32, 2), (64, 2)):
        y = net.conv(net.conv(x, outputs, (3, 3), stride), outputs, (3, 3), relu=False)
        skip = x if stride == 1 else net.conv(x, outputs, (1, 1), stride, relu=False)
        x = net.node("Add", [y, skip], y[1], relu=True)
    return net.classified(x, 10)


def people(net):
    """MobileNetV1 at a quarter of its width"""
    x = net.conv(net.input, 8, (3, 3), 2)
    for outputs in (16, 32, 32, 64, 64, *[128] * 6, 256, 256):
        x = net.separable(x, outputs, 2 if outputs > x[1][-1] > 8 else 1)
    return net.classified(x, 2)


def anomalies(net):
    """A dense autoencoder"""
    x = net.input
    for outputs in (*[128] * 4, 8, *[128] * 4):
        x = net.dense(x, outputs)
    return net.dense(x, 640, relu=False)


MODELS = {
    "ds-cnn": (keywords, (49, 10, 1)),
    "resnet-8": (images, (32, 32, 3)),
    "mobilenet": (people, (96, 96, 3)),
    "autoencoder": (anomalies, (640,)),
}


def quantised(name, path):
    """Saves the model, and returns an input with ONNX Runtime's result for it."""
    body, shape = MODELS[name]
    last, (size,) = body(net := Net(*shape))
    ends = (("x", (1, *shape)), (last, (1, size)))
    ends = ([helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, own)] for x, own in ends)
    graph = helper.make_graph(net.nodes, name, *ends, net.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    samples = iter([{"x": x} for x in net.rng.uniform(-1, 1, (8, 1, *shape)).astype("f4")])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(model, path, reader, per_channel=True)
    model = onnx.load(path)
    (x,), (y,), nodes = model.graph.input, model.graph.output, model.graph.node
    first = next(node for node in nodes if node.op_type == "QuantizeLinear")
    last = next(node for node in nodes if y.name in node.output)
    for end, node in ((x, first), (y, last)):  # its ends become bytes
        end.type.tensor_type.elem_type, node.op_type = onnx.TensorProto.INT8, "Identity"
        del node.input[1:], node.attribute[:]
    del model.graph.value_info[:]
    onnx.save(model, path)
    given, options = net.rng.integers(-128, 128, (1, *shape), np.int8), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return given, onnxruntime.InferenceSession(path, options).run(None, {x.name: given})[0]


def run(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, text=True, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def counted(folder, target, *sources):
    """The instructions of the sources' `infer`, and its result."""
    (folder / "counter.c").write_text(COUNTER)
    board, cpu = BOARDS[target]
    compiler = (sys.executable, "-m", "ziglang", "cc", "-target", "thumb-freestanding-eabihf")
    link = (EXAMPLE / "board.c", "-T", EXAMPLE / "board.ld", "-Wl,--gc-sections", "-o", "a.elf")
    run(*compiler, f"-mcpu={cpu}", "-O2", "counter.c", *sources, *link, cwd=folder)
    qemu = f"qemu-system-arm -M {board} -nographic -semihosting -icount shift=0 -kernel a.elf"
    count, *result = map(int, run(*qemu.split(), cwd=folder).split())
    return count, np.array(result) - 128


def measured(folder, target, given, wanted):
    build = (sys.executable, "-m", "opsmith", "build", "m.onnx", "--name", "m", "-o", "dist")
    said = run(*build, "--target", target, cwd=folder)
    code, weights, workspace, stack = (
        sum(int(n.replace(",", "")) for n in re.findall(rf"([\d,]+)  {label}", said))
        for label in ("dist/libm.a", "weights in", "of workspace", "of stack")
    )
    elements, shape = (", ".join(map(str, x)) for x in (given.ravel(), given.shape))
    call = CALL.format(elements=elements, shape=shape, rank=given.ndim, size=wanted.size)
    (folder / "call.c").write_text(call)
    count, result = counted(folder, target, "-Idist", "call.c", "dist/libm.a")
    return count, code, weights, workspace, stack, np.abs(result - wanted).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--target", action="append", choices=BOARDS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the quantiser's advice
    columns = "instructions", "code", "constants", "workspace", "stack", "levels off"
    print(f"{'':24}", *(f"{x:>12}" for x in columns))
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            example = quantised(name, Path(folder, "m.onnx"))
            for target in options.target or BOARDS:
                row = measured(Path(folder), target, *example)
                print(f"{name:12}{target:12}", *(f"{x:>12,}" for x in row), flush=True)


if __name__ == "__main__":
    main()
