// Runs a matmul with its epilogue.
//
// A block of the right operand is packed to stay in the second-level cache. Strips of the left
// one pass over it, and the epilogue takes each strip of sums while it is still in the first.
#pragma once
#include "space.h"

namespace opsmith {

class Multiply {
 public:
  // Dimensions are depth, columns, rows, then the batch. Operands are the left one, the right
  // one, then the epilogue's from its second on.
  static int run(const Matmul& kernel, const Gemm& gemm, Space& space, Host& host) {
    if (space.count(kCols, space.rank) == 0) return 0;
    Multiply self(kernel, gemm, space, host);
    self.memory_ = host.scratch(host, self.threads_ * self.parts_.bytes);
    if (!self.memory_) return kNoMemory;
    for (int thread = 0; thread < self.threads_; thread++) self.packed(thread) = nullptr;
    return host.run(work, &self, self.row_blocks_ * self.col_blocks_ * space.count(kBatch, space.rank), self.cost_, self.threads_);
  }

 private:
  enum Dimension { kDepth, kCols, kRows, kBatch };
  enum Operand { kLeft, kRight, kExtras };
  static constexpr i64 kSumDepth = 256;  // sums start afresh this often, which bounds their error
  static constexpr i64 kMaxDepth = 2048, kRowBlock = 192;
  static constexpr i64 kFewRows = 8, kSomeRows = 16;  // too few to pay for packing

  Multiply(const Matmul& kernel, const Gemm& gemm, Space& space, const Host& host) : kernel_(kernel), gemm_(gemm), space_(space) {
    join_batch_into_rows();
    const i64 depth = space.shape[kDepth], cols = space.shape[kCols], rows = space.shape[kRows];
    const i64 batch = space.count(kBatch, space.rank);
    cost_ = (f64)batch * cols * (0.5 * max<i64>(rows, 4) * depth / gemm.lanes + rows * element_cost(kernel.epilogue));
    threads_ = host.threads_for(cost_);

    bool by_rows = step(kCols, kRight) == gemm.stored_size, by_cols = step(kDepth, kRight) == gemm.stored_size;
    bool long_sums = depth >= 4 * gemm.lanes;
    dots_ = kernel.b != kPanels && long_sums && (cols <= gemm.lanes / 2 || (by_cols && !by_rows && rows <= kFewRows));
    in_place_ = kernel.b == kPanels || (dots_ ? by_cols && rows <= kFewRows : by_rows && rows <= kSomeRows);
    copies_left_ = kernel.a != kPlain || (step(kDepth, kLeft) != gemm.size && depth > 1);

    depth_ = max<i64>(1, depth <= kMaxDepth * 4 / gemm.size ? depth : 4 * kSumDepth);
    // Processors with wider vectors have larger caches.
    i64 fit = (gemm.lanes * gemm.size << 13) / (depth_ * gemm.size), panel = gemm.panel_cols;
    i64 widest = rows <= kFewRows / (kernel.b == kPanels ? 2 : 1) && in_place_ ? 2048 : max(panel, min<i64>(fit, 512) / panel * panel);
    if (kernel.b == kPanels && rows > kFewRows / 2 && rows <= 2 * kSomeRows) widest = max(panel, widest / 2 / panel * panel);  // room to prefetch
    col_blocks_ = ceil_div(cols, widest);
    if (batch < threads_ && rows < 4 * cols) col_blocks_ = ceil_div(col_blocks_, threads_) * threads_;
    cols_ = ceil_div(ceil_div(cols, col_blocks_), panel) * panel;
    col_blocks_ = ceil_div(cols, cols_);
    strip_ = min<i64>(rows, copies_left_ || cols_ <= 128 || rows <= kSomeRows ? 24 : 12);
    row_blocks_ = max(ceil_div(rows, kRowBlock), ceil_div(threads_, batch * col_blocks_));
    rows_ = ceil_div(ceil_div(rows, row_blocks_), strip_) * strip_;
    row_blocks_ = ceil_div(rows, rows_);

    parts_.add(sizeof(char*));
    sums_stride_ = cols_ * gemm.size + 64;  // off a power of two, so that rows do not share cache sets
    sums_ = parts_.add((depth_ < depth ? rows_ : strip_) * sums_stride_);
    left_ = parts_.add(copies_left_ ? strip_ * depth_ * gemm.size : 0);
    right_ = parts_.add((in_place_ ? panel : cols_) * depth_ * gemm.size);
    halves_ = parts_.add(kernel.a != kPlain || kernel.b < kPlain ? max(panel, strip_) * depth_ * 2 : 0);
    for (int k = kExtras; k < space.operands; k++) buffers_[k] = parts_.add(is_adjacent(k) ? 0 : strip_ * cols_ * slot(k).size);
  }

