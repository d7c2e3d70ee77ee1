// Runs softmax(q k' * scale + mask) v, and holds the scores of only a strip of queries at a time.
//
// Keys that the mask hides from a whole strip, before its first key or after its last, are not
// read. A few queries read the rest where they lie, together with those of the heads that share
// them. For more, a thread packs one head's keys and values.
#pragma once
#include "strips.h"

namespace opsmith {

class Attend {
 public:
  struct Units {
    const Attention& kernel;
    const Gemm &keys, &values;
  };

  static int run(Units units, Space& space, Host& host) {
    if (space.shape[kWidth] == 0 || space.count(kQueries, space.rank) == 0) return 0;
    Attend self(units, space, host);
    self.memory_ = host.scratch(host, self.threads_ * self.layout_.bytes);
    if (!self.memory_) return kNoMemory;
    for (int thread = 0; thread < self.threads_; thread++)
      *(Held*)(self.memory_ + thread * self.layout_.bytes) = {};
    return host.run(work, &self, self.blocks_ * self.teams_ * space.count(kBatch, space.rank),
                    self.cost_, self.threads_);
  }

 private:
  enum Dimension { kDepth, kWidth, kKeys, kQueries, kSharers, kBatch };
  enum Operand { kQuery, kKey, kValue, kMask };  // the mask may be absent; the result is last
  static constexpr i64 kStrip = 24, kAccumulateK = 256, kFewQueries = 8;

  struct Range {
    i64 first, end;
    i64 count() const { return end - first; }
  };

  // What a thread's last block left in its memory.
  struct Held {
    const char *mask, *keys, *values;
    i64 row;
    Range seen;
  };

  Attend(Units units, Space& space, Host& host)
      : kernel_(units.kernel),
        gemm_(units.keys),
        for_values_(units.values),
        space_(space),
        host_(host) {
    const i64 depth = space.shape[kDepth], keys = space.shape[kKeys],
              queries = space.shape[kQueries], size = gemm_.acc_size;
    bool shares = space.rank > kSharers;
    for (int k = kKey; k < space.operands - 1; k++) shares = shares && step(kSharers, k) == 0;
    if (!shares) space.insert_unit(kSharers);
    const i64 sharers = space.shape[kSharers], batch = space.count(kBatch, space.rank);
    const i64 wide_keys = padded(keys, gemm_.nr), width = padded(space.shape[kWidth], gemm_.nr);
    in_place_ = queries <= kFewQueries && step(kDepth, kKey) == gemm_.b_size &&
                step(kWidth, kValue) == for_values_.b_size;
    cost_ = (f64)batch * max<i64>(sharers * queries, 4) * (keys + 16) * (depth + width + 32) * 0.5 /
            gemm_.lanes;
    threads_ = host.threads_for(cost_);
    team_ = in_place_ ? min(kStrip / queries, ceil_div(sharers, ceil_div(threads_, batch))) : 1;
    teams_ = ceil_div(sharers, team_);
    block_ = padded(ceil_div(queries, ceil_div(threads_, batch * teams_)), kStrip);
    blocks_ = ceil_div(queries, block_);
    layout_.add(sizeof(Held));
    keys_ = layout_.add(in_place_ ? 0 : wide_keys * depth * size);
    values_ = layout_.add(in_place_ ? 0 : keys * width * size);
    narrow_ = layout_.add(in_place_ ? 0 : max(keys, depth) * gemm_.nr * 2);
    query_ = layout_.add(kStrip * depth * size);
    scores_ = layout_.add(kStrip * (wide_keys * size + 64));
    mask_ = layout_.add(kStrip * keys * kernel_.mask_size);
    result_ = layout_.add(kStrip * (result_stride_ = width * size));
  }

  static i64 padded(i64 count, i64 unit) { return ceil_div(count, unit) * unit; }
  i64 step(int dimension, int k) const { return space_.strides[dimension][k]; }

  bool hides(const char* element) const {
    const f32 narrow = -__builtin_inff();
    const f64 wide = narrow;
    return kernel_.mask_size == 1   ? !*element
           : kernel_.mask_size == 4 ? !__builtin_memcmp(element, &narrow, 4)
                                    : !__builtin_memcmp(element, &wide, 8);
  }

