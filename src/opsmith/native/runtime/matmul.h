// Runs a matmul with its epilogue.
//
// A block of the right operand is packed to stay in the second-level cache. Strips of the left
// one pass over it, and the epilogue takes each strip of sums while it is still in the first.
// With few rows, the right operand is instead read once, where it lies.
#pragma once
#include "matmul_plan.h"

namespace opsmith {

class Multiply : MatmulPlan {
 public:
  static int run(const Matmul& kernel, const Gemm& gemm, Space& space, Host& host) {
    if (space.count(kCols, space.rank) == 0) return 0;
    Multiply self(kernel, gemm, space, host);
    self.host_ = &host;
    self.memory_ =
        host.scratch(host, self.threads_ * self.parts_.bytes + self.pieces_ * self.piece_bytes_);
    if (!self.memory_) return kNoMemory;
    for (int thread = 0; thread < self.threads_; thread++) self.packed(thread) = nullptr;
    const i64 blocks = self.row_blocks_ * self.pieces_ * self.col_blocks_ * self.groups_;
    const int status = host.run(work, &self, blocks * space.count(kBatch + 1, space.rank),
                                self.cost_, self.threads_);
    return status || self.pieces_ == 1 ? status : self.join_pieces();
  }

 private:
  using MatmulPlan::MatmulPlan;

  const char*& packed(int thread) const { return *(const char**)(memory_ + thread * parts_.bytes); }

  // Copies a matrix into contiguous rows of the sums' type.
  void pack(Storage storage, char* own, char* to, i64 pitch, Grid from, i64 rows, i64 cols) const {
    const bool narrow = storage < kPlain;
    const int size = storage == kNarrow ? gemm_.stored_size : narrow ? 2 : gemm_.size;
    char* target = narrow ? own + narrow_ : to;
    if (cols < pitch)
      __builtin_memset(target, 0, rows * pitch * size);  // stale subnormals are slow
    copy_grid(size, {target, size, pitch * size}, from, rows, cols);
    if (narrow) gemm_.widen[storage](to, target, rows * pitch);
  }

  void pack_right(char* own, Grid from, i64 depth, i64 cols) const {
    const i64 panel = gemm_.panel_cols, size = gemm_.size;
    if (dots_) return pack(kernel_.b, own, own + right_, depth, from.transposed(), cols, depth);
    if (from.col_step == gemm_.stored_size)
      return gemm_.pack(
          {nullptr, from.data, own + right_, 0, from.row_step, 0, 0, 0, 0, cols, depth, false});
    for (i64 col = 0; col < cols; col += panel)
      pack(kernel_.b, own, own + right_ + col * depth * size, panel, from.from(0, col), depth,
           min(panel, cols - col));
  }

  // Runs `p` in slices of its depth. `b_step` moves `p.b` on by one.
  void in_slices(void (*loop)(const Product&), Product p, i64 slice, i64 b_step) const {
    for (i64 rest = p.depth;; rest -= slice) {
      p.depth = min(rest, slice);
      loop(p);
      if (rest <= slice) return;
      p.add = true;
      p.a += slice * gemm_.size;
      p.b += slice * b_step;
    }
  }

  // For a right operand that is read where it lies, by columns.
  void stream_columns(const Product& p, Grid right) const {
    const i64 width = p.rows > 3 && right_exceeds(kSecondCache) ? 4 : p.cols;
    for (i64 col = 0; col < p.cols; col += width) {
      Product part = p;
      part.b = right.at(0, col);
      part.b_stride = right.col_step;
      part.c += col * gemm_.size;
      part.cols = min(width, p.cols - col);
      part.fetches = p.rows <= 3 && right.col_step == p.depth * gemm_.stored_size &&
                     p.depth <= kMaxDepth && right_exceeds(kThirdCache);
      Soon soon;
      if (col + width < p.cols)
        prefetch(part, soon.add(right.from(0, col + width).transposed(), width, p.depth));
      in_slices(gemm_.stored_dots, part, kMaxDepth, gemm_.stored_size);
    }
  }

