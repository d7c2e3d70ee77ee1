// Runs a matmul whose right operand is weights of 8 or 4 bits, with its epilogue.
//
// Each thread rounds a block of rows for itself, and keeps it for all the columns that it takes.
// So no thread waits for another.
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
    for (int thread = 0; thread < self.threads_; thread++) self.rounded(thread) = -1;
    return host.run(work, &self,
                    self.col_blocks_ * self.row_blocks_ * space.count(kBatch, space.rank),
                    self.cost_, self.threads_);
  }

 private:
  static constexpr Gemm kSums{sizeof(f32)};

  MultiplyQuantised(const Matmul& kernel, const Quantised& unit, Space& space, Host& host)
      : Strips(kernel, kSums, space),
        unit_(unit),
        loops_(cpu_features() & unit.needs ? unit.with_dots : unit.plain),
        host_(host) {
    merge_batch_into_m();
    const i64 depth = space.shape[kK], cols = space.shape[kN], rows = space.shape[kM],
              batch = space.count(kBatch, space.rank), tile = loops_.rows;
    groups_ = ceil_div(depth, Quantised::kGroup);
    // With few rows, the time is that of reading the weights.
    cost_ = (f64)batch * cols *
            (depth * max<i64>(rows, unit.bits) / 32.0 + rows * element_cost(kernel.epilogue));
    threads_ = host.threads_for(cost_);
    nc_ = rows > 8 ? 64 : min<i64>(512, ceil_div(cols, 2 * threads_ * Quantised::kCols) * 16);
    col_blocks_ = ceil_div(cols, nc_);
    left_stride_ = groups_ * loops_.group_bytes;
    const i64 fit = min<i64>(kL2Bytes / 2 / left_stride_, 128) / tile * tile;
    row_blocks_ = max(ceil_div(rows, max(fit, tile)), ceil_div(threads_, batch * col_blocks_));
    rows_ = min(rows, ceil_div(rows, row_blocks_ * tile) * tile);
    row_blocks_ = ceil_div(rows, rows_);
    layout_.add(sizeof(i64));
    plan_strips(rows_, rows_);
    left_ = layout_.add(rows_ * left_stride_);
    row_ = layout_.add(groups_ * Quantised::kGroup * unit.left_size);
  }

  // The block of rows that a thread holds.
  i64& rounded(int thread) const { return *(i64*)(memory_ + thread * layout_.bytes); }

  void round(char* own, Grid left, i64 rows) const {
    const i64 depth = space_.shape[kK], size = unit_.left_size,
              padding = groups_ * Quantised::kGroup - depth;
    __builtin_memset(own + row_ + depth * size, 0, padding * size);
    for (i64 row = 0; row < rows; row++) {
      const bool copies = padding || left.col_step != size;
      if (copies) copy_grid(size, {own + row_, size, 0}, left.from(row, 0), 1, depth);
      loops_.round(own + left_ + row * left_stride_, copies ? own + row_ : left.at(row, 0),
                   groups_);
    }
  }

  int run_task(i64 index, int thread) const {
    char* own = memory_ + thread * layout_.bytes;
    const i64 col = next_digit(index, col_blocks_) * nc_, block = index,
              row = next_digit(index, row_blocks_) * rows_;
    const i64 rows = min(rows_, space_.shape[kM] - row), cols = min(nc_, space_.shape[kN] - col);
    auto origin = [&](int k) {
      char* data = space_.data[k] + row * step(kM, k);
      for (i64 d = kBatch, rest = index; d < space_.rank; d++)
        data += next_digit(rest, space_.shape[d]) * step(d, k);
      return data;
    };
    if (rounded(thread) != block) round(own, {origin(kA), step(kK, kA), step(kM, kA)}, rows);
    rounded(thread) = block;
    const i64 panel = groups_ * Quantised::block_bytes(unit_.bits);
    loops_.panels({own + left_, space_.data[kB] + col / Quantised::kCols * panel, own + acc_,
                   left_stride_, 0, panel, 0, acc_stride_, rows, cols});
    return epilogue(own, own + acc_, rows, cols,
                    [&](int k) { return Grid{origin(k), step(kN, k), step(kM, k)}.from(0, col); });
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
  const Quantised::Loops& loops_;
  Host& host_;
  f64 cost_;
  int threads_;
  i64 groups_, rows_, col_blocks_, row_blocks_, left_stride_;
  i64 left_, row_;  // parts of each thread's memory
  char* memory_;
};

}  // namespace opsmith
