// The matmul driver: cache blocking, packing and threads round the microkernels of gemm/gemm.h.
//
//   for each task, in parallel: a matrix of the batch, NC columns, a split-K range and MC rows
//     for each KC of K
//       pack KC x NC of B into micro-panels, which stay in L2
//       for each strip of the MC rows
//         copy the strip's A, if it is strided or narrow
//         run the microkernels, into accumulators in L1
//         run the epilogue on those, after the last KC
//
// With a small M, packing does not pay, and B is read once in place. A constant B is prepacked.
#pragma once
#include "matmul_plan.h"

namespace opsmith {

class Multiply : MatmulPlan {
 public:
  static int run(const Matmul& kernel, const Gemm& gemm, Space& space, Host& host) {
    if (space.count(kN, space.rank) == 0) return 0;
    Multiply self(kernel, chosen(kernel, gemm, space), space, host);
    self.host_ = &host;
    self.memory_ =
        host.scratch(host, self.threads_ * self.layout_.bytes + self.k_splits_ * self.split_bytes_);
    if (!self.memory_) return kNoMemory;
    for (int thread = 0; thread < self.threads_; thread++) self.last_packed(thread) = nullptr;
    const i64 tasks = self.m_blocks_ * self.k_splits_ * self.n_blocks_ * self.stacks_;
    const int status = host.run(work, &self, tasks * space.count(kBatch + 1, space.rank),
                                self.cost_, self.threads_);
    return status || self.k_splits_ == 1 ? status : self.reduce_splits();
  }

 private:
  using MatmulPlan::MatmulPlan;

  // A few rows cannot repay interleaving the rows of B, which the fallback reads in place.
  static const Gemm& chosen(const Matmul& kernel, const Gemm& gemm, const Space& space) {
    if (gemm.group == 1 || kernel.b == kPrepacked) return runnable(gemm);
    const bool shares_b = space.rank > kBatch && space.strides[kBatch][kB] == 0;
    const i64 rows = space.count(kM, shares_b ? kBatch + 1 : kBatch);
    return rows <= 4 && space.strides[kN][kB] == gemm.b_element() ? *gemm.fallback : runnable(gemm);
  }

  const char*& last_packed(int thread) const {
    return *(const char**)(memory_ + thread * layout_.bytes);
  }

  // The elements in `kc` steps of K, from step `k` on.
  i64 elements(i64 k, i64 kc) const { return min(kc * gemm_.group, k_elements_ - k * gemm_.group); }

  void pack_b(char* scratch, Grid from, i64 k, i64 kc, i64 cols) const {
    const Packer packer{gemm_, scratch + narrow_};
    if (uses_dots_)
      packer.rows(kernel_.b, scratch + packed_b_, kc, from.transposed(), cols, elements(k, kc));
    else packer.panels(scratch + packed_b_, from, elements(k, kc), cols);
  }

  // Runs `p` a `slice` of K at a time. `b_step` is B's stride along K.
  void in_k_slices(void (*microkernel)(const GemmArgs&), GemmArgs p, i64 slice, i64 b_step) const {
    for (i64 rest = p.k;; rest -= slice) {
      p.k = min(rest, slice);
      microkernel(p);
      if (rest <= slice) return;
      p.accumulate = true;
      p.a += slice * gemm_.acc_size;
      p.b += slice * b_step;
    }
  }

  // Dot products, with a transposed B that is read in place.
  void multiply_col_major(const GemmArgs& p, Grid b) const {
    const i64 width = p.m > 3 && b_exceeds(kL2Bytes) ? 4 : p.n;
    for (i64 col = 0; col < p.n; col += width) {
      GemmArgs part = p;
      part.b = b.at(0, col);
      part.b_stride = b.col_step;
      part.c += col * gemm_.acc_size;
      part.n = min(width, p.n - col);
      part.prefetches_b =
          p.m <= 3 && b.col_step == p.k * gemm_.b_size && p.k <= kMaxKC && b_exceeds(kL3Bytes);
      PrefetchList upcoming;
      if (col + width < p.n)
        prefetch(part, upcoming.add(b.from(0, col + width).transposed(), width, p.k * gemm_.group));
      in_k_slices(gemm_.dots_in_place, part, kMaxKC, gemm_.b_size);
    }
  }

  // The columns to peel so that B's rows start on a cache line, if that is worth an extra call.
  i64 peeled_cols(Grid b, i64 cols) const {
    const bool pays = b_in_place_ && !uses_dots_ && kernel_.b != kPrepacked && cols >= 512 &&
                      b.row_step % 64 == 0;
    return pays ? -(u64)b.data % 64 / gemm_.b_size : 0;
  }

