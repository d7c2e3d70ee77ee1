"""Libraries for Cortex-M, run under QEMU beside eager PyTorch."""

import math
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from elftools.elf.elffile import ELFFile
from support import assert_same, cli, run

EXAMPLE = Path(__file__).parents[2] / "examples/microcontroller"
# Each core's board, and the flags that its vendors' kits give a compiler.
BOARDS = {
    "cortex-m4": ("mps2-an386", "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"),
    "cortex-m55": ("mps3-an547", "-mcpu=cortex-m55 -mthumb -mfloat-abi=hard"),
}
GCC = "arm-none-eabi-gcc"
# It paints the stack first, and so can say how deep a call went.
MAIN = """
#include "t.h"
void print(const char*);
void print_number(uint32_t);
static char workspace[WORKSPACE + 1];
static t_context context = {workspace + 1, WORKSPACE};
DATA
int main(void) {
  volatile char* top = __builtin_frame_address(0);
  for (int i = 256; i < 100000; i++) top[-i] = 0x5a;
  if (CALL) return print(t_last_error()), 1;
  int depth = 99999;
  while (top[-depth] == 0x5a) depth--;
  print_number(depth), print(" "), print_number(T_STACK_BYTES);
  for (DLTensor* out = outputs; out->data; out++)
    for (int i = 0; i < sizes[out - outputs]; i++)
      print(i ? " " : "\\n"), print_number(((uint8_t*)out->data)[i]);
  return 0;
}
"""


