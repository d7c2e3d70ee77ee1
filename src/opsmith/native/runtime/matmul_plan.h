// Cuts a matmul into blocks, and lays out each thread's memory. matmul.h runs the blocks.
//
// What decides the order of a sum depends on the shapes and strides, but never on the threads.
#pragma once
#include "strips.h"

namespace opsmith {

struct MatmulPlan : Strips {
  static constexpr i64 kMaxDepth = 2048, kRowBlock = 192;
  static constexpr i64 kFewRows = 32, kDotRows = 16;  // too few to pay for packing

  MatmulPlan(const Matmul& kernel, const Gemm& gemm, Space& space, const Host& host)
      : Strips(kernel, gemm, space) {
    join_batch_into_rows();
    const i64 depth = space.shape[kDepth], cols = space.shape[kCols], rows = space.shape[kRows];
    cost_ = (f64)space.count(kBatch, space.rank) *
            (100 + cols * (0.5 * max<i64>(rows, 4) * depth / gemm.lanes +
                           rows * element_cost(kernel.epilogue)));
    threads_ = host.threads_for(cost_);

    const bool by_rows = step(kCols, kRight) == gemm.stored_size,
               by_cols = step(kDepth, kRight) == gemm.stored_size;
    const bool few = rows <= kFewRows,
               few_dots = by_cols && rows <= kDotRows && 2 * depth >= rows * gemm.lanes;
    const bool is_ragged =
        !few && depth >= 32 * gemm.lanes && 4 * (-cols & (gemm.lanes - 1)) >= cols;
    dots_ = kernel.b != kPanels && depth >= 4 * gemm.lanes &&
            (cols <= gemm.lanes / 2 || is_ragged || (few_dots && !by_rows));
    in_place_ = kernel.b == kPanels || (dots_ ? few_dots : by_rows && few);
    copies_left_ = kernel.a != kPlain || (step(kDepth, kLeft) != gemm.size && depth > 1);
    plan_blocks();
    plan_memory();
  }

  bool right_exceeds(i64 bytes) const {
    return (f64)space_.shape[kDepth] * space_.shape[kCols] * gemm_.stored_size > bytes;
  }

  // As in `x.T @ x`.
  bool is_own_transpose() const {
    bool same = space_.data[kLeft] == space_.data[kRight] && kernel_.a == kPlain &&
                kernel_.b == kPlain && space_.shape[kRows] == space_.shape[kCols] &&
                step(kRows, kLeft) == step(kCols, kRight);
    for (int d = 0; d < space_.rank; d++)
      same &= d == kRows || d == kCols || step(d, kLeft) == step(d, kRight);
    return same;
  }

  // A small result gives threads too little to share, so pieces of its depth are summed apart.
  void split_depth() {
    const i64 depth = space_.shape[kDepth], sums = space_.shape[kRows] * space_.shape[kCols];
    while (pieces_ < 64 && depth >= 2048 * pieces_ && sums * pieces_ < 1 << 18) pieces_ *= 2;
    if (pieces_ > 1) depth_ = min(depth_, kSumDepth * (dots_ || in_place_ ? 4 : 1));
  }