  // Multiplies by a row-major B that is read in place, a slab of its rows at a time.
  void multiply_row_major(char* scratch, GemmArgs p, Grid b) const {
    const bool is_large = b_exceeds(kL1Bytes), narrow = space_.shape[kN] <= 2 * gemm_.nr;
    p.b_stride = b.row_step;
    p.b_panel_stride = gemm_.nr * gemm_.b_size;
    p.b_vector_stride = gemm_.lanes * gemm_.b_size;
    p.packed_b = p.m >= 4 && is_large ? scratch + packed_b_ : nullptr;
    // Rows that are a power of two apart share few cache sets. The hardware prefetches only a few.
    const i64 fit = kL2Bytes / 2 / (space_.shape[kN] * gemm_.b_size) / 8 * 8;
    const i64 slab = !is_large || narrow ? kAccumulateK
                     : p.packed_b        ? max<i64>(24, min<i64>(fit, 128))
                                         : Gemm::kGemvK;
    const i64 depth = p.k, first = peeled_cols(b, p.n);
    for (i64 k = 0; k == 0 || k < depth;
         k += slab, p.a += slab * gemm_.acc_size, p.accumulate = true) {
      GemmArgs part = p;
      part.b = b.at(k, 0);
      part.k = min(slab, depth - k);
      part.n = first;
      if (first) gemm_.multiply_in_place(part);
      part.b = b.at(k, first);
      part.c += first * gemm_.acc_size;
      part.n = p.n - first;
      // The rows that use the packed copy leave memory idle, so they prefetch the next slab.
      PrefetchList upcoming;
      if (p.packed_b && b_exceeds(kL2Bytes))
        prefetch(part, upcoming.add(b.from(k + slab, 0), min(slab, depth - k - part.k), p.n));
      gemm_.multiply_in_place(part);
    }
  }

  i64 packed_row() const { return kPackedBytes / gemm_.acc_size * gemm_.b_size; }

  // `p` describes all but B. `b` is its block, which is in `scratch` instead if it was packed.
  void multiply(char* scratch, GemmArgs p, Grid b) const {
    const i64 size = gemm_.acc_size, nr = gemm_.nr;
    const bool prepacked = kernel_.b == kPrepacked;
    if (b_in_place_ && !prepacked)
      return uses_dots_ ? multiply_col_major(p, b) : multiply_row_major(scratch, p, b);
    p.b = prepacked ? b.data : scratch + packed_b_;
    if (uses_dots_) {
      p.b_stride = p.k * size;
      return in_k_slices(gemm_.dots, p, kMaxKC, size);
    }
    const i64 column = space_.shape[kK] * gemm_.b_size;
    p.b_stride = prepacked ? packed_row() : nr * size;
    p.b_vector_stride = gemm_.lanes * (prepacked ? column : size);
    p.b_panel_stride = nr * (prepacked ? column : p.k * size);
    const int padding = -p.n & (gemm_.lanes - 1);  // a whole vector is faster than a partial one
    p.n += padding;
    p.n_padding = stores_directly_ || p.n - padding <= Gemm::kTinyK ? padding : 0;
    in_k_slices(prepacked ? gemm_.multiply_prepacked : gemm_.multiply, p, kAccumulateK, p.b_stride);
  }

  // MC x NC of the result, for one split-K range, and where each operand's matrix starts.
  struct Task {
    char *scratch, *origins[kMaxOperands];
    i64 first_row, end_row, col, cols, split;
  };

  char* split_acc(i64 split, i64 row) const {
    return memory_ + threads_ * layout_.bytes + split * split_bytes_ + row * acc_stride_;
  }

  Grid a_at(const Task& t, i64 row, i64 k) const {
    return Grid{t.origins[kA], step(kK, kA), step(kM, kA)}.from(row, k * gemm_.group);
  }

  Grid b_at(const Task& t, i64 k, i64 col) const {
    if (kernel_.b == kPrepacked)
      return {t.origins[kB] + col * space_.shape[kK] * gemm_.b_size + k * packed_row(), 0, 0};
    return Grid{t.origins[kB], step(kN, kB), step(kK, kB)}.from(k * gemm_.group, col);
  }

