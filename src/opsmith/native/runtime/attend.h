// Runs softmax(q k' * scale + mask) v. A thread packs one head's keys and values, and holds the
// scores of only a strip of queries at a time.
#pragma once
#include "space.h"

namespace opsmith {

class Attend {
 public:
  static int run(const Attention& kernel, const Gemm& gemm, Space& space, Host& host) {
    if (space.shape[kWidth] == 0 || space.count(kQueries, space.rank) == 0) return 0;
    Attend self(kernel, gemm, space, host);
    self.memory_ = host.scratch(host, self.threads_ * self.parts_.bytes);
    if (!self.memory_) return kNoMemory;
    return host.run(work, &self, self.blocks_ * space.count(kBatch, space.rank), self.cost_,
                    self.threads_);
  }

 private:
  enum Dimension { kDepth, kWidth, kKeys, kQueries, kBatch };
  enum Operand { kQuery, kKey, kValue, kMask };  // the mask may be absent; the result is last
  static constexpr i64 kStrip = 24, kSumDepth = 256;

  Attend(const Attention& kernel, const Gemm& gemm, const Space& space, Host& host)
      : kernel_(kernel), gemm_(gemm), space_(space), host_(host) {
    const i64 depth = space.shape[kDepth], keys = space.shape[kKeys],
              queries = space.shape[kQueries], heads = space.count(kBatch, space.rank);
    const i64 wide_keys = padded(keys, gemm.panel_cols),
              width = padded(space.shape[kWidth], gemm.panel_cols);
    cost_ = (f64)heads * queries * (keys + 16) * (depth + width + 32) * 0.5 / gemm.lanes;
    threads_ = host.threads_for(cost_);
    block_ = padded(ceil_div(queries, ceil_div(threads_, heads)), kStrip);
    blocks_ = ceil_div(queries, block_);
    keys_ = parts_.add(wide_keys * depth * gemm.size);
    values_ = parts_.add(keys * width * gemm.size);
    query_ = parts_.add(kStrip * depth * gemm.size);
    scores_ = parts_.add(kStrip * (scores_stride_ = wide_keys * gemm.size + 64));
    mask_ = parts_.add(kStrip * keys * kernel.mask_size);
    result_ = parts_.add(kStrip * (result_stride_ = width * gemm.size));
  }

  static i64 padded(i64 count, i64 unit) { return ceil_div(count, unit) * unit; }

  void pack(char* to, Grid from, i64 depth, i64 cols) const {
    const i64 panel = gemm_.panel_cols, size = gemm_.size;
    if (from.col_step == size)
      return gemm_.pack({nullptr, from.data, to, 0, from.row_step, 0, 0, 0, 0, cols, depth, false});
    for (i64 col = 0; col < cols; col += panel, to += depth * panel * size) {
      if (cols - col < panel) __builtin_memset(to, 0, depth * panel * size);
      copy_grid(size, {to, size, panel * size}, from.from(0, col), depth, min(panel, cols - col));
    }
  }

  // c = a b, over the first `depth` of the `packed_depth` rows that `pack` put in `b`.
  void multiply(Grid a, const char* b, Grid c, i64 rows, i64 cols, i64 depth,
                i64 packed_depth) const {
    const i64 step = gemm_.panel_cols * gemm_.size;
    for (i64 k = 0; k == 0 || k < depth; k += kSumDepth)
      gemm_.panels({a.at(0, k), b + k * step, c.data, a.row_step, step, packed_depth * step,
                    gemm_.lanes * gemm_.size, c.row_step, rows, padded(cols, gemm_.lanes),
                    min(kSumDepth, depth - k), k > 0});
  }

  static Grid contiguous(Grid from, int size, char* buffer, i64 rows, i64 cols) {
    Grid copy{buffer, size, cols * size};
    if (from.col_step == size) return from;
    copy_grid(size, copy, from, rows, cols);
    return copy;
  }

  void run_block(i64 index, char* own) const {
    const i64 depth = space_.shape[kDepth], width = space_.shape[kWidth],
              keys = space_.shape[kKeys], size = gemm_.size;
    auto matrix = [&](int k, Dimension rows, Dimension cols) {
      Grid grid{space_.data[k], space_.strides[cols][k], space_.strides[rows][k]};
      for (i64 d = kBatch, rest = index / blocks_; d < space_.rank; rest /= space_.shape[d++])
        grid.data += rest % space_.shape[d] * space_.strides[d][k];
      return grid;
    };
    const Grid query = matrix(kQuery, kQueries, kDepth), mask = matrix(kMask, kQueries, kKeys),
               out = matrix(space_.operands - 1, kQueries, kWidth);
    const Grid scores{own + scores_, size, scores_stride_},
        result{own + result_, size, result_stride_};
    pack(own + keys_, matrix(kKey, kDepth, kKeys), depth, keys);
    pack(own + values_, matrix(kValue, kKeys, kWidth), keys, width);
    const i64 first = index % blocks_ * block_, end = min(first + block_, space_.shape[kQueries]);
    for (i64 row = first; row < end && !host_.is_stopped(); row += kStrip) {
      const i64 rows = min(kStrip, end - row), cols = kernel_.causal ? min(keys, row + rows) : keys;
      multiply(contiguous(query.from(row, 0), size, own + query_, rows, depth), own + keys_, scores,
               rows, cols, depth, depth);
      const Grid seen = kernel_.mask_size ? contiguous(mask.from(row, 0), kernel_.mask_size,
                                                       own + mask_, rows, cols)
                                          : scores;
      kernel_.softmax({scores.data, seen.data, scores.row_step, seen.row_step, rows, cols,
                       kernel_.causal ? row + 1 : cols, kernel_.scale});
      multiply(scores, own + values_, result, rows, width, cols, keys);
      copy_grid(size, out.from(row, 0), result, rows, width);
    }
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const Attend& self = *(const Attend*)context;
    for (i64 index = begin; index < end; index++) {
      self.run_block(index, self.memory_ + thread * self.parts_.bytes);
      if (self.host_.is_stopped()) return kStopped;
    }
    return 0;
  }

  const Attention& kernel_;
  const Gemm& gemm_;
  const Space& space_;
  Host& host_;
  f64 cost_;
  int threads_;
  i64 block_, blocks_;  // of one head's queries
  Parts parts_;         // of each thread's memory
  i64 keys_, values_, query_, scores_, scores_stride_, mask_, result_, result_stride_;
  char* memory_;
};

}  // namespace opsmith
