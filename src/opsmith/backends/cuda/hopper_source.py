"""Instantiates Hopper's matmul and attention, `gpu_gemm.h` and `gpu_attention.h`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opsmith.backends.cpp import braced, storage_type
from opsmith.backends.cuda.kernel_source import device_headers
from opsmith.backends.cuda.schedules import BYTES, LAUNCH, MODES, entry_name
from opsmith.ir.dtypes import DType
from opsmith.ir.structural import Attention
from opsmith.native_tables import constant

THREADS, SHARED_BYTES = 384, 227 << 10
_RESERVED_BYTES = 20 << 10  # of shared memory, for the epilogue and the barriers


class Tile(NamedTuple):
    """One block's. A cluster has two blocks at most."""

    rows: int
    cols: int
    cluster_rows: int
    cluster_cols: int
    sharers: int  # consumers that split its rows; with 1 they take tiles by turns
    speed: int  # of its main loop against the other tiles', roughly in TFLOP/s on an H100

    @property
    def words(self) -> tuple[int, ...]:
        """Those of a `HopperTile`."""
        blocks = self.cluster_rows * self.cluster_cols
        whole = self.rows * self.cluster_rows, self.cols * self.cluster_cols
        return *whole, self.speed, blocks, self.sharers


# By the size of the factors' elements.
TILES = {
    2: [
        Tile(128, 128, 2, 1, 1, 680),
        Tile(128, 128, 1, 2, 1, 660),
        Tile(128, 192, 2, 1, 1, 770),
        Tile(128, 256, 2, 1, 2, 790),
        Tile(64, 128, 1, 1, 1, 390),
    ],
    4: [Tile(128, 128, 1, 1, 2, 60), Tile(128, 64, 1, 1, 2, 56)],
}


def _multiply(cols: int, dtype: DType, transposes: Sequence[int]) -> list[str]:
    """One wgmma, whose operands are listed one by one. With only B's flag, A is in registers."""
    count, kind = cols // 2, "bf16" if dtype.name == "bfloat16" else "f16"
    in_memory, flags = len(transposes) == 2, ", ".join(map(str, transposes))
    inputs = ['"l"(a)'] if in_memory else [f'"r"(a[{k}])' for k in range(4)]
    *left, right, adds = (f"%{count + k}" for k in range(len(inputs) + 2))
    a = left[0] if in_memory else f"{{{', '.join(left)}}}"
    registers = ", ".join(f"%{k}" for k in range(count))
    outputs = ", ".join(f'"+f"(d[{k}])' for k in range(count))
    body = [
        "#if defined(__CUDACC__)",
        f'asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, {adds}, 0;"',
        f'  "wgmma.mma_async.sync.aligned.m64n{cols}k16.f32.{kind}.{kind}"',
        f'  " {{{registers}}}, {a}, {right}, adds, 1, 1, {flags}; }}"',
        f'  : {outputs} : {", ".join(inputs)}, "l"(b), "r"(adds));',
        "#else",
        f"wgmma<{storage_type(dtype)}, {flags}>(d, a, b, adds);",
        "#endif",
    ]
    parameters = f"f32 (&d)[{count}], {'u64' if in_memory else 'const u32*'} a, u64 b, int adds"
    return braced(f"OPS_DEVICE void multiply({parameters})", body)


def _unit(
    included: str, members: list[str], blocks: int, variant: bytes, parameters: str, call: str
) -> str:
    """Its struct `Own` has the members."""
    lines = [
        *braced("struct Own", [f"static constexpr int kSharedBytes = {SHARED_BYTES};", *members]),
        ";",
        f'extern "C" __global__ void __launch_bounds__({THREADS}, 1)',
        f"__cluster_dims__({blocks}, 1, 1)",
        *braced(f"{entry_name(variant)}({parameters})", [call]),
    ]
    return "\n".join([included, "namespace opsmith {", *lines, "}", ""])


def attention(op: Attention, dtype: DType, variant: bytes) -> str:
    width = variant[BYTES["Width"]] * constant("kTileSide", LAUNCH)
    members = [
        f"using Element = {storage_type(dtype)};",
        f"static constexpr int kWidth = {width}, kIsCausal = {op.causal:d};",
        f"static constexpr f32 kScale = {(op.scale * math.log2(math.e)).hex()};",
        *_multiply(constant("kAttentionTile", LAUNCH), dtype, (0, 0)),
        *_multiply(width, dtype, (1,)),
    ]
    included, call = device_headers(["gpu_attention.h"]), "HopperAttention<Own>(p).run();"
    return _unit(included, members, 1, variant, "const __grid_constant__ AttentionArgs p", call)


def matmul(epilogue: str, dtype: DType, variant: bytes) -> str:
    """A whole source, from one that defines the epilogue as `run`."""
    tile = TILES[dtype.size][variant[BYTES["TeamBits"]]]
    transposes = bytes(mode == MODES["Transposed"] for mode in variant[BYTES["Modes"] :][:2])
    constants = {
        "kSize": dtype.size,
        "kRows": tile.rows,
        "kCols": tile.cols,
        "kClusterRows": tile.cluster_rows,
        "kClusterCols": tile.cluster_cols,
        "kSharers": tile.sharers,
        "kStages": (SHARED_BYTES - _RESERVED_BYTES) // (128 * (tile.rows + tile.cols)),
        "kIsAKMajor": 1 - transposes[0],
        "kIsBKMajor": 1 - transposes[1],
    }
    members = [f"static constexpr int {name} = {value};" for name, value in constants.items()]
    members.append(f"using Accumulator = {'f32' if dtype.is_half else 'f64'};")
    members += _multiply(tile.cols, dtype, transposes) if dtype.is_half else ()
    parameters = "const __grid_constant__ Argument p, const __grid_constant__ Factors factors"
    schedule = f"Schedule<{', '.join(map(str, variant))}>"
    call = f"HopperGemm<Own>(factors).run([&](auto chunk) {{ run<{schedule}>(p, chunk); }});"
    return _unit(
        epilogue, members, tile.cluster_rows * tile.cluster_cols, variant, parameters, call
    )