  i64 step(int dimension, int k) const { return space_.strides[dimension][k]; }
  const Slot& slot(int k) const { return kernel_.epilogue.slots[k - 1]; }
  bool is_adjacent(int k) const { return slot(k).access != kElement || step(kCols, k) == slot(k).size || space_.shape[kCols] == 1; }
  const char*& packed(int thread) const { return *(const char**)(memory_ + thread * parts_.bytes); }

  // A batch that shares its right operand is one taller matrix, if the strides allow.
  void join_batch_into_rows() {
    space_.merge(kRows, space_.rank);
    if (space_.rank == kRows || step(kRows, kRight) != 0) space_.insert_unit(kRows);
  }

  // Copies a matrix into contiguous rows of the sums' type.
  void pack(Storage storage, char* own, char* to, i64 pitch, Grid from, i64 rows, i64 cols) const {
    bool half = storage < kPlain;
    int size = half ? 2 : gemm_.size;
    char* target = half ? own + halves_ : to;
    if (cols < pitch) __builtin_memset(target, 0, rows * pitch * size);  // stale subnormals are slow
    copy_grid(size, {target, size, pitch * size}, from, rows, cols);
    if (half) gemm_.widen[storage](to, target, rows * pitch);
  }

  void pack_right(char* own, Grid from, i64 depth, i64 cols) const {
    const i64 panel = gemm_.panel_cols, size = gemm_.size;
    if (dots_) return pack(kernel_.b, own, own + right_, depth, from.transposed(), cols, depth);
    // Slab by slab, a row-major operand is read nearly in order.
    i64 slab = from.col_step == gemm_.stored_size ? 32 : depth;
    for (i64 k = 0; k < depth; k += slab)
      for (i64 col = 0; col < cols; col += panel)
        pack(kernel_.b, own, own + right_ + (col * depth + k * panel) * size, panel, from.from(k, col), min(slab, depth - k), min(panel, cols - col));
  }

  // Runs `p` in slices of its depth. `b_step` moves `p.b` on by one.
  void in_slices(void (*loop)(const Product&), Product p, i64 slice, i64 b_step) const {
    for (i64 rest = p.depth; p.depth = min(rest, slice), loop(p), (rest -= slice) > 0; p.add = true) {
      p.a += slice * gemm_.size;
      p.b += slice * b_step;
    }
  }

  // `p` describes all but the right operand, whose block is `right` unless it has been packed.
  void multiply(char* own, Product p, Grid right) const {
    const i64 size = gemm_.size, panel = gemm_.panel_cols;
    if (dots_) {
      p.b = in_place_ ? right.data : own + right_;
      p.b_stride = in_place_ ? right.col_step : p.depth * size;
      return in_slices(in_place_ ? gemm_.stored_dots : gemm_.dots, p, kMaxDepth, in_place_ ? gemm_.stored_size : size);
    }
    bool prepared = kernel_.b == kPanels;
    if (in_place_ && !prepared) {
      Product whole = p;
      whole.cols = p.cols / gemm_.lanes * gemm_.lanes;
      whole.b = right.data;
      whole.b_stride = right.row_step;
      whole.b_panel_stride = panel * gemm_.stored_size;
      whole.b_vector_stride = gemm_.lanes * gemm_.stored_size;
      // The hardware prefetches only a few rows at once; more rows of sums can afford to wait.
      i64 slab = space_.shape[kCols] <= 2 * panel ? kSumDepth : space_.shape[kRows] <= kFewRows ? 8 : 24;
      in_slices(gemm_.stored_panels, whole, slab, right.row_step);
      if ((p.cols -= whole.cols) == 0) return;
      p.c += whole.cols * size;
      pack_right(own, right.from(0, whole.cols), p.depth, p.cols);  // a whole vector would overrun
    }
    p.b = prepared ? right.data : own + right_;
    p.b_stride = prepared ? kPackedBytes : panel * size;
    p.b_vector_stride = gemm_.lanes * size * (prepared ? space_.shape[kDepth] : 1);
    p.b_panel_stride = (prepared ? space_.shape[kDepth] : p.depth) * panel * size;
    p.cols = ceil_div(p.cols, gemm_.lanes) * gemm_.lanes;
    in_slices(gemm_.panels, p, kSumDepth, p.b_stride);
  }