  void plan_blocks() {
    const i64 depth = space_.shape[kDepth], cols = space_.shape[kCols], rows = space_.shape[kRows];
    const i64 batch = space_.count(kBatch, space_.rank), panel = gemm_.panel_cols;
    const bool prepared = kernel_.b == kPanels, streams = in_place_ && (!prepared || rows <= 4);
    // Each block of columns reads the left operand anew. If that is costly, blocks are wide and
    // shallow.
    const bool shallow =
        (copies_left_ || depth > 4 * kSumDepth) && !in_place_ && !dots_ && cols > 64;
    depth_ = max<i64>(1, depth <= (shallow ? 2 * kSumDepth : kMaxDepth) * 4 / gemm_.size ? depth
                         : shallow                                                       ? kSumDepth
                                   : 4 * kSumDepth);
    if (!prepared && batch == 1 && rows <= kRowBlock && cols <= 256) split_depth();
    // Constant weights leave room for the next block.
    const i64 fit = second_cache() / 2 / (depth_ * gemm_.size) / (prepared && rows <= 32 ? 2 : 1);
    direct_ = kernel_.only_stores && is_adjacent(kExtras) && depth <= kSumDepth;
    is_symmetric_ =
        is_own_transpose() && !in_place_ && !dots_ && depth >= 64 && cols > max(panel, kFewRows);
    direct_ &= !is_symmetric_;
    const i64 widest = direct_ ? 4096 : 512;  // or a strip of sums would leave the first cache
    col_blocks_ =
        pieces_ > 1 ? 1
                    : ceil_div(cols, streams ? 2048 : max(panel, min(fit, widest) / panel * panel));
    if (batch < threads_ && rows < 4 * cols && pieces_ == 1)
      col_blocks_ = ceil_div(col_blocks_, threads_) * threads_;
    cols_ = ceil_div(ceil_div(cols, col_blocks_), panel) * panel;
    col_blocks_ = ceil_div(cols, cols_);
    strip_ = rows <= kFewRows                         ? rows
             : copies_left_                           ? 24
             : cols_ <= panel                         ? 96
             : cols_ <= 128 && depth <= 2 * kSumDepth ? 24
                                                      : 12;
    if (is_symmetric_) strip_ = min(strip_, cols_ / Gemm::kBand * Gemm::kBand);
    row_blocks_ = max(ceil_div(rows, shallow ? 2 * kRowBlock : kRowBlock),
                      ceil_div(threads_, batch * col_blocks_ * pieces_));
    // With few blocks for each thread, their number is near a multiple of the threads.
    if (const i64 each = batch * col_blocks_ * pieces_; each * row_blocks_ < 4 * threads_)
      row_blocks_ = max(row_blocks_, ceil_div(each * row_blocks_, threads_) * threads_ / each);
    rows_ = rows <= kFewRows ? rows : ceil_div(rows, row_blocks_ * 12) * 12;
    strip_ = min(strip_, rows_);
    row_blocks_ = ceil_div(rows, rows_);

    // Small matrices of a batch share one run of the epilogue, as if they were stacked.
    bool stacks = col_blocks_ == 1 && depth_ >= depth && rows <= strip_;
    for (int k = kExtras; k < space_.operands; k++)
      stacks &= rows == 1 || step(kBatch, k) == rows * step(kRows, k);
    group_ = stacks ? max<i64>(1, min(kFirstCache / (rows * cols_ * gemm_.size),
                                      space_.shape[kBatch] / threads_))
                    : 1;
    groups_ = ceil_div(space_.shape[kBatch], group_);
    small_ = stacks && in_place_ && !prepared && !dots_ && !copies_left_ && depth <= kSumDepth &&
             !right_exceeds(kFirstCache);
  }

  void plan_memory() {
    const i64 panel = gemm_.panel_cols, size = gemm_.size;
    parts_.add(sizeof(char*));
    plan_strips(depth_ < space_.shape[kDepth] ? rows_ : strip_ * group_, strip_ * group_);
    piece_bytes_ = pieces_ > 1 ? aligned(space_.shape[kRows] * sums_stride_) : 0;
    mirror_ = parts_.add(is_symmetric_ ? strip_ * sums_stride_ + 64 : 0);
    left_ = parts_.add(copies_left_ ? strip_ * depth_ * size : 0);
    right_ = parts_.add(in_place_ ? panel * min(depth_, kSumDepth) * size : cols_ * depth_ * size);
    narrow_ =
        parts_.add(kernel_.a != kPlain || kernel_.b < kPlain ? max(panel, strip_) * depth_ * 2 : 0);
  }

  f64 cost_;
  int threads_;
  bool in_place_;  // the right operand is read where it lies
  bool copies_left_;
  bool small_;         // each matrix is one call of the inner loops
  bool direct_;        // sums go straight to the output
  bool is_symmetric_;  // sums right of each strip's own rows are mirrored, not computed
  i64 depth_, rows_, strip_, group_, col_blocks_, row_blocks_, groups_;
  i64 pieces_ = 1, piece_bytes_;        // their sums follow the threads' memory
  i64 left_, right_, narrow_, mirror_;  // parts of each thread's memory
};

}  // namespace opsmith
