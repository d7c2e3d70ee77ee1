// Chooses among the kernels of a matmul or of attention, and fills their arguments.
// cuda/triton_source.py reads the variants, and declares the same parameters.
#pragma once
#include "schedules.h"

namespace opsmith {

// A matmul's dimensions are K, N, M and the batch. Where its tiles are too few to
// fill a device, each block takes a part of K. That follows the shape alone.
struct SplitK {
  static constexpr i64 kFewTiles = 128, kShortest = 512, kUnit = 256;
  i64 parts, depth, bytes;

  SplitK(const DeviceKernel& kernel, const Space& space) {
    const i64 whole = max<i64>(space.shape[0], 1), rows = space.count(2, space.rank);
    const TritonTile tile = kernel.tile(rows <= kernel.tile(1).rows);
    const i64 tiles = ceil_div(rows, tile.rows) * ceil_div(space.shape[1], tile.cols);
    const i64 wanted = tiles < kFewTiles ? min(2 * kFewTiles / tiles, whole / kShortest) : 1;
    depth = ceil_div(whole, max<i64>(wanted, 1) * kUnit) * kUnit;
    parts = ceil_div(whole, depth);
    bytes = parts > 1 ? parts * rows * space.shape[1] * kernel.accumulator_size : 0;
  }
};

// One of a space's operands, as TMA copies it. `dims` are a line's dimension, that from line to
// line, and then the batch's.
struct BoxSource {
  const Space& space;
  int operand;
  i64 size;  // of an element
  int rank, dims[5];

  i64 stride(int k) const { return space.strides[dims[k]][operand]; }
  bool moves(int k) const { return space.shape[dims[k]] > 1 && stride(k); }

  bool can_copy() const {
    bool fits = (u64)space.data[operand] % 16 == 0 && stride(0) == size;
    for (int k = 0; k < rank; k++) {
      fits &= space.shape[dims[k]] > 0 && space.shape[dims[k]] >> 30 == 0;
      if (k == 1 || (k > 1 && moves(k)))
        fits &= stride(k) > 0 && stride(k) % 16 == 0 && stride(k) >> 40 == 0;
    }
    return fits;
  }

  // Returns the driver's status.
  int encode(const Driver& driver, TensorMap& map, u32 lines) const {
    constexpr int kUInt16 = 1, kUInt32 = 2, kSwizzle128 = 3, kPromote256 = 3;
    const u32 box[] = {u32(kLineBytes / size), lines, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    u64 shape[5], strides[5];
    for (int k = 0; k < rank; k++) {
      const bool counts = k < 2 || moves(k);
      shape[k] = counts ? space.shape[dims[k]] : 1;
      strides[k] = stride(counts ? k : 1);
    }
    return driver.cuTensorMapEncodeTiled(&map, size == 2 ? kUInt16 : kUInt32, rank,
                                         space.data[operand], shape, strides + 1, box, steps, 0,
                                         kSwizzle128, kPromote256, 0);
  }
};

// Hopper's own matmul, for factors that TMA can copy. The space has one dimension of batch.
class HopperCall {
 public:
  Factors factors;
  bool is_k_major[2];
  int tile = 0;
  i64 blocks;

