// Chooses how the threads of a CUDA C++ kernel share its work, and fills the kernel's argument.
#pragma once
#include "device_code.h"
#include "launch.h"
#include "space.h"

namespace opsmith {

constexpr int ceil_log2(i64 n) { return n < 2 ? 0 : 64 - __builtin_clzll(n - 1); }

class Scheduler {
 public:
  Launch<kMaxOperands, kMaxOperands> argument;
  i64 blocks, shared_bytes, scratch_bytes;
  int variant_bytes;

  int threads() const { return 1 << (variant()[kLaneBits] + variant()[kTeamBits]); }
  const u8* variant() const { return argument.g.variant; }
  HostValue* values() { return (HostValue*)(argument.operands + variant_bytes - kModes); }

  // The dimensions are in the order of the last output's memory. `jump` is a further stride of the
  // first operand. With `general`, the code will be among those that cuda/schedules.py ships.
  void map(const DeviceKernel& kernel, Space& space, i64 jump, bool general) {
    const int transposed = jump || !is_narrow(space) ? 0 : transposed_dimension(kernel, space);
    if (transposed) space.move(transposed, 1);
    LaunchGeometry& g = describe(kernel, space, space.rank, transposed ? kTiled : kFlat);
    int width = general && g.variant[kWide] ? 1 : kernel.width;
    // One element at a time keeps a warp's stores together where packs would not.
    bool fits = !transposed || (space.shape[0] % width == 0 && space.shape[1] % width == 0);
    if (!fits || !set_modes(kernel, space, width, jump)) set_modes(kernel, space, width = 1, jump);
    g.variant[kLaneBits] = ceil_log2(kBlockThreads);
    if (!transposed) {
      g.variant[kSteps] = width < kernel.width ? kSingleSteps : kernel.steps;
      g.variant[kRagged] = g.length % width != 0;
      blocks = ceil_div(g.length, kBlockThreads * width * g.variant[kSteps]);
      return;
    }
    g.variant[kSteps] = kTileSide * kTileSide / kBlockThreads / width;
    for (int d = 0; d < 2; d++) g.blocks[d] = divisor(ceil_div(space.shape[d], kTileSide));
    blocks = g.blocks[0].size * g.blocks[1].size * space.count(2, space.rank);
    for (int k = 0; k < space.operands; k++)
      if (is_transposed(kernel, space, k, 1))
        shared_bytes = max(shared_bytes, kernel.size_of(k) * kTileSide * (kTileSide + 1));
  }

  // The inner dimensions are those of one index's slice. `rounds` counts the sort's merges.
  void scatter(const DeviceKernel& kernel, const Space& space, int inner) {
    LaunchGeometry& g = describe(kernel, space, inner, kScatter);
    g.variant[kWidth] = g.variant[kSteps] = 1;
    g.variant[kLaneBits] = ceil_log2(kBlockThreads);
    g.rounds = ceil_div(ceil_log2(g.rows), kMergeBits);
    g.blocks[0] = divisor(g.length);
    scratch_bytes = 2 * g.rows * sizeof(u64);
  }

  // The epilogue of Hopper's matmul, over columns, rows and any batch. The factors come first.
  void epilogue(const DeviceKernel& kernel, const Space& space, int tile, const bool* is_k_major) {
    LaunchGeometry& g = describe(kernel, space, space.rank, kHopper);
    int width = kernel.width;
    if (space.shape[0] % width || !set_modes(kernel, space, width))
      set_modes(kernel, space, width = 1);
    g.variant[kSteps] = kChunkElements / 32 / width;
    g.variant[kTeamBits] = tile;
    for (int k = 0; k < 2; k++) g.variant[kModes + k] = is_k_major[k] ? kVector : kTransposed;
  }

