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
    const bool is_countable = max(max(space.shape[0], boxes), max(rows, cols)) < 1 << 30;
    if (!kernel.hopper_tile(0).rows || !is_countable || min(rows, cols) <= kBoxSide) return false;
    size_ = kernel.sizes[0];
    if (!can_copy(space, 0) || !can_copy(space, 1)) return false;
    factors.steps = ceil_div(space.shape[0] * size_, kLineBytes);
    auto time = [&](const HopperTile& own) {
      const i64 count = ceil_div(rows, own.rows) * ceil_div(cols, own.cols) * batches;
      const i64 waves = ceil_div(count, processors / own.blocks);
      // Consumers that take turns hide each epilogue but the last.
      const f64 epilogues = own.sharers == 1 ? 1 : 0.5 * waves;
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
    constexpr int kUInt16 = 1, kUInt32 = 2, kSwizzle128 = 3, kPromote256 = 3;
    const int inner = is_k_major[k] ? 0 : side(k), outer = side(k) - inner;
    const bool is_batched = factors.is_batched[k];
    const u64 shape[] = {u64(space.shape[inner]), u64(space.shape[outer]),
                         u64(is_batched ? space.shape[3] : 1)};
    const u64 strides[] = {u64(space.strides[outer][k]),
                           u64(space.strides[is_batched ? 3 : outer][k])};
    const u32 line = kLineBytes / size_;
    const u32 box[] = {line, is_k_major[k] ? kBoxSide : line, 1}, steps[] = {1, 1, 1};
    return driver.cuTensorMapEncodeTiled(factors.maps + k, size_ == 2 ? kUInt16 : kUInt32, 3,
                                         space.data[k], shape, strides, box, steps, 0, kSwizzle128,
                                         kPromote256, 0);
  }

 private:
  static constexpr int kEpilogueSteps = 8;  // along K, that take as long as one warpgroup's

  i64 size_;  // of the factors' elements

  // A factor's dimension that is not K.
  static int side(int k) { return 2 - k; }

  bool can_copy(const Space& space, int k) {
    auto fits = [](i64 stride) { return stride > 0 && stride % 16 == 0 && stride >> 40 == 0; };
    const i64 along = space.strides[0][k], across = space.strides[side(k)][k];
    is_k_major[k] = along == size_;
    factors.is_batched[k] = space.shape[3] > 1 && space.strides[3][k];
    return space.shape[0] && (u64)space.data[k] % 16 == 0 &&
           (is_k_major[k] ? fits(across) : across == size_ && fits(along)) &&
           (!factors.is_batched[k] || fits(space.strides[3][k]));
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
