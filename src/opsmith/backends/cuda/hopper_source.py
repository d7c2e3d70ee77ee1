"""Instantiates Hopper's matmul, `native/kernel/gpu_gemm.h`, for one variant."""

from typing import NamedTuple

from opsmith.backends.cpp import braced, storage_type
from opsmith.backends.cuda.schedules import BYTES, MODES, entry_name
from opsmith.ir.dtypes import DType

THREADS, SHARED_BYTES = 384, 227 << 10
_RESERVED_BYTES = 20 << 10  # of shared memory, for the epilogue and the barriers


class Tile(NamedTuple):
    """One block's. A cluster has two blocks at most."""

    rows: int
    cols: int
    cluster_rows: int
    cluster_cols: int
    sharers: int  # consumers that split its rows; with 1 they take tiles by turns
    speed: int  # of its main loop, in TFLOP/s on an H100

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
        Tile(128, 192, 2, 1, 1, 700),
        Tile(64, 128, 1, 1, 1, 390),
    ],
    4: [Tile(128, 128, 1, 1, 2, 55), Tile(128, 64, 1, 1, 2, 48)],
}


def _multiply(cols: int, dtype: DType, transposes: bytes) -> list[str]:
    """One wgmma, whose operands must be listed one by one."""
    count, kind = cols // 2, "bf16" if dtype.name == "bfloat16" else "f16"
    registers = ", ".join(f"%{k}" for k in range(count))
    flags = ", ".join(map(str, transposes))
    outputs = ", ".join(f'"+f"(d[{k}])' for k in range(count))
    body = [
        "#if defined(__CUDACC__)",
        f'asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0;"',
        f'  "wgmma.mma_async.sync.aligned.m64n{cols}k16.f32.{kind}.{kind}"',
        f'  " {{{registers}}}, %{count}, %{count + 1}, adds, 1, 1, {flags}; }}"',
        f'  : {outputs} : "l"(a), "l"(b), "r"(adds));',
        "#else",
        f"wgmma<{flags}, {storage_type(dtype)}>(d, a, b, adds);",
        "#endif",
    ]
    return braced(f"OPS_DEVICE void multiply(f32 (&d)[{count}], u64 a, u64 b, int adds)", body)


def instantiated(epilogue: str, dtype: DType, variant: bytes) -> str:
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
        "kSharedBytes": SHARED_BYTES,
        "kIsAKMajor": 1 - transposes[0],
        "kIsBKMajor": 1 - transposes[1],
    }
    members = [f"static constexpr int {name} = {value};" for name, value in constants.items()]
    members.append(f"using Accumulator = {'f32' if dtype.is_half else 'f64'};")
    members += _multiply(tile.cols, dtype, transposes) if dtype.is_half else ()
    parameters = "const __grid_constant__ Argument p, const __grid_constant__ Factors factors"
    schedule = f"Schedule<{', '.join(map(str, variant))}>"
    lines = [
        *braced("struct GemmTile", members),
        ";",
        f'extern "C" __global__ void __launch_bounds__({THREADS}, 1)',
        f"__cluster_dims__({tile.cluster_rows * tile.cluster_cols}, 1, 1)",
        f"{entry_name(variant)}({parameters}) {{",
        f"  HopperGemm<GemmTile>(factors).run([&](auto chunk) {{ run<{schedule}>(p, chunk); }});",
        "}",
    ]
    return "\n".join([epilogue, "namespace opsmith {", *lines, "}", ""])