  // Teams and chunks follow the shape alone, and never the strides or the device. `trailing`
  // counts the kept positions inside the reduced ones. `room` is a block's shared memory.
  void reduce(const DeviceKernel& kernel, const Space& space, int inner, i64 trailing, i64 room,
              bool general) {
    LaunchGeometry& g = describe(kernel, space, inner, trailing > 1 ? kAcross : kStreamed);
    const i64 steps = g.variant[kSteps] = kernel.steps;
    i64 packs = g.length, groups = g.rows;
    int width = general && (g.variant[kWide] || trailing > 1) ? 1 : kernel.width;
    int lane_bits, team_bits;
    if (trailing > 1) {
      groups = trailing % width ? g.rows : g.rows / width;
      lane_bits = 8 - min(kernel.scans ? 3 : 5, ceil_log2(groups));
      while (lane_bits && (steps << lane_bits >= 2 * packs || groups << lane_bits >= kPlenty))
        lane_bits--;
      team_bits = 8 - lane_bits;
      if (space.shape[inner] % width || !set_modes(kernel, space, width))
        set_modes(kernel, space, width = 1);
    } else {
      set_modes(kernel, space, width);
      g.variant[kRagged] = g.length % width != 0;
      packs = ceil_div(g.length + g.variant[kRagged] * (width - 1), width);
      lane_bits = max(ceil_log2(ceil_div(packs, steps)), min(3, ceil_log2(packs)));
      const bool holds = packs && 1 << lane_bits <= kMostThreads && !(general && g.variant[kWide]);
      if (holds && !kernel.scans) {
        g.variant[kStrategy] = kResident;
        if (!general) g.variant[kSteps] = ceil_div(packs, 1 << lane_bits);
      } else {
        lane_bits = min(lane_bits, g.length * kernel.kept_bytes > kLargeRow ? 9 : 8);
      }
      team_bits = max(0, 7 - lane_bits);
    }
    g.variant[kLaneBits] = lane_bits;
    g.variant[kTeamBits] = team_bits;
    cut_into_chunks(kernel, ceil_div(packs, steps << lane_bits), ceil_div(groups, 1 << team_bits));
    g.blocks[0] = divisor(ceil_div(g.rows, (trailing > 1 ? width : 1) << team_bits));
    blocks = g.blocks[0].size * g.chunks;
    if (g.variant[kStrategy] == kResident || g.chunks > 1 || !kernel.kept_bytes) return;
    const i64 round_bytes = kernel.kept_bytes * width * steps * threads();
    if (trailing > 1 && g.rounds * round_bytes > kLargeRow) return;
    g.cached_rounds = min<i64>(g.rounds, max<i64>(room, 0) / round_bytes);
    shared_bytes = g.cached_rounds * round_bytes;
  }

 private:
  static constexpr int kChunkElements = 8 * kBoxSide;  // of one warp, in gpu_gemm.h
  static constexpr i64 kFewBlocks = 128, kEnoughBlocks = 1024;
  static constexpr i64 kPlenty = 2 * kEnoughBlocks * kBlockThreads;  // of threads
  static constexpr i64 kLargeRow = 72 << 10;  // beyond it, few blocks fit a multiprocessor
  static constexpr i64 kMostRounds = 256;     // bounds the error of a thread's running sum

  static Divisor divisor(i64 size) {
    if (size < 2 || size >> 31) return {size, 1, 0};
    const u32 shift = ceil_log2(size);
    return {size, u32((((u64(1) << shift) - size) << 32) / size + 1), shift};
  }

  // Whether 32 bits hold every position and offset, with room for the blocks past the end.
  static bool is_narrow(const Space& space) {
    f64 count = 1;
    for (int d = 0; d < space.rank; d++) count *= max<i64>(space.shape[d], 1);
    for (int k = 0; k < space.operands; k++) {
      f64 span = 0;
      for (int d = 0; d < space.rank; d++) span += (f64)space.shape[d] * space.distance(d, k);
      count = max(count, span);
    }
    return count < 0x1p31 - 0x1p24;
  }

  static bool is_transposed(const DeviceKernel& kernel, const Space& space, int k, int d) {
    const i64 size = kernel.sizes[k];
    return size > 0 && space.strides[d][k] == size && space.distance(0, k) > size;
  }

  // One along which an input is contiguous, unlike the output. 0 if tiles would not help.
  static int transposed_dimension(const DeviceKernel& kernel, const Space& space) {
    for (int d = 1; d < space.rank && space.shape[0] >= kTileSide / 4; d++)
      for (int k = 0; k < space.operands && space.shape[d] >= kTileSide / 4; k++)
        if (is_transposed(kernel, space, k, d)) return d;
    return 0;
  }