  // The columns before a row of the right operand reaches a cache line, if it is worth their tile.
  i64 head(Grid right, i64 cols) const {
    const bool pays =
        in_place_ && !dots_ && kernel_.b != kPanels && cols >= 512 && right.row_step % 64 == 0;
    return pays ? -(u64)right.data % 64 / gemm_.stored_size : 0;
  }

  // The same, by slabs of rows.
  void stream_rows(char* own, Product p, Grid right) const {
    const bool is_large = right_exceeds(kFirstCache),
               narrow = space_.shape[kCols] <= 2 * gemm_.panel_cols;
    p.b_stride = right.row_step;
    p.b_panel_stride = gemm_.panel_cols * gemm_.stored_size;
    p.b_vector_stride = gemm_.lanes * gemm_.stored_size;
    p.panel = p.rows >= 4 && is_large ? own + right_ : nullptr;
    // Rows that are a power of two apart share few cache sets. The hardware prefetches only a few.
    const i64 fit = kSecondCache / 2 / (space_.shape[kCols] * gemm_.stored_size) / 8 * 8;
    const i64 slab = !is_large || narrow ? kSumDepth
                     : p.panel           ? max<i64>(24, min<i64>(fit, 128))
                                         : Gemm::kRowDepth;
    const i64 depth = p.depth, first = head(right, p.cols);
    for (i64 k = 0; k == 0 || k < depth; k += slab, p.a += slab * gemm_.size, p.add = true) {
      Product part = p;
      part.b = right.at(k, 0);
      part.depth = min(slab, depth - k);
      part.cols = first;
      if (first) gemm_.stored_panels(part);
      part.b = right.at(k, first);
      part.c += first * gemm_.size;
      part.cols = p.cols - first;
      gemm_.stored_panels(part);
    }
  }

  i64 packed_row() const { return kPackedBytes / gemm_.size * gemm_.stored_size; }

  // `p` describes all but the right operand, whose block is `right` unless it has been packed.
  void multiply(char* own, Product p, Grid right) const {
    const i64 size = gemm_.size, panel = gemm_.panel_cols;
    const bool prepared = kernel_.b == kPanels;
    if (in_place_ && !prepared)
      return dots_ ? stream_columns(p, right) : stream_rows(own, p, right);
    p.b = prepared ? right.data : own + right_;
    if (dots_) {
      p.b_stride = p.depth * size;
      return in_slices(gemm_.dots, p, kMaxDepth, size);
    }
    const i64 column = space_.shape[kDepth] * gemm_.stored_size;
    p.b_stride = prepared ? packed_row() : panel * size;
    p.b_vector_stride = gemm_.lanes * (prepared ? column : size);
    p.b_panel_stride = panel * (prepared ? column : p.depth * size);
    const int spare = -p.cols & (gemm_.lanes - 1);  // a whole tile is faster than a partial one
    p.cols += spare;
    p.spare = direct_ || p.cols - spare <= Gemm::kSlim ? spare : 0;
    in_slices(prepared ? gemm_.packed : gemm_.panels, p, kSumDepth, p.b_stride);
  }

  // A block of the result, and where each operand's matrix starts.
  struct Block {
    char *own, *origins[kMaxOperands];
    i64 first_row, end_row, col, cols, piece;
  };

  char* piece_sums(i64 piece, i64 row) const {
    return memory_ + threads_ * parts_.bytes + piece * piece_bytes_ + row * sums_stride_;
  }

  Grid left_at(const Block& b, i64 row, i64 k) const {
    return Grid{b.origins[kLeft], step(kDepth, kLeft), step(kRows, kLeft)}.from(row, k);
  }

  Grid right_at(const Block& b, i64 k, i64 col) const {
    if (kernel_.b == kPanels)
      return {b.origins[kRight] + col * space_.shape[kDepth] * gemm_.stored_size + k * packed_row(),
              0, 0};
    return Grid{b.origins[kRight], step(kCols, kRight), step(kDepth, kRight)}.from(k, col);
  }

  // The rows of stacked matrices follow on, even where each has only one.
  Grid extra_at(const Block& b, int k, i64 row) const {
    return Grid{b.origins[k], step(kCols, k), step(space_.shape[kRows] == 1 ? kBatch : kRows, k)}
        .from(row, b.col);
  }

