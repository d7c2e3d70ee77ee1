// The driver of a matmul whose B is prepacked weights of 8 or 4 bits. K is not blocked.
//
// A task is MC rows by NC columns. Each thread quantises its own copy of those rows of A, and keeps
// it for its next tasks in the same rows. So no thread waits for another.
#pragma once
#include "cpu.h"
#include "strips.h"

namespace opsmith {

class MultiplyQuantised : Strips {
 public:
  static int run(const Matmul& kernel, const Quantised& unit, Space& space, Host& host) {
    if (space.count(kN, space.rank) == 0) return 0;
    MultiplyQuantised self(kernel, unit, space, host);
    self.memory_ = host.scratch(host, self.threads_ * self.layout_.bytes);
    if (!self.memory_) return kNoMemory;
    for (int thread = 0; thread < self.threads_; thread++) self.held_block(thread) = -1;
    return host.run(work, &self, self.n_blocks_ * self.m_blocks_ * space.count(kBatch, space.rank),
                    self.cost_, self.threads_);
  }

 private:
  static constexpr Gemm kFloatAcc{.acc_size = sizeof(f32)};

  MultiplyQuantised(const Matmul& kernel, const Quantised& unit, Space& space, Host& host)
      : Strips(kernel, kFloatAcc, space),
        unit_(unit),
        microkernels_(cpu_features() & unit.needs ? unit.with_dot_product : unit.plain),
        host_(host) {
    merge_batch_into_m();
    const i64 k = space.shape[kK], n = space.shape[kN], m = space.shape[kM],
              batch = space.count(kBatch, space.rank), mr = microkernels_.mr;
    groups_ = ceil_div(k, Quantised::kGroup);
    // With a small M, the time is that of reading the weights.
    cost_ = (f64)batch * n *
            (k * max<i64>(m, unit.group_bytes / 64) / 32.0 + m * element_cost(kernel.epilogue));
    threads_ = host.threads_for(cost_);
    nc_ = m > 8 ? 64 : min<i64>(512, ceil_div(n, 2 * threads_ * Quantised::kNR) * 16);
    n_blocks_ = ceil_div(n, nc_);
    a_stride_ = groups_ * microkernels_.a_group_bytes;
    const i64 fit = min<i64>(kL2Bytes / 2 / a_stride_, 128) / mr * mr;
    m_blocks_ = max(ceil_div(m, max(fit, mr)), ceil_div(threads_, batch * n_blocks_));
    mc_ = min(m, ceil_div(m, m_blocks_ * mr) * mr);
    m_blocks_ = ceil_div(m, mc_);
    layout_.add(sizeof(i64));
    plan_strips(mc_, mc_);
    quantised_a_ = layout_.add(mc_ * a_stride_);
    row_ = layout_.add(groups_ * Quantised::kGroup * unit.a_size);
  }

  // Which block of A's rows a thread has quantised, or -1.
  i64& held_block(int thread) const { return *(i64*)(memory_ + thread * layout_.bytes); }

  void quantise(char* scratch, Grid a, i64 rows) const {
    const i64 k = space_.shape[kK], size = unit_.a_size, padding = groups_ * Quantised::kGroup - k;
    __builtin_memset(scratch + row_ + k * size, 0, padding * size);
    for (i64 row = 0; row < rows; row++) {
      const bool copies = padding || a.col_step != size;
      if (copies) copy_grid(size, {scratch + row_, size, 0}, a.from(row, 0), 1, k);
      microkernels_.quantise(scratch + quantised_a_ + row * a_stride_,
                             copies ? scratch + row_ : a.at(row, 0), groups_);
    }
  }

  int run_task(i64 index, int thread) const {
    char* scratch = memory_ + thread * layout_.bytes;
    const i64 col = next_digit(index, n_blocks_) * nc_, block = index,
              row = next_digit(index, m_blocks_) * mc_;
    const i64 rows = min(mc_, space_.shape[kM] - row), cols = min(nc_, space_.shape[kN] - col);
    auto origin = [&](int op) {
      char* data = space_.data[op] + row * step(kM, op);
      for (i64 d = kBatch, rest = index; d < space_.rank; d++)
        data += next_digit(rest, space_.shape[d]) * step(d, op);
      return data;
    };
    if (held_block(thread) != block)
      quantise(scratch, {origin(kA), step(kK, kA), step(kM, kA)}, rows);
    held_block(thread) = block;
    const i64 panel_bytes = groups_ * unit_.group_bytes;
    microkernels_.multiply({.a = scratch + quantised_a_,
                            .b = space_.data[kB] + col / Quantised::kNR * panel_bytes,
                            .c = scratch + acc_,
                            .a_stride = a_stride_,
                            .b_panel_stride = panel_bytes,
                            .c_stride = acc_stride_,
                            .m = rows,
                            .n = cols});
    return epilogue(scratch, scratch + acc_, rows, cols, [&](int op) {
      return Grid{origin(op), step(kN, op), step(kM, op)}.from(0, col);
    });
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const auto& self = *(const MultiplyQuantised*)context;
    for (i64 index = begin; index < end; index++) {
      if (self.host_.is_stopped()) return kStopped;
      if (int status = self.run_task(index, thread)) return status;
    }
    return 0;
  }

  const Quantised& unit_;
  const Quantised::Microkernels& microkernels_;
  Host& host_;
  f64 cost_;
  int threads_;
  i64 groups_, mc_, n_blocks_, m_blocks_, a_stride_;
  i64 quantised_a_, row_;  // offsets in each thread's scratch
  char* memory_;
};

}  // namespace opsmith