  // Stacked matrices of one row each are the batch's stride apart.
  Grid epilogue_operand(const Task& t, int op, i64 row) const {
    return Grid{t.origins[op], step(kN, op), step(space_.shape[kM] == 1 ? kBatch : kM, op)}.from(
        row, t.col);
  }

  // Weights come from DRAM, so each strip prefetches its share of B's next block. Failing that, it
  // prefetches its output, whose stores would otherwise miss.
  void add_prefetches(PrefetchList& upcoming, const Task& t, i64 row, i64 strip) const {
    const i64 depth = space_.shape[kK], rows = space_.shape[kM], cols = space_.shape[kN],
              out = space_.operands - 1;
    const bool prepacked = kernel_.b == kPrepacked;
    if (uses_dots_ || rows <= 4 || kc_ < depth) return;
    if (t.end_row == rows &&
        (prepacked || (step(kN, kB) == gemm_.b_element() && b_exceeds(kL3Bytes)))) {
      Grid next = b_at(t, 0, t.col + nc_);
      // What follows prepacked weights is most likely the next matmul's.
      if (prepacked) next = {next.data, gemm_.b_size, t.cols * gemm_.b_size};
      const i64 count = rows - t.first_row, lines = prepacked ? depth : k_elements_,
                begin = lines * (row - t.first_row) / count,
                end = lines * (row + strip - t.first_row) / count;
      upcoming.add(next.from(begin, 0), end - begin,
                   prepacked ? t.cols : min(nc_, cols - t.col - nc_));
    } else if (rows * cols * arg(out).size > kL2Bytes && is_adjacent(out) && !stores_directly_) {
      upcoming.add(epilogue_operand(t, out, row), strip, t.cols);
    }
  }

  // How many of the task's columns the strip that ends at `row` computes; the rest are mirrored.
  i64 computed_cols(const Task& t, i64 row) const {
    return is_symmetric_ ? min(t.cols, row - t.col) : t.cols;
  }

  int finish(const Task& t, char* acc, i64 row, i64 rows) const {
    int status = epilogue(t.scratch, acc, rows, computed_cols(t, row + rows),
                          [&](int op) { return epilogue_operand(t, op, row); });
    const Grid computed{acc, gemm_.acc_size, acc_stride_},
        transposed{t.scratch + mirror_, gemm_.acc_size, acc_stride_};
    for (i64 col = 0; is_symmetric_ && !status && col < computed_cols(t, row); col += strip_) {
      const i64 count = min(strip_, computed_cols(t, row) - col);
      copy_grid(gemm_.acc_size, transposed, computed.from(0, col).transposed(), count, rows);
      status = epilogue(t.scratch, transposed.data, count, rows, [&](int op) {
        return epilogue_operand(t, op, t.col + col).from(0, row - t.col);
      });
    }
    return status;
  }

  // One matrix of a task. The matrices before it left `stacked` rows waiting for the epilogue.
  int run_matrix(const Task& t, int thread, i64 stacked, bool last) const {
    const i64 depth = space_.shape[kK];
    const i64 shift = stack_ > 1 ? 0
                                 : -peeled_cols(b_at(t, 0, t.col), t.cols) * gemm_.acc_size &
                                       63;  // aligns the accumulators after the peeled columns
    const i64 begin = t.split * depth / k_splits_, end = (t.split + 1) * depth / k_splits_;
    for (i64 k = begin; k == 0 || k < end; k += kc_) {
      const i64 kc = min(kc_, end - k);
      const Grid b = b_at(t, k, t.col);
      if (!b_in_place_) {
        // Blocks of a broadcast operand may share an address and differ in size.
        const bool reusable = t.cols == min(nc_, space_.shape[kN]) &&
                              elements(k, kc) == min(kc_ * gemm_.group, k_elements_);
        if (!reusable || last_packed(thread) != b.data) pack_b(t.scratch, b, k, kc, t.cols);
        last_packed(thread) = reusable ? b.data : nullptr;
      }
      for (i64 row = t.first_row; row < t.end_row; row += strip_) {
        if (host_->is_stopped()) return kStopped;
        const i64 rows = min(strip_, t.end_row - row), cols = computed_cols(t, row + rows);
        if (cols <= 0) continue;
        const Grid a = a_at(t, row, k);
        char* acc = k_splits_ > 1 ? split_acc(t.split, row)
                                  : t.scratch + acc_ + shift +
                                        (kc_ < depth ? row - t.first_row : 0) * acc_stride_;
        const Grid to = stores_directly_ ? epilogue_operand(t, kEpilogue, stacked + row)
                                         : Grid{acc + stacked * acc_stride_, 0, acc_stride_};
        GemmArgs p{.a = a.data,
                   .c = to.data,
                   .a_stride = a.row_step,
                   .c_stride = to.row_step,
                   .m = rows,
                   .n = cols,
                   .k = kc,
                   .accumulate = k > begin};
        PrefetchList upcoming;
        if (!b_in_place_ || kernel_.b == kPrepacked) {
          add_prefetches(upcoming, t, row, rows);
          prefetch(p, upcoming);
        }
        if (packs_a_) {
          Packer{gemm_, t.scratch + narrow_}.rows(kernel_.a, t.scratch + packed_a_, kc, a, p.m,
                                                  elements(k, kc));
          p.a = t.scratch + packed_a_;
          p.a_stride = kc * gemm_.acc_size;
        }
        multiply(t.scratch, p, b);
        if (k + kc < depth || !last || stores_directly_ || k_splits_ > 1) continue;
        if (int status = finish(t, acc, row, stacked + p.m)) return status;
      }
    }
    return 0;
  }