  // Weights come from memory, so each strip prefetches its share of their next block. Failing
  // that, it prefetches its output, whose stores would otherwise wait.
  void look_ahead(Soon& soon, const Block& b, i64 row, i64 strip) const {
    const i64 depth = space_.shape[kDepth], rows = space_.shape[kRows], cols = space_.shape[kCols],
              out = space_.operands - 1;
    const bool prepared = kernel_.b == kPanels;
    if (dots_ || rows <= 4 || depth_ < depth) return;
    if (b.end_row == rows &&
        (prepared || (step(kCols, kRight) == gemm_.stored_size && right_exceeds(kThirdCache)))) {
      Grid next = right_at(b, 0, b.col + cols_);
      // Past the end are most likely the next matmul's.
      if (prepared) next = {next.data, gemm_.stored_size, b.cols * gemm_.stored_size};
      const i64 count = rows - b.first_row, begin = depth * (row - b.first_row) / count,
                end = depth * (row + strip - b.first_row) / count;
      soon.add(next.from(begin, 0), end - begin,
               prepared ? b.cols : min(cols_, cols - b.col - cols_));
    } else if (rows * cols * slot(out).size > kSecondCache && is_adjacent(out) && !direct_) {
      soon.add(extra_at(b, out, row), strip, b.cols);
    }
  }

  // The columns of a block that the strip which ends before `row` computes.
  i64 cols_before(const Block& b, i64 row) const {
    return is_symmetric_ ? min(b.cols, row - b.col) : b.cols;
  }

  int finish(const Block& b, char* sums, i64 row, i64 rows) const {
    int status = epilogue(b.own, sums, rows, cols_before(b, row + rows),
                          [&](int k) { return extra_at(b, k, row); });
    const Grid own{sums, gemm_.size, sums_stride_},
        turned{b.own + mirror_, gemm_.size, sums_stride_};
    for (i64 col = 0; is_symmetric_ && !status && col < cols_before(b, row); col += strip_) {
      const i64 count = min(strip_, cols_before(b, row) - col);
      copy_grid(gemm_.size, turned, own.from(0, col).transposed(), count, rows);
      status = epilogue(b.own, turned.data, count, rows,
                        [&](int k) { return extra_at(b, k, b.col + col).from(0, row - b.col); });
    }
    return status;
  }

  // One matrix's part of a block. `stacked` rows of sums, from the matrices before it, are waiting.
  int run_matrix(const Block& b, int thread, i64 stacked, bool last) const {
    const i64 depth = space_.shape[kDepth];
    const i64 shift = group_ > 1 ? 0
                                 : -head(right_at(b, 0, b.col), b.cols) * gemm_.size &
                                       63;  // aligns the sums after it
    const i64 begin = b.piece * depth / pieces_, end = (b.piece + 1) * depth / pieces_;
    for (i64 k = begin; k == 0 || k < end; k += depth_) {
      const i64 slice = min(depth_, end - k);
      const Grid right = right_at(b, k, b.col);
      if (!in_place_) {
        // Blocks of a broadcast operand may share an address and differ in size.
        const bool reusable = b.cols == min(cols_, space_.shape[kCols]) && slice == depth_;
        if (!reusable || packed(thread) != right.data) pack_right(b.own, right, slice, b.cols);
        packed(thread) = reusable ? right.data : nullptr;
      }
      for (i64 row = b.first_row; row < b.end_row; row += strip_) {
        if (host_->is_stopped()) return kStopped;
        const i64 rows = min(strip_, b.end_row - row), cols = cols_before(b, row + rows);
        if (cols <= 0) continue;
        const Grid left = left_at(b, row, k);
        char* sums = pieces_ > 1 ? piece_sums(b.piece, row)
                                 : b.own + sums_ + shift +
                                       (depth_ < depth ? row - b.first_row : 0) * sums_stride_;
        const Grid to = direct_ ? extra_at(b, kExtras, stacked + row)
                                : Grid{sums + stacked * sums_stride_, 0, sums_stride_};
        Product p{left.data, nullptr,     to.data, left.row_step, 0,     0,
                  0,         to.row_step, rows,    cols,          slice, k > begin};
        Soon soon;
        if (!in_place_ || kernel_.b == kPanels) {
          look_ahead(soon, b, row, rows);
          prefetch(p, soon);
        }
        if (copies_left_) {
          pack(kernel_.a, b.own, b.own + left_, slice, left, p.rows, slice);
          p.a = b.own + left_;
          p.a_stride = slice * gemm_.size;
        }
        multiply(b.own, p, right);
        if (k + slice < depth || !last || direct_ || pieces_ > 1) continue;
        if (int status = finish(b, sums, row, stacked + p.rows)) return status;
      }
    }
    return 0;
  }

