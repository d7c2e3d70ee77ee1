// Chooses a matmul's KC, MC and NC, and lays out each thread's scratch. matmul.h runs the blocks.
//
// What decides the order of a sum depends on the shapes and strides, but never on the threads.
#pragma once
#include "strips.h"

namespace opsmith {

struct MatmulPlan : Strips {
  static constexpr i64 kMaxKC = 2048, kMC = 192;
  static constexpr i64 kSmallM = 32, kSmallDotM = 16;  // up to these, packing B does not pay

  MatmulPlan(const Matmul& kernel, const Gemm& gemm, Space& space, const Host& host)
      : Strips(kernel, gemm, space) {
    merge_batch_into_m();
    k_elements_ = space.shape[kK];
    space.shape[kK] = gemm.steps(k_elements_);
    const i64 k = space.shape[kK], n = space.shape[kN], m = space.shape[kM];
    cost_ = (f64)space.count(kBatch, space.rank) *
            (100 + n * (0.5 * max<i64>(m, 4) * k / gemm.lanes + m * element_cost(kernel.epilogue)));
    threads_ = host.threads_for(cost_);

    const bool fills_lanes = k * gemm.group == k_elements_,
               b_row_major = gemm.group == 1 && step(kN, kB) == gemm.b_size,
               b_col_major = fills_lanes && step(kK, kB) == gemm.b_element();
    const bool small_m = m <= kSmallM,
               small_m_dots = b_col_major && m <= kSmallDotM && 2 * k >= m * gemm.lanes;
    const bool is_ragged = !small_m && k >= 32 * gemm.lanes && 4 * (-n & (gemm.lanes - 1)) >= n;
    uses_dots_ = kernel.b != kPrepacked && k >= 4 * gemm.lanes &&
                 (n <= gemm.lanes / 2 || is_ragged || (small_m_dots && !b_row_major));
    b_in_place_ = kernel.b == kPrepacked || (uses_dots_ ? small_m_dots : b_row_major && small_m);
    packs_a_ = (kernel.a != kPlain && gemm.group == 1) || !fills_lanes ||
               (step(kK, kA) != gemm.a_element() && k_elements_ > 1);
    if (kernel.b == kPrepacked) deal_rows();
    plan_blocks();
    plan_memory();
  }

  bool b_exceeds(i64 bytes) const {
    return (f64)space_.shape[kK] * space_.shape[kN] * gemm_.b_size > bytes;
  }

  // As in `x.T @ x`.
  bool is_own_transpose() const {
    bool same = space_.data[kA] == space_.data[kB] && kernel_.a == kPlain && kernel_.b == kPlain &&
                space_.shape[kM] == space_.shape[kN] && step(kM, kA) == step(kN, kB);
    for (int d = 0; d < space_.rank; d++) same &= d == kM || d == kN || step(d, kA) == step(d, kB);
    return same;
  }

  // Threads take rows of a tall A, as they do in the steps round it, so that a layer reads what its
  // own core wrote. Each then reads all the weights, which takes many rows to repay.
  void deal_rows() {
    const i64 rows = space_.shape[kM] / threads_;
    if (space_.count(kBatch, space_.rank) > 1 || rows < kMC || space_.shape[kM] % threads_) return;
    space_.shape[kM] = rows;
    space_.shape[kBatch] = threads_;
    for (int op = 0; op < space_.operands; op++)
      space_.strides[kBatch][op] = op == kB ? 0 : rows * step(kM, op);
  }

  // Split-K: a small C gives threads too little to share, so ranges of K are summed apart.
  void split_k() {
    const i64 k = space_.shape[kK], outputs = space_.shape[kM] * space_.shape[kN];
    while (k_splits_ < 64 && k >= 2048 * k_splits_ && outputs * k_splits_ < 1 << 18) k_splits_ *= 2;
    if (k_splits_ > 1) kc_ = min(kc_, kAccumulateK * (uses_dots_ || b_in_place_ ? 4 : 1));
  }

  // `ceil_div` of positive numbers. A chain of divisions takes longer than a small product does.
  static i64 blocks(i64 size, i64 block) { return size <= block ? 1 : ceil_div(size, block); }