  // Returns false if Triton's kernel must serve.
  bool plan(const DeviceKernel& kernel, const Space& space, int processors) {
    const i64 cols = space.shape[1], rows = space.shape[2], batches = space.shape[3];
    const i64 boxes = ceil_div(rows, kBoxSide) * ceil_div(cols, kBoxSide) * batches;
    if (!kernel.hopper_tile(0).rows || boxes >> 30 || min(rows, cols) <= kBoxSide) return false;
    size_ = kernel.sizes[0];
    for (int k = 0; k < 2; k++) {
      is_k_major[k] = space.strides[0][k] == size_;
      if (!source(space, k).can_copy()) return false;
      factors.is_batched[k] = source(space, k).moves(2);
    }
    factors.steps = ceil_div(space.shape[0] * size_, kLineBytes);
    auto time = [&](const HopperTile& own) {
      const i64 count = ceil_div(rows, own.rows) * ceil_div(cols, own.cols) * batches;
      const i64 waves = ceil_div(count, processors / own.blocks);
      // Consumers that take turns hide each epilogue but the last.
      const f64 epilogues = own.sharers == 1 ? 1 : waves;
      const f64 steps = (f64)waves * factors.steps + kEpilogueSteps * epilogues * (size_ == 2);
      return steps * own.rows * own.cols / own.blocks / own.speed;
    };
    for (int index = 1; kernel.hopper_tile(index).rows; index++)
      if (time(kernel.hopper_tile(index)) < time(kernel.hopper_tile(tile))) tile = index;
    const HopperTile own = kernel.hopper_tile(tile);
    factors.down = ceil_div(rows, own.rows);
    factors.across = ceil_div(cols, own.cols);
    factors.tiles = factors.down * factors.across * batches;
    blocks = min<i64>(factors.tiles, processors / own.blocks) * own.blocks;
    return true;
  }

  // Returns the driver's status.
  int encode(const Driver& driver, const Space& space, int k) {
    return source(space, k).encode(driver, factors.maps[k],
                                   is_k_major[k] ? kBoxSide : kLineBytes / size_);
  }

 private:
  static constexpr int kEpilogueSteps = 8;  // along K, that take as long as one warpgroup's
  i64 size_;                                // of the factors' elements

  BoxSource source(const Space& space, int k) const {
    const int side = 2 - k, line = is_k_major[k] ? 0 : side;
    return {space, k, size_, 3, {line, side - line, 3}};
  }
};

// Hopper's own attention. Its dimensions are depth, width, keys, queries and three of batch.
class HopperAttentionCall {
 public:
  AttentionArgs args;
  u8 variant[kGeneralBytes] = {kHopperAttention};  // its width is in boxes

  // Returns false if Triton's kernel must serve.
  bool plan(const DeviceKernel& kernel, const Space& space, int processors) {
    const i64 widest = max(space.shape[0], space.shape[1]),
              down = ceil_div(space.shape[3], kAttentionTile);
    const i64 batch = space.count(4, space.rank);
    if (!kernel.hopper_attends || widest > 2 * kBoxSide || space.shape[3] <= kBoxSide ||
        down * batch >> 30)
      return false;
    u64 offsets = (u64)space.data[3] | 2 * space.shape[1];  // it stores pairs
    for (int d = 0; d < 4; d++) offsets |= args.out_strides[d] = space.strides[3 + d][3];
    if (offsets % 4 || space.strides[1][3] != 2) return false;
    for (int k = 0; k < 3; k++) {
      if (!source(space, k).can_copy()) return false;
      for (int d = 0; d < 3; d++) args.is_batched[k][d] = source(space, k).moves(2 + d);
      args.counts[k] = space.shape[4 + k];
    }
    variant[kWidth] = ceil_div(widest, kBoxSide);
    args.width = space.shape[1], args.keys = space.shape[2], args.queries = space.shape[3];
    args.down = down;
    args.pairs = kernel.hopper_attends == kCausal && down * batch > processors;
    args.items = (args.pairs ? (down + 1) / 2 : down) * batch;
    args.out = space.data[3];
    return true;
  }

  int encode(const Driver& driver, const Space& space, int k) {
    return source(space, k).encode(driver, args.maps[k], kAttentionTile);
  }

 private:
  static constexpr int kCausal = 2;

  static BoxSource source(const Space& space, int k) {
    return {space, k, 2, 5, {k == 2, k ? 2 : 3, 4, 5, 6}};
  }
};

class TritonCall {
 public:
  // The bytes of a variant. A bit of kMultiples says that 8 divides that dimension.
  enum Byte { kStage = 1, kTile, kMultiples = kGeneralBytes, kUnits };
  enum Stage { kWholeK, kPartOfK, kSumOfParts };
  static constexpr int kMatmulRank = 4, kAttentionRank = 7;