  // How many of a mask's `count` elements hide their keys, before one does not.
  i64 hidden(const char* at, i64 stride, i64 count) const {
    i64 done = 0;
    for (u64 words[4]; kernel_.mask_size == 1 && stride * stride == 1 && done + 32 <= count;
         done += 32) {
      __builtin_memcpy(words, stride > 0 ? at + done : at - done - 31, 32);
      if (words[0] | words[1] | words[2] | words[3]) break;
    }
    while (done < count && hides(at + done * stride)) done++;
    return done;
  }

  // The keys of `all` that some of these queries see, from the start of a panel.
  Range seen(Grid mask, i64 row, i64 rows, Range all) const {
    if (kernel_.causal) all.end = min(all.end, row + rows);
    if (!kernel_.mask_size) return all;
    Range found{all.end, all.first};
    for (i64 i = row + (mask.row_step ? rows : 1) - 1; i >= row; i--) {
      found.first =
          all.first + hidden(mask.at(i, all.first), mask.col_step, found.first - all.first);
      found.end = all.end - hidden(mask.at(i, all.end - 1), -mask.col_step, all.end - found.end);
    }
    if (found.count() <= 0) return {all.first, all.first};
    // A causal row counts its keys from the first.
    return {kernel_.causal ? 0 : found.first / gemm_.nr * gemm_.nr, found.end};
  }

  void pack(const Gemm& gemm, char* own, char* to, Grid from, i64 depth, i64 cols) const {
    const i64 panel = gemm.nr, size = gemm.b_size;
    if (from.col_step == size)
      return gemm.pack_b(
          {nullptr, from.data, to, 0, from.row_step, 0, 0, 0, 0, cols, depth, false});
    for (i64 col = 0; col < cols; col += panel, to += depth * panel * gemm.acc_size) {
      char* target = size < gemm.acc_size ? own + narrow_ : to;
      if (cols - col < panel) __builtin_memset(target, 0, depth * panel * size);
      copy_grid(size, {target, size, panel * size}, from.from(0, col), depth,
                min(panel, cols - col));
      if (target != to) gemm.widen[kNarrow](to, target, depth * panel);
    }
  }

  void in_k_slices(void (*loop)(const GemmArgs&), GemmArgs p, i64 b_step) const {
    for (i64 rest = p.k; p.k = min(rest, kAccumulateK), loop(p), rest > kAccumulateK;
         rest -= kAccumulateK) {
      p.accumulate = true;
      p.a += kAccumulateK * gemm_.acc_size;
      p.b += kAccumulateK * b_step;
    }
  }

  // c = a b, where `b` is in what `pack` made of `packed_depth` rows.
  void by_packed(GemmArgs p, i64 packed_depth) const {
    p.b_stride = gemm_.nr * gemm_.acc_size;
    p.b_panel_stride = packed_depth * p.b_stride;
    p.b_vector_stride = gemm_.lanes * gemm_.acc_size;
    p.n = padded(p.n, gemm_.lanes);
    in_k_slices(gemm_.multiply, p, p.b_stride);
  }

  struct Task {
    char* own;
    Grid query, key, value, mask, out;  // of the team's first head
    i64 heads;
    Range keys;
  };