  int epilogue(char* own, char* const* origins, const Product& p, i64 row, i64 col) const {
    char* data[kMaxOperands] = {p.c};
    i64 row_strides[kMaxOperands] = {p.c_stride};
    auto outside = [&](int k) { return Grid{origins[k], step(kCols, k), step(kRows, k)}.from(row, col); };
    auto inside = [&](int k) { return Grid{own + buffers_[k], slot(k).size, cols_ * slot(k).size}; };
    for (int k = kExtras; k < space_.operands; k++) {
      Grid grid = is_adjacent(k) ? outside(k) : inside(k);
      if (!is_adjacent(k) && k <= kernel_.epilogue.inputs) copy_grid(slot(k).size, grid, outside(k), p.rows, p.cols);
      data[k - 1] = grid.data;
      row_strides[k - 1] = grid.row_step;
    }
    Tile tile{p.rows, p.cols, data, row_strides, false};
    if (int status = kernel_.epilogue.loop(&tile)) return status;
    for (int k = kernel_.epilogue.inputs + 1; k < space_.operands; k++)
      if (!is_adjacent(k)) copy_grid(slot(k).size, outside(k), inside(k), p.rows, p.cols);
    return 0;
  }

  int run_block(i64 block, int thread) const {
    char *own = memory_ + thread * parts_.bytes, *origins[kMaxOperands];
    const i64 depth = space_.shape[kDepth], first_row = block % row_blocks_ * rows_, col = block / row_blocks_ % col_blocks_ * cols_;
    const i64 end_row = min(first_row + rows_, space_.shape[kRows]), cols = min(cols_, space_.shape[kCols] - col);
    for (int k = 0; k < space_.operands; k++) origins[k] = space_.data[k];
    for (i64 d = kBatch, rest = block / row_blocks_ / col_blocks_; d < space_.rank; rest /= space_.shape[d++])
      for (int k = 0; k < space_.operands; k++) origins[k] += rest % space_.shape[d] * step(d, k);

    for (i64 k = 0; k == 0 || k < depth; k += depth_) {
      i64 slice = min(depth_, depth - k);
      Grid right = Grid{origins[kRight], step(kCols, kRight), step(kDepth, kRight)}.from(k, col);
      if (kernel_.b == kPanels) right.data = origins[kRight] + col * depth * gemm_.size + k * kPackedBytes;
      // Blocks of a broadcast operand may share an address and differ in size.
      bool reusable = cols == min(cols_, space_.shape[kCols]) && slice == depth_;
      if (!in_place_ && !(reusable && packed(thread) == right.data)) pack_right(own, right, slice, cols);
      packed(thread) = reusable ? right.data : nullptr;
      for (i64 row = first_row; row < end_row; row += strip_) {
        Grid left = Grid{origins[kLeft], step(kDepth, kLeft), step(kRows, kLeft)}.from(row, k);
        char* sums = own + sums_ + (depth_ < depth ? row - first_row : 0) * sums_stride_;
        Product p{left.data, nullptr, sums, left.row_step, 0, 0, 0, sums_stride_, min(strip_, end_row - row), cols, slice, k > 0};
        if (kernel_.b == kPanels && slice == depth && space_.shape[kRows] > kFewRows / 2) {
          // Weights come from memory, so the next block's arrive during the whole of this one.
          const i64 bytes = cols * depth * gemm_.size, rows = end_row - first_row;
          p.ahead = right.data + bytes + bytes * (row - first_row) / rows;
          p.ahead_step = end_row < space_.shape[kRows] ? 0 : ceil_div(gemm_.lanes * gemm_.size, ceil_div(rows, 6));
        }
        if (copies_left_) {
          pack(kernel_.a, own, own + left_, slice, left, p.rows, slice);
          p.a = own + left_;
          p.a_stride = slice * gemm_.size;
        }
        multiply(own, p, right);
        if (k + slice < depth) continue;
        if (int status = epilogue(own, origins, p, row, col)) return status;
      }
    }
    return 0;
  }

  static int work(const void* self, i64 begin, i64 end, int thread) {
    for (i64 block = begin; block < end; block++)
      if (int status = ((const Multiply*)self)->run_block(block, thread)) return status;
    return 0;
  }

  const Matmul& kernel_;
  const Gemm& gemm_;
  Space& space_;
  f64 cost_;
  int threads_;
  bool dots_;         // sums run along the lanes, which suits few columns or a transposed operand
  bool in_place_;     // the right operand is read where it lies
  bool copies_left_;
  i64 depth_, cols_, rows_, strip_, col_blocks_, row_blocks_;
  Parts parts_;  // of each thread's memory
  i64 sums_, sums_stride_, left_, right_, halves_, buffers_[kMaxOperands];
  char* memory_;
};

}  // namespace opsmith