  u8 variant[kUnits + kMaxOperands];
  int variant_bytes;

  TritonCall(Strategy strategy, const DeviceKernel& kernel, const Space& space, HostValue* values) {
    variant[kStrategy] = strategy;
    variant[kStage] = variant[kTile] = variant[kWide] = variant[kMultiples] = 0;
    variant_bytes = kUnits;
    int count = 0;
    for (int d = 0; d < space.rank; d++) words_[count++] = space.shape[d];
    for (int k = 0; k < space.operands; k++) {
      if (!kernel.sizes[k]) continue;
      words_[count++] = (i64)space.data[k];
      for (int d = 0; d < space.rank; d++)
        words_[count++] = space.strides[d][k] / kernel.size_of(k);
      describe(kernel, space, k);
    }
    // A parameter of 32 bits reads the low half of its word.
    void** argument = arguments;
    for (int i = 0; i < count; i++) *argument++ = words_ + i;
    for (int i = 0; i < kernel.values; i++) *argument++ = values + i;
    for (i64& word : extra_) *argument++ = &word;
  }

  // The tile whose waves of blocks end soonest. The first two serve any shape, and few rows.
  void choose_tile(const DeviceKernel& kernel, const Space& space, const SplitK& split,
                   char* partials, int processors) {
    extra_[0] = (i64)partials;
    extra_[1] = split.parts;
    extra_[2] = split.depth;
    auto time = [&](const TritonTile& tile) {
      const i64 count = ceil_div(space.shape[2], tile.rows) * ceil_div(space.shape[1], tile.cols);
      return (f64)ceil_div(count * space.shape[3], processors) * tile.rows * tile.cols / tile.speed;
    };
    u8& best = variant[kTile] = space.shape[2] <= kernel.tile(1).rows;
    for (int index = 2; kernel.tile(index).speed && best != 1 && split.parts == 1; index++)
      if (time(kernel.tile(index)) < time(kernel.tile(best))) best = index;
  }

  // Attention's dimensions are depth, width, keys, queries and the batch. Its tile is the bits of
  // a block that holds the first two, or 0 for one that goes over them in parts.
  void choose_blocks(const Space& space) {
    const int bits = max(4, ceil_log2(max(space.shape[0], space.shape[1])));
    variant[kTile] = bits <= 8 ? bits : 0;
  }

  void* arguments[kAttentionRank + (kAttentionRank + 2) * kMaxOperands + 5];

 private:
  // An operand's byte is 0, or one more than its contiguous dimension, plus kAligned if its
  // runs along that start at multiples of 16 bytes.
  void describe(const DeviceKernel& kernel, const Space& space, int k) {
    const i64 size = kernel.size_of(k);
    const int tiled = variant[kStrategy] == kTritonMatmul ? 3 : 4;
    int unit = -1;
    for (int d = space.rank - 1; d >= 0; d--)
      if (kernel.unit_axes[k] >> d & 1 && space.strides[d][k] == size) unit = d;
    u64 offsets = (u64)space.data[k];
    f64 span = 0;
    for (int d = 0; d < space.rank; d++) {
      if (d != unit) offsets |= space.strides[d][k];
      // A tile may reach past the end. A batch's offset always has 64 bits.
      const i64 reach = d < tiled ? space.shape[d] + 512 : 1;
      span += (f64)reach * max<i64>(space.distance(d, k) / size, 1);
    }
    variant[kWide] |= span >= 0x1p31;
    variant[variant_bytes++] = unit < 0 ? 0 : unit + 1 + kAligned * (offsets % 16 == 0);
    if (unit >= 0 && space.shape[unit] % 8 == 0) variant[kMultiples] |= 1 << unit;
  }

  i64 words_[kAttentionRank + (kAttentionRank + 1) * kMaxOperands];
  i64 extra_[5] = {};  // a split's memory, parts and depth, and two pointers that Triton adds
};

}  // namespace opsmith