  LaunchGeometry& describe(const DeviceKernel& kernel, const Space& space, int inner,
                           Strategy strategy) {
    LaunchGeometry& g = argument.g = {};
    g.variant[kStrategy] = strategy;
    g.variant[kWide] = !is_narrow(space);
    g.variant[kInnerRank] = inner;
    g.variant[kOuterRank] = space.rank - inner;
    g.length = space.count(0, inner);
    g.rows = space.count(inner, space.rank);
    g.chunks = 1;
    g.stage = -1;
    auto place = [&](int d) { return d < inner ? d : d - inner + kSideRank; };
    for (int d = 0; d < space.rank; d++) g.dims[place(d)] = divisor(space.shape[d]);
    DeviceOperand* operand = argument.operands;
    for (int k = 0; k < space.operands; k++) {
      if (!kernel.sizes[k]) continue;
      *operand = {space.data[k], {}};
      for (int d = 0; d < space.rank; d++) operand->strides[place(d)] = space.strides[d][k];
      operand++;
    }
    variant_bytes = kModes + (operand - argument.operands);
    shared_bytes = scratch_bytes = 0;
    return g;
  }

  // For packs along dimension `axis`.
  Mode mode_of(const Space& space, int k, i64 size, int width, int axis, i64 jump) const {
    const int inner = variant()[kInnerRank];
    u64 offsets = (u64)space.data[k] | jump, skews = offsets;
    bool dense = axis == 0, constant = true;
    i64 stride = size;
    for (int d = 0; d < space.rank; stride *= space.shape[d++]) {
      const i64 own = space.strides[d][k];
      if (d != axis) offsets |= own;
      if (d >= inner) skews |= own - stride;
      dense &= d >= inner || own == stride;
      constant &= d >= inner || own == 0;
    }
    const u64 unaligned = min<i64>(16, size * width) - 1;
    const bool divides = space.shape[axis] % width == 0;
    if (dense && !(skews & unaligned)) return kDense;
    if (space.strides[axis][k] == 0 && (divides || constant)) return kBroadcast;
    return divides && space.strides[axis][k] == size && !(offsets & unaligned) ? kVector : kStrided;
  }

  // Returns false if packs of this width would scatter what neighbouring threads should share.
  bool set_modes(const DeviceKernel& kernel, const Space& space, int width, i64 jump = 0) {
    const int strategy = variant()[kStrategy];
    argument.g.variant[kWidth] = width;
    u8* mode = argument.g.variant + kModes;
    bool fine = true;
    for (int k = 0; k < space.operands; k++) {
      if (!kernel.sizes[k]) continue;
      const bool transposed = strategy == kTiled && is_transposed(kernel, space, k, 1);
      const int axis = strategy == kAcross ? variant()[kInnerRank] : transposed;
      const Mode own = mode_of(space, k, kernel.size_of(k), width, axis, k ? 0 : jump);
      fine &= own != kStrided || !(transposed || strategy == kAcross || kernel.sizes[k] < 0);
      *mode++ = transposed ? kTransposed : own;
    }
    return fine;
  }

  void cut_into_chunks(const DeviceKernel& kernel, i64 rounds, i64 row_blocks) {
    LaunchGeometry& g = argument.g;
    // All blocks should be resident at once, and those of kAcross need more registers.
    const i64 enough = g.variant[kStrategy] == kAcross ? kEnoughBlocks / 2 : kEnoughBlocks;
    i64 chunks = ceil_div(rounds, kMostRounds);
    if (kernel.scans) chunks = row_blocks < 4 * kFewBlocks && rounds > 2 ? rounds : 1;
    else if (row_blocks < kFewBlocks && rounds > 8)
      chunks = max(chunks, min(enough / row_blocks, rounds / 2));
    g.rounds = ceil_div(rounds, max<i64>(chunks, 1));
    g.chunks = rounds ? ceil_div(rounds, g.rounds) : 1;
    if (g.chunks > 1) scratch_bytes = (kernel.scans ? 16 : 8 * kernel.folds) * g.rows * g.chunks;
  }
};

}  // namespace opsmith