  void run_strip(const Task& b, i64 row, i64 rows, Range keys) const {
    const i64 depth = space_.shape[kDepth], width = space_.shape[kWidth], size = gemm_.acc_size,
              count = keys.count(), skipped = keys.first - b.keys.first, all = b.heads * rows;
    const Grid scores{b.own + scores_, size, padded(count, gemm_.nr) * size + 64},
        result{b.own + result_, size, result_stride_};
    auto of_head = [&](Grid grid, int k, i64 head) {
      grid.data += head * step(kSharers, k);
      return grid.from(row, 0);
    };
    Grid query = b.query.from(row, 0), mask = b.mask.from(row, keys.first);
    if (b.heads > 1 || query.col_step != size) {
      query = {b.own + query_, size, depth * size};
      for (i64 head = 0; head < b.heads; head++)
        copy_grid(size, query.from(head * rows, 0), of_head(b.query, kQuery, head), rows, depth);
    }
    if (const int bytes = kernel_.mask_size; bytes && mask.col_step != bytes) {
      const Grid copy{b.own + mask_, bytes, count * bytes};
      copy_grid(bytes, copy, mask, rows, count);
      mask = copy;
    }

    GemmArgs p{
        query.data, b.key.at(0, keys.first), scores.data, query.row_step, b.key.col_step, 0,
        0,          scores.row_step,         all,         count,          depth,          false};
    if (in_place_) {
      // The values' tiles take a part of each row, which the hardware is slow to prefetch.
      PrefetchList upcoming;
      if (upcoming.add(b.value.from(keys.first, 0), count, width).bytes)
        p.prefetch = upcoming.schedule(4, ceil_div(count, 4) * ceil_div(depth, 4 * gemm_.lanes));
      in_k_slices(gemm_.dots_in_place, p, gemm_.b_size);
    } else {
      p.b = b.own + keys_ + skipped * depth * size;
      by_packed(p, depth);
    }
    for (i64 head = 0; head < b.heads; head++)
      kernel_.softmax({scores.at(head * rows, 0), mask.data, scores.row_step, mask.row_step, rows,
                       count, kernel_.causal ? row + 1 : count, kernel_.scale});

    const i64 stored = for_values_.b_size;
    p = {scores.data,
         b.value.at(keys.first, 0),
         result.data,
         scores.row_step,
         b.value.row_step,
         gemm_.nr * stored,
         gemm_.lanes * stored,
         result.row_step,
         all,
         width,
         count,
         false};
    if (in_place_) {
      in_k_slices(for_values_.multiply_in_place, p, p.b_stride);
    } else {
      p.b = b.own + values_ + skipped * gemm_.nr * size;
      by_packed(p, b.keys.count());
    }
    for (i64 head = 0; head < b.heads; head++)
      copy_grid(size, of_head(b.out, space_.operands - 1, head), result.from(head * rows, 0), rows,
                width);
  }

  void run_task(i64 index, char* own) const {
    const i64 head = next_digit(index, teams_) * team_, first = next_digit(index, blocks_) * block_,
              end = min(first + block_, space_.shape[kQueries]);
    auto matrix = [&](int k, Dimension rows, Dimension cols) {
      Grid grid{space_.data[k] + head * step(kSharers, k), step(cols, k), step(rows, k)};
      for (i64 d = kBatch, rest = index; d < space_.rank; d++)
        grid.data += next_digit(rest, space_.shape[d]) * step(d, k);
      return grid;
    };
    Task b{own,
           matrix(kQuery, kQueries, kDepth),
           matrix(kKey, kDepth, kKeys),
           matrix(kValue, kKeys, kWidth),
           matrix(kMask, kQueries, kKeys),
           matrix(space_.operands - 1, kQueries, kWidth),
           min(team_, space_.shape[kSharers] - head)};
    Held& held = *(Held*)own;
    const char* mask = kernel_.mask_size ? b.mask.data : own;
    const bool sees_same = held.mask && held.mask == mask && held.row == first;
    b.keys = sees_same ? held.seen : seen(b.mask, first, end - first, {0, space_.shape[kKeys]});
    if (!in_place_ && !(sees_same && held.keys == b.key.data && held.values == b.value.data)) {
      pack(gemm_, own, own + keys_, b.key.from(0, b.keys.first), space_.shape[kDepth],
           b.keys.count());
      pack(for_values_, own, own + values_, b.value.from(b.keys.first, 0), b.keys.count(),
           space_.shape[kWidth]);
    }
    held = {mask, b.key.data, b.value.data, first, b.keys};
    for (i64 row = first; row < end && !host_.is_stopped(); row += kStrip) {
      const i64 rows = min(kStrip, end - row);
      run_strip(b, row, rows, seen(b.mask, row, rows, b.keys));
    }
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const Attend& self = *(const Attend*)context;
    for (i64 index = begin; index < end; index++) {
      self.run_task(index, self.memory_ + thread * self.layout_.bytes);
      if (self.host_.is_stopped()) return kStopped;
    }
    return 0;
  }

  const Attention& kernel_;
  const Gemm &gemm_, &for_values_;  // they differ only in what they widen
  Space& space_;
  Host& host_;
  f64 cost_;
  int threads_;
  bool in_place_;
  i64 team_, teams_;      // of the heads that share keys, values and mask, and go together
  i64 block_, blocks_;    // of one head's queries
  ScratchLayout layout_;  // of each thread's memory
  i64 keys_, values_, narrow_, query_, scores_, mask_, result_, result_stride_;
  char* memory_;
};

}  // namespace opsmith
