// What the GEMM drivers share. A strip is a few MR rows of accumulators, NC wide, that stay in L1
// on their way from the microkernel to the epilogue.
#pragma once
#include "packing.h"
#include "space.h"

namespace opsmith {

// Collects the matrices that a PrefetchQueue is to prefetch. Each row is one run of memory.
struct PrefetchList {
  PrefetchList& add(Grid grid, i64 rows, i64 cols) {
    if (rows <= 0 || cols <= 0 || count == PrefetchQueue::kMaxRegions) return *this;
    if (grid.row_step == cols * grid.col_step) {
      cols *= rows;
      rows = 1;
    }
    const i64 run = aligned(cols * grid.col_step + (grid.row_step % 64 ? 63 : (u64)grid.data % 64));
    queue.regions[count++] = {.row = grid.data, .bytes = run, .step = grid.row_step, .rows = rows};
    bytes += run * rows;
    return *this;
  }

  PrefetchQueue* schedule(i64 interval, i64 bursts) {
    queue.regions[count].rows = queue.offset = 0;
    queue.region = queue.regions;
    queue.interval = interval;
    queue.burst_bytes = aligned(bytes / bursts);
    return &queue;
  }

  // Over a GEMM's tiles of `steps` steps each, with a burst every `interval` steps at most.
  PrefetchQueue* spread(i64 interval, i64 tiles, i64 steps) {
    if (bytes == 0 || tiles * steps == 0) return nullptr;
    // A burst of more cache lines than the core can have in flight would stall the FMAs behind it.
    while (interval > 4 && bytes * interval > 16 * 64 * tiles * steps) interval /= 2;
    return schedule(interval, tiles * ceil_div(steps, interval));
  }

  PrefetchQueue queue;
  i64 count = 0, bytes = 0;
};

// The Space's dimensions are K, N, M, then the batch. Its operands are A, B, then the epilogue's
// from its second on: the first is the accumulators.
struct Strips {
  enum Dimension { kK, kN, kM, kBatch };
  enum Operand { kA, kB, kEpilogue };
  static constexpr i64 kAccumulateK = 256;  // accumulators restart this often, to bound the error
  static constexpr i64 kL1Bytes = 16 << 10, kL2Bytes = 512 << 10,
                       kL3Bytes = 4 << 20;  // bytes that surely fit

  Strips(const Matmul& kernel, const Gemm& gemm, Space& space)
      : kernel_(kernel), gemm_(gemm), space_(space) {}

  i64 step(int dimension, int op) const { return space_.strides[dimension][op]; }
  const KernelArg& arg(int op) const { return kernel_.epilogue.args[op - 1]; }
  bool is_adjacent(int op) const {
    return arg(op).access != kElement || step(along_, op) == arg(op).size ||
           space_.shape[along_] == 1;
  }

  // A batch that shares B is one taller matrix, if the strides allow.
  void merge_batch_into_m() {
    space_.merge(kM, space_.rank);
    if (space_.rank == kM || step(kM, kB) != 0) space_.insert_unit(kM);
    if (space_.rank == kBatch) space_.insert_unit(kBatch);
  }

  // Lays out `rows` of accumulators, and buffers for an epilogue that takes `strip` rows at a time.
  void plan_strips(i64 rows, i64 strip) {
    // Rows that are a multiple of 256 bytes apart would share few cache sets.
    acc_stride_ = nc_ * gemm_.acc_size + (nc_ * gemm_.acc_size % 256 ? 0 : 64);
    acc_ = layout_.add(rows * acc_stride_ + 64);
    for (int op = kEpilogue; op < space_.operands; op++)
      buffers_[op] = layout_.add((!is_adjacent(op)     ? strip
                                  : may_join_rows(nc_) ? kJoined
                                                       : 0) *
                                 nc_ * arg(op).size);
  }

  // A short row spends its time in the epilogue's masked tail. kJoined of them have none, if they
  // follow each other in every operand, or are the same in it, as a bias is.
  static constexpr i64 kJoined = 4;
  static bool may_join_rows(i64 cols) { return cols < 256 && cols % 64; }