def in_c(x, name):
    """The lines that define an array's memory, and its DLTensor."""
    base = x if x.base is None else x.base
    words = np.frombuffer(base.tobytes("A") + bytes(-base.nbytes % 8), np.uint64)
    numbers = [*x.shape, *(s // x.itemsize for s in x.strides), 0]
    code = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[x.dtype.kind]
    lines = f"uint64_t {name}[] = {{{', '.join(f'{w}u' for w in words)}}};\n"
    lines += f"int64_t {name}_sizes[] = {{{str(numbers)[1:-1]}}};\n"
    members = f"{x.ndim}, {{{code}, {8 * x.itemsize}, 1}}, {name}_sizes, {name}_sizes + {x.ndim}"
    return lines, f"{{{name}, {{kDLCPU}}, {members}, {x.ctypes.data - base.ctypes.data}}}"


def with_gcc(flags):
    return GCC, *flags, "-nostartfiles", "--specs=nano.specs", "-Wl,-z,noexecstack"


def with_clang(flags):
    """It borrows newlib and the compiler's helpers from GCC's kit."""
    paths = (run(GCC, *flags, f"-print-file-name={x}").strip() for x in ("libm.a", "libgcc.a"))
    libraries = [f"-L{Path(path).parent}" for path in paths]
    return "clang", "--target=arm-none-eabi", *flags, "-fuse-ld=lld", "-nostdlib", *libraries


def on_board(folder, target, call, inputs, like, workspace="0", fails=False, kit=with_gcc):
    """`call` names the arrays as `inputs` and `outputs`."""
    ins = [in_c(x, f"in{k}") for k, x in enumerate(inputs)]
    outs = [in_c(np.zeros(x.shape, x.dtype), f"out{k}") for k, x in enumerate(like)]
    data = "".join(lines for lines, _ in ins + outs)
    for name, own in (("inputs", ins), ("outputs", outs)):
        data += f"DLTensor {name}[] = {{{', '.join(tensor for _, tensor in own)}, {{0}}}};\n"
    data += f"int sizes[] = {{{', '.join(str(x.nbytes) for x in like)}}};"
    text = MAIN.replace("WORKSPACE", workspace).replace("CALL", call).replace("DATA", data)
    (folder / "main.c").write_text(text)
    board, flags = BOARDS[target]
    sources = ("main.c", EXAMPLE / "board.c", "dist/libt.a", "-T", EXAMPLE / "board.ld")
    link = ("-lm", "-lc_nano", "-lgcc", "-Wl,--gc-sections,--fatal-warnings", "-o", "a.elf")
    run(*kit(flags.split()), "-Os", "-ffreestanding", "-Idist", *sources, *link, cwd=folder)
    qemu = f"qemu-system-arm -M {board} -nographic -semihosting -kernel a.elf </dev/null 2>&1"
    said = run("sh", "-c", qemu, cwd=folder, fails=fails)
    if fails:
        return said
    stack, *rows = (np.array(line.split(), int) for line in said.splitlines())
    assert stack[0] <= stack[1] < 4 * stack[0]
    pairs = zip(rows, like, strict=True)
    return [row.astype(np.uint8).view(x.dtype).reshape(x.shape) for row, x in pairs]


def flash_bytes(path):
    with path.open("rb") as file:
        return ELFFile(file).get_section_by_name(".text")["sh_size"]


@pytest.mark.slow
def test_the_example(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    said = run(EXAMPLE / "run.sh", tmp_path, env={**os.environ, "PATH": path})
    eager, board = (
        np.array(x.split(), int) for x in re.findall(r"^(?:eager|board):(.*)", said, re.M)
    )
    assert eager.max() > 2 * eager.min() and np.abs(board - eager).max() < 5000
    assert "chains of layers" in said and "plain loops" not in said
    assert flash_bytes(tmp_path / "tiny.elf") < 40_000
    used = set(run("nm", "-u", "--format=just-symbols", tmp_path / "dist/libtiny.a").split())
    assert {x for x in used if not x.startswith(("tiny_", "__aeabi_"))} <= {
        *("strlen", "strcmp", "strchr", "memcmp", "memcpy", "memset")
    }


def test_one_operator(tmp_path):
    (tmp_path / "ops.py").write_text(
        "import opsmith as ops\n"
        "@ops.ufunc(dtypes='float32')\n"
        "def swiglu(x, gate, *, beta=1.0): return x * gate * ops.sigmoid(beta * gate)\n"
    )
    cli("build", "ops.py", "--target", "cortex-m4", "--name", "t", "-o", "dist", cwd=tmp_path)
    sections = run("readelf", "-SW", tmp_path / "dist/libt.a")
    assert sum(int(n, 16) for n in re.findall(r"] \.text\S* +\w+ +\w+ \w+ (\w+)", sections)) < 8000
    rng = np.random.default_rng(0)
    x, gate = rng.standard_normal((5, 6), np.float32).T[::-2], rng.standard_normal(5, np.float32)
    wanted, call = (
        x * gate / (1 + np.exp(-2 * gate)),
        "t_swiglu_out(0, inputs, inputs + 1, 2, outputs)",
    )
    (got,) = on_board(tmp_path, "cortex-m4", call, [x, gate], [wanted])
    np.testing.assert_allclose(got, wanted, rtol=1e-6)
    said = on_board(tmp_path, "cortex-m4", call, [x, gate[:4]], [wanted], fails=True)
    assert "cannot broadcast (x=float32[3, 5], gate=float32[4], beta=a float, " in said


@pytest.mark.parametrize("target", BOARDS)
def test_floats_cross_to_and_from_other_compilers_code(target, tmp_path):
    """As a keyword, as libm's arguments and results, and as those of the compiler's helpers."""
    (tmp_path / "ops.py").write_text(
        "import opsmith as ops\n"
        "@ops.ufunc(dtypes='float32')\n"
        "def f(x, *, by=1.0):\n"
        "    wide = x.astype('float64')\n"
        "    halves = x.astype('float16') * 3, (wide / 3).astype('float16')\n"
        "    from_libm = ops.lgamma(wide) + ops.sqrt(wide)\n"
        "    return ops.cbrt(x) * by, from_libm, x.astype('int64'), *halves\n"
    )
    cli("build", "ops.py", "--target", target, "--name", "t", "-o", "dist", cwd=tmp_path)
    x = np.float32([8, 27, 0.3, 1234.5])
    wide = x.astype("f8")
    wanted = [np.cbrt(x) * 2.5, np.vectorize(math.lgamma)(wide) + np.sqrt(wide), x.astype("i8")]
    wanted += x.astype("f2") * 3, (wide / 3).astype("f2")
    call = f"t_f_out(0, inputs, 2.5, {', '.join(f'outputs + {k}' for k in range(5))})"
    for kit in (with_gcc, with_clang):
        found = on_board(tmp_path, target, call, [x], wanted, kit=kit)
        for got, own in zip(found, wanted, strict=True):
            assert_same(got, own, ulps=2)
    assert "vmul.f32" in run("arm-none-eabi-objdump", "-d", tmp_path / "dist/libt.a")


class Everything(torch.nn.Module):
    """One of each kind of step, with a state and a batch that may vary."""

    def __init__(self):
        super().__init__()
        self.up = torch.nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)
        self.line = torch.nn.Conv1d(4, 3, 3, dilation=2, padding=3)
        self.dense, self.table = torch.nn.Linear(6, 300), torch.nn.Embedding(9, 5)
        self.register_buffer("taps", torch.randint(-128, 128, (3, 4, 2, 2), dtype=torch.int8))
        self.register_buffer("calls", torch.ones(3))

    def forward(self, x, ids):
        self.calls.add_(1)
        wide, whole = self.dense(x), (x * 30).to(torch.int32)
        return (
            *(self.up(x), self.line(x[:, :, 0]), F.layer_norm(wide, [300]).softmax(-1)[..., :3]),
            *(
                wide @ wide.mT,
                x.cumsum(2),
                x.argmax(1),
                x.var((0, 2)),
                x.half() * 3,
                x.abs().sqrt(),
            ),
            (F.conv2d(whole, self.taps.int()) // 128).clamp(-128, 127).to(torch.int8),
            *(self.table(ids), torch.zeros(9).index_add(0, ids, x[0, 0, 0, :4]), self.calls * 2),
        )


@pytest.mark.parametrize(
    "target", ["cortex-m55", pytest.param("cortex-m4", marks=pytest.mark.slow)]
)
def test_each_kind_of_step(target, tmp_path):
    torch.manual_seed(0)
    model, x, ids = Everything().eval(), torch.randn(3, 4, 5, 6), torch.tensor([8, 0, 3, 3])
    shapes = [{0: torch.export.Dim("batch", max=4)}, None]
    torch.export.save(
        torch.export.export(model, (x, ids), dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    cli("build", "m.pt2", "--target", target, "--name", "t", "-o", "dist", cwd=tmp_path)
    model.calls.fill_(1)
    with torch.no_grad():
        wanted = [y.numpy() for y in model(x, ids)]
    outputs = ", ".join(f"outputs + {k}" for k in range(len(wanted)))
    call = f"({{ static uint64_t state[64]; t_state_init(state) || t_forward_out(&context, state, inputs, inputs + 1, {outputs}); }})"  # noqa: E501
    inputs, room = [x.numpy().copy(), ids.numpy().copy()], "T_FORWARD_WORKSPACE_BYTES"
    for got, own in zip(
        on_board(tmp_path, target, call, inputs, wanted, room), wanted, strict=True
    ):
        np.testing.assert_allclose(got, own, rtol=2e-5, atol=2e-6 * np.abs(own).max())
    said = on_board(tmp_path, target, call, inputs, wanted, "100", fails=True)
    assert "the workspace has 100 bytes" in said
    inputs[1][2] = 9
    assert "out of" in on_board(tmp_path, target, call, inputs, wanted, room, fails=True)


def test_what_a_microcontroller_lacks(tmp_path):
    def built(body, **options):
        (tmp_path / "ops.py").write_text(
            "import opsmith as ops, numpy as np\n@ops.compile\n"
            f"def f(x: ops.Tensor([8], 'float32')): return {body}\n"
        )
        command = ("build", "ops.py", "--target", "cortex-m4", "-o", "dist")
        return cli(*command, cwd=tmp_path, **options)

    assert "ops.py:3: sort is not built for a microcontroller" in built("np.sort(x)", fails=True)
    assert "it calls lgamma_r, so link your libm" in built("ops.lgamma(x)")