  void plan_blocks() {
    const i64 k = space_.shape[kK], n = space_.shape[kN], m = space_.shape[kM];
    const i64 batch = space_.count(kBatch, space_.rank), nr = gemm_.nr;
    const bool prepacked = kernel_.b == kPrepacked,
               streams_b = b_in_place_ && (!prepacked || m <= 4);
    // Each block of NC reads A anew. If that is costly, KC shrinks so that NC can grow.
    const bool short_kc =
        (packs_a_ || k > 4 * kAccumulateK) && !b_in_place_ && !uses_dots_ && n > 64;
    kc_ = max<i64>(1, k * gemm_.acc_size <= (short_kc ? 2 * kAccumulateK : kMaxKC) * 4 ? k
                      : short_kc ? kAccumulateK
                                 : 4 * kAccumulateK);
    if (!prepacked && batch == 1 && m <= kMC && n <= 256) split_k();
    // KC x NC fills half of L2. Prepacked weights leave room there to prefetch the next block.
    const auto fit = [&] {
      return l2_cache_bytes() / 2 / (kc_ * gemm_.acc_size) / (prepacked && m <= 32 ? 2 : 1);
    };
    stores_directly_ = kernel_.only_stores && is_adjacent(kEpilogue) && k <= kAccumulateK;
    is_symmetric_ =
        is_own_transpose() && !b_in_place_ && !uses_dots_ && k >= 64 && n > max(nr, kSmallM);
    stores_directly_ &= !is_symmetric_;
    const i64 max_nc = stores_directly_ ? 4096 : 512;  // or a strip would leave L1
    n_blocks_ = k_splits_ > 1 || n <= nr
                    ? 1
                    : blocks(n, streams_b ? 2048 : max(nr, min(fit(), max_nc) / nr * nr));
    if (batch < threads_ && m < 4 * n && k_splits_ == 1)
      n_blocks_ = ceil_div(n_blocks_, threads_) * threads_;
    nc_ = blocks(n_blocks_ > 1 ? ceil_div(n, n_blocks_) : n, nr) * nr;
    n_blocks_ = blocks(n, nc_);
    strip_ = m <= kSmallM                          ? m
             : packs_a_ && (k > 16 || nc_ > nr)    ? 24
             : nc_ <= nr                           ? 96
             : nc_ <= 128 && k <= 2 * kAccumulateK ? 24
                                                   : 12;
    if (is_symmetric_) strip_ = min(strip_, nc_ / Gemm::kMR * Gemm::kMR);
    const i64 each = batch * n_blocks_ * k_splits_;
    m_blocks_ = max(blocks(m, short_kc ? 2 * kMC : kMC), blocks(threads_, each));
    // With few tasks for each thread, their number should be near a multiple of the threads.
    if (threads_ > 1 && each * m_blocks_ < 4 * threads_)
      m_blocks_ = max(m_blocks_, ceil_div(each * m_blocks_, threads_) * threads_ / each);
    mc_ = m <= kSmallM ? m : ceil_div(m, m_blocks_ * 12) * 12;
    strip_ = min(strip_, mc_);
    m_blocks_ = blocks(m, mc_);

    // Small matrices of a batch share one run of the epilogue, as if they were stacked.
    bool can_stack = n_blocks_ == 1 && kc_ >= k && m <= strip_;
    for (int op = kEpilogue; op < space_.operands; op++)
      can_stack &= batch == 1 || m == 1 || step(kBatch, op) == m * step(kM, op);
    stack_ = can_stack && batch > 1 ? max<i64>(1, min(kL1Bytes / (m * nc_ * gemm_.acc_size),
                                                      space_.shape[kBatch] / threads_))
                                    : 1;
    stacks_ = blocks(space_.shape[kBatch], stack_);
    small_ = can_stack && b_in_place_ && !prepacked && !uses_dots_ && !packs_a_ &&
             k <= kAccumulateK && !b_exceeds(kL1Bytes);
  }

  void plan_memory() {
    const i64 nr = gemm_.nr, size = gemm_.acc_size;
    layout_.add(sizeof(char*));
    plan_strips(kc_ < space_.shape[kK] ? mc_ : strip_ * stack_, strip_ * stack_);
    split_bytes_ = k_splits_ > 1 ? aligned(space_.shape[kM] * acc_stride_) : 0;
    mirror_ = layout_.add(is_symmetric_ ? strip_ * acc_stride_ + 64 : 0);
    packed_a_ = layout_.add(packs_a_ ? strip_ * kc_ * size : 0);
    packed_b_ = layout_.add(b_in_place_ ? nr * min(kc_, kAccumulateK) * size : nc_ * kc_ * size);
    narrow_ = layout_.add(
        kernel_.a != kPlain || kernel_.b < kPlain ? max(nr, strip_) * kc_ * gemm_.group * 2 : 0);
  }

  i64 k_elements_;  // the Space's K counts the microkernel's steps instead
  f64 cost_;
  int threads_;
  bool b_in_place_;  // the driver does not pack B
  bool packs_a_;
  bool small_;            // each matrix is one GEMM call
  bool stores_directly_;  // the microkernel stores to the output, with no epilogue
  bool is_symmetric_;     // as in SYRK, the upper triangle is mirrored, not computed
  i64 kc_, mc_, strip_, stack_, n_blocks_, m_blocks_, stacks_;
  i64 k_splits_ = 1, split_bytes_;             // their partial results follow the threads' scratch
  i64 packed_a_, packed_b_, narrow_, mirror_;  // offsets in each thread's scratch
};

}  // namespace opsmith