  // Stacked matrices that need no packing or slicing, and that take less time than planning would.
  int run_small(const Task& t, i64 count) const {
    const i64 rows = space_.shape[kM], stored = gemm_.b_size;
    const Grid to = stores_directly_ ? epilogue_operand(t, kEpilogue, 0)
                                     : Grid{t.scratch + acc_, 0, acc_stride_};
    GemmArgs p{.a = t.origins[kA],
               .b = t.origins[kB],
               .c = to.data,
               .a_stride = step(kM, kA),
               .b_stride = step(kK, kB),
               .b_panel_stride = gemm_.nr * stored,
               .b_vector_stride = gemm_.lanes * stored,
               .c_stride = to.row_step,
               .m = rows,
               .n = t.cols,
               .k = space_.shape[kK]};
    for (i64 i = 0; i < count;
         i++, p.a += step(kBatch, kA), p.b += step(kBatch, kB), p.c += rows * p.c_stride)
      gemm_.multiply_in_place(p);
    return stores_directly_ ? 0 : finish(t, to.data, 0, count * rows);
  }

  int run_task(i64 index, int thread) const {
    Task t;
    t.scratch = memory_ + thread * layout_.bytes;
    t.first_row = next_digit(index, m_blocks_) * mc_;
    t.end_row = min(t.first_row + mc_, space_.shape[kM]);
    t.split = next_digit(index, k_splits_);
    t.col = next_digit(index, n_blocks_) * nc_;
    t.cols = min(nc_, space_.shape[kN] - t.col);
    const i64 first = next_digit(index, stacks_) * stack_,
              count = min(stack_, space_.shape[kBatch] - first);
    for (int op = 0; op < space_.operands; op++)
      t.origins[op] = space_.data[op] + first * step(kBatch, op);
    for (i64 d = kBatch + 1, rest = index; d < space_.rank; rest /= space_.shape[d++])
      for (int op = 0; op < space_.operands; op++)
        t.origins[op] += rest % space_.shape[d] * step(d, op);
    if (computed_cols(t, t.end_row) <= 0) return 0;
    if (small_) return host_->is_stopped() ? kStopped : run_small(t, count);
    for (i64 i = 0; i < count;
         i++, t.origins[kA] += step(kBatch, kA), t.origins[kB] += step(kBatch, kB))
      if (int status = run_matrix(t, thread, i * space_.shape[kM], i + 1 == count)) return status;
    return 0;
  }

  int reduce_splits() const {
    for (i64 gap = 1; gap < k_splits_; gap *= 2)
      for (i64 to = 0; to < k_splits_; to += 2 * gap)
        for (i64 row = 0; row < space_.shape[kM]; row++)
          gemm_.add(split_acc(to, row), split_acc(to + gap, row), space_.shape[kN]);
    Task t{.scratch = memory_, .end_row = space_.shape[kM], .cols = space_.shape[kN]};
    for (int op = 0; op < space_.operands; op++) t.origins[op] = space_.data[op];
    for (i64 row = 0; row < t.end_row; row += strip_)
      if (int status = finish(t, split_acc(0, row), row, min(strip_, t.end_row - row)))
        return status;
    return 0;
  }

  static int work(const void* self, i64 begin, i64 end, int thread) {
    for (i64 index = begin; index < end; index++)
      if (int status = ((const Multiply*)self)->run_task(index, thread)) return status;
    return 0;
  }

  char* memory_;
  Host* host_;
};

}  // namespace opsmith