  // Stacked matrices that need no packing or slicing, and that take less time than planning would.
  int run_small(const Block& b, i64 count) const {
    const i64 rows = space_.shape[kRows], stored = gemm_.stored_size;
    const Grid to = direct_ ? extra_at(b, kExtras, 0) : Grid{b.own + sums_, 0, sums_stride_};
    Product p{b.origins[kLeft],
              b.origins[kRight],
              to.data,
              step(kRows, kLeft),
              step(kDepth, kRight),
              gemm_.panel_cols * stored,
              gemm_.lanes * stored,
              to.row_step,
              rows,
              b.cols,
              space_.shape[kDepth],
              false};
    for (i64 i = 0; i < count;
         i++, p.a += step(kBatch, kLeft), p.b += step(kBatch, kRight), p.c += rows * p.c_stride)
      gemm_.stored_panels(p);
    return direct_ ? 0 : finish(b, to.data, 0, count * rows);
  }

  int run_block(i64 index, int thread) const {
    Block b;
    b.own = memory_ + thread * parts_.bytes;
    b.first_row = index % row_blocks_ * rows_;
    b.end_row = min(b.first_row + rows_, space_.shape[kRows]);
    index /= row_blocks_;
    b.piece = next_digit(index, pieces_);
    b.col = index % col_blocks_ * cols_;
    b.cols = min(cols_, space_.shape[kCols] - b.col);
    index /= col_blocks_;
    const i64 first = index % groups_ * group_, count = min(group_, space_.shape[kBatch] - first);
    for (int k = 0; k < space_.operands; k++)
      b.origins[k] = space_.data[k] + first * step(kBatch, k);
    for (i64 d = kBatch + 1, rest = index / groups_; d < space_.rank; rest /= space_.shape[d++])
      for (int k = 0; k < space_.operands; k++) b.origins[k] += rest % space_.shape[d] * step(d, k);
    if (cols_before(b, b.end_row) <= 0) return 0;
    if (small_) return host_->is_stopped() ? kStopped : run_small(b, count);
    for (i64 i = 0; i < count;
         i++, b.origins[kLeft] += step(kBatch, kLeft), b.origins[kRight] += step(kBatch, kRight))
      if (int status = run_matrix(b, thread, i * space_.shape[kRows], i + 1 == count))
        return status;
    return 0;
  }

  int join_pieces() const {
    for (i64 gap = 1; gap < pieces_; gap *= 2)
      for (i64 to = 0; to < pieces_; to += 2 * gap)
        for (i64 row = 0; row < space_.shape[kRows]; row++)
          gemm_.add(piece_sums(to, row), piece_sums(to + gap, row), space_.shape[kCols]);
    Block b{memory_, {}, 0, space_.shape[kRows], 0, space_.shape[kCols]};
    for (int k = 0; k < space_.operands; k++) b.origins[k] = space_.data[k];
    for (i64 row = 0; row < b.end_row; row += strip_)
      if (int status = finish(b, piece_sums(0, row), row, min(strip_, b.end_row - row)))
        return status;
    return 0;
  }

  static int work(const void* self, i64 begin, i64 end, int thread) {
    for (i64 block = begin; block < end; block++)
      if (int status = ((const Multiply*)self)->run_block(block, thread)) return status;
    return 0;
  }

  char* memory_;
  Host* host_;
};

}  // namespace opsmith
