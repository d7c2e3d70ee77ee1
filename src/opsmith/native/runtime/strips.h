// What matmul and convolution share: a strip of sums on its way through the epilogue.
#pragma once
#include "space.h"

namespace opsmith {

// Matrices that are needed soon. Each row is one run of memory.
struct Soon {
  Soon& add(Grid grid, i64 rows, i64 cols) {
    if (rows <= 0 || cols <= 0 || count == Ahead::kMostSpans) return *this;
    if (grid.row_step == cols * grid.col_step) {
      cols *= rows;
      rows = 1;
    }
    const i64 run = aligned(cols * grid.col_step + (grid.row_step % 64 ? 63 : (u64)grid.data % 64));
    ahead.spans[count++] = {grid.data, run, grid.row_step, rows};
    bytes += run * rows;
    return *this;
  }

  Ahead* paced(i64 depth, i64 bursts) {
    ahead.spans[count].rows = ahead.at = 0;
    ahead.span = ahead.spans;
    ahead.depth = depth;
    ahead.pace = aligned(bytes / bursts);
    return &ahead;
  }

  Ahead ahead;
  i64 count = 0, bytes = 0;
};

// Dimensions are depth, columns, rows, then the batch. Operands are the left one, the right one,
// then the epilogue's from its second on.
struct Strips {
  enum Dimension { kDepth, kCols, kRows, kBatch };
  enum Operand { kLeft, kRight, kExtras };
  static constexpr i64 kSumDepth = 256;  // sums start afresh this often, which bounds their error
  static constexpr i64 kFirstCache = 16 << 10, kSecondCache = 512 << 10,
                       kThirdCache = 4 << 20;  // bytes that surely fit

  Strips(const Matmul& kernel, const Gemm& gemm, Space& space)
      : kernel_(kernel), gemm_(gemm), space_(space) {}

  i64 step(int dimension, int k) const { return space_.strides[dimension][k]; }
  const Slot& slot(int k) const { return kernel_.epilogue.slots[k - 1]; }
  bool is_adjacent(int k) const {
    return slot(k).access != kElement || step(along_, k) == slot(k).size ||
           space_.shape[along_] == 1;
  }

  // A batch that shares its right operand is one taller matrix, if the strides allow.
  void join_batch_into_rows() {
    space_.merge(kRows, space_.rank);
    if (space_.rank == kRows || step(kRows, kRight) != 0) space_.insert_unit(kRows);
    if (space_.rank == kBatch) space_.insert_unit(kBatch);
  }

  // Lays out a block of sums, and the buffers of an epilogue that takes `strip` rows at a time.
  void plan_strips(i64 rows, i64 strip) {
    // Rows must not share cache sets.
    sums_stride_ = cols_ * gemm_.size + (cols_ * gemm_.size % 256 ? 0 : 64);
    sums_ = parts_.add(rows * sums_stride_ + 64);
    for (int k = kExtras; k < space_.operands; k++)
      buffers_[k] = parts_.add(is_adjacent(k) ? 0 : strip * cols_ * slot(k).size);
  }

  // `extra(k)` gives an operand's part of the strip.
  template <class Extra>
  int epilogue(char* own, char* sums, i64 rows, i64 cols, Extra extra) const {
    char* data[kMaxOperands];
    i64 row_strides[kMaxOperands];
    data[0] = sums;
    row_strides[0] = sums_stride_;
    auto inside = [&](int k) {
      return Grid{own + buffers_[k], slot(k).size, cols_ * slot(k).size};
    };
    for (int k = kExtras; k < space_.operands; k++) {
      Grid grid = is_adjacent(k) ? extra(k) : inside(k);
      if (!is_adjacent(k) && k <= kernel_.epilogue.inputs)
        copy_grid(slot(k).size, grid, extra(k), rows, cols);
      data[k - 1] = grid.data;
      row_strides[k - 1] = grid.row_step;
    }
    Tile tile{rows, cols, data, row_strides, false};
    if (int status = kernel_.epilogue.loop(&tile)) return status;
    for (int k = kernel_.epilogue.inputs + 1; k < space_.operands; k++)
      if (!is_adjacent(k)) copy_grid(slot(k).size, extra(k), inside(k), rows, cols);
    return 0;
  }

  // Has `p` prefetch what is needed soon, over the whole of its run.
  void prefetch(Product& p, Soon& soon) const {
    if (soon.bytes == 0 || p.depth == 0) return;
    const i64 tiles = dots_ ? ceil_div(p.rows, 3)
                            : ceil_div(p.rows, Gemm::kBand) * ceil_div(p.cols, gemm_.panel_cols);
    const i64 steps = dots_ ? ceil_div(p.depth, gemm_.lanes) : p.depth;
    // A burst of more lines than the core can have in flight would stall the sums behind it.
    i64 depth = dots_ ? 16 : 32;
    while (depth > 4 && soon.bytes * depth > 16 * 64 * tiles * steps) depth /= 2;
    p.ahead = soon.paced(depth, tiles * ceil_div(steps, depth));
  }

  const Matmul& kernel_;
  const Gemm& gemm_;
  Space& space_;
  Dimension along_ = kCols;  // what a row of sums runs along
  bool dots_ = false;  // sums run along the lanes, which suits few columns or a transposed operand
  i64 cols_;           // of a block
  Parts parts_;        // of each thread's memory
  i64 sums_, sums_stride_, buffers_[kMaxOperands];
};

}  // namespace opsmith