  // Runs the epilogue on all but the last few rows, if it can join them, and leaves those in
  // `tile`.
  int run_joined_rows(char* scratch, Tile& tile, char** data) const {
    const Kernel& loop = kernel_.epilogue;
    const i64 count = loop.inputs + loop.outputs, rows = tile.rows / kJoined;
    char* joined[kMaxOperands];
    i64 strides[kMaxOperands];
    for (int k = 0; k < count; k++) {
      const auto [size, access] = loop.args[k];
      const bool repeats = k > 0 && k < loop.inputs && tile.row_strides[k] == 0;
      if (access == kRow || (access == kElement && !repeats && tile.row_strides[k] != nc_ * size))
        return 0;
      joined[k] = access == kElement && repeats ? scratch + buffers_[k + 1] : data[k];
      strides[k] = kJoined * tile.row_strides[k];
    }
    for (int k = 0; k < count; k++) {
      const int size = loop.args[k].size;
      if (joined[k] != data[k])
        copy_grid(size, {joined[k], size, nc_ * size}, {data[k], size, 0}, kJoined, nc_);
      if (loop.args[k].access == kElement) data[k] += rows * strides[k];
    }
    tile.rows -= rows * kJoined;
    const Tile wide{.rows = rows,
                    .cols = kJoined * nc_,
                    .data = joined,
                    .row_strides = strides,
                    .prefetches = tile.prefetches};
    return loop.loop(&wide);
  }

  // `operand(op)` gives that operand's part of the strip. A strided one goes through a buffer.
  template <class OperandAt>
  int epilogue(char* scratch, char* acc, i64 rows, i64 cols, OperandAt operand) const {
    char* data[kMaxOperands];
    i64 row_strides[kMaxOperands];
    data[0] = acc;
    row_strides[0] = acc_stride_;
    auto buffered = [&](int op) {
      return Grid{scratch + buffers_[op], arg(op).size, nc_ * arg(op).size};
    };
    for (int op = kEpilogue; op < space_.operands; op++) {
      Grid grid = is_adjacent(op) ? operand(op) : buffered(op);
      if (!is_adjacent(op) && op <= kernel_.epilogue.inputs)
        copy_grid(arg(op).size, grid, operand(op), rows, cols);
      data[op - 1] = grid.data;
      row_strides[op - 1] = grid.row_step;
    }
    Tile tile{.rows = rows,
              .cols = cols,
              .data = data,
              .row_strides = row_strides,
              .prefetches = prefetch_pays()};
    if (rows >= 6 * kJoined && cols == nc_ && may_join_rows(cols))
      if (int status = run_joined_rows(scratch, tile, data)) return status;
    if (int status = tile.rows ? kernel_.epilogue.loop(&tile) : 0) return status;
    for (int op = kernel_.epilogue.inputs + 1; op < space_.operands; op++)
      if (!is_adjacent(op)) copy_grid(arg(op).size, operand(op), buffered(op), rows, cols);
    return 0;
  }

  // Spreads the prefetches of `upcoming` over the whole of the call `p`.
  void prefetch(GemmArgs& p, PrefetchList& upcoming) const {
    if (upcoming.bytes == 0 || p.k == 0) return;
    const i64 tiles =
        uses_dots_ ? ceil_div(p.m, 3) : ceil_div(p.m, Gemm::kMR) * ceil_div(p.n, gemm_.nr);
    const i64 steps = uses_dots_ ? ceil_div(p.k, gemm_.lanes) : p.k;
    p.prefetch = upcoming.spread(uses_dots_ ? 16 : 32, tiles, steps);
  }

  const Matmul& kernel_;
  const Gemm& gemm_;
  Space& space_;
  Dimension along_ = kN;    // what a row of accumulators runs along
  bool uses_dots_ = false;  // lanes run along K, which suits a small N or a transposed B
  i64 nc_;                  // columns in a cache block
  ScratchLayout layout_;    // of each thread's scratch
  i64 acc_, acc_stride_, buffers_[kMaxOperands];
};

}  // namespace opsmith
