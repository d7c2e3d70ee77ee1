// The attention driver: softmax(Q K^T * scale + mask) V. A strip's scores are whole rows, so the
// softmax is not online, and no more than a strip of them exists at a time.
//
//   for each task, in parallel: a block of one head's queries
//     pack K and V into micro-panels, unless the thread has them already
//     for each strip of 24 queries
//       scores = Q K^T, then the softmax in place, then result = scores V / their sums
//
// Keys that are masked for a whole strip, before its first visible key or after its last, are not
// read. A few queries, as in decoding, read K and V in place, once for all the heads that share
// them (grouped-query attention).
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
    if (space.shape[kValueDim] == 0 || space.count(kQueries, space.rank) == 0) return 0;
    // A few queries read K and V in place, which only the fallback of dot products does.
    auto chosen = [&](const Gemm& gemm) -> const Gemm& {
      return gemm.group > 1 && space.shape[kQueries] <= kFewQueries ? *gemm.fallback
                                                                    : runnable(gemm);
    };
    Attend self({units.kernel, chosen(units.keys), chosen(units.values)}, space, host);
    self.memory_ = host.scratch(host, self.threads_ * self.layout_.bytes);
    if (!self.memory_) return kNoMemory;
    for (int thread = 0; thread < self.threads_; thread++)
      *(Cached*)(self.memory_ + thread * self.layout_.bytes) = {};
    return host.run(work, &self,
                    self.query_blocks_ * self.head_blocks_ * space.count(kBatch, space.rank),
                    self.cost_, self.threads_);
  }

 private:
  enum Dimension { kHeadDim, kValueDim, kKeys, kQueries, kGroupHeads, kBatch };
  enum Operand { kQuery, kKey, kValue, kMask };  // the mask may be absent; the result is last
  static constexpr i64 kStrip = 24, kAccumulateK = 256, kFewQueries = 8;

  struct Range {
    i64 first, end;
    i64 count() const { return end - first; }
  };

  // What a thread's last task left in its scratch.
  struct Cached {
    const char *mask, *keys, *values;
    i64 row;
    Range visible;
  };

  Attend(Units units, Space& space, Host& host)
      : kernel_(units.kernel),
        gemm_(units.keys),
        value_gemm_(units.values),
        space_(space),
        host_(host) {
    const i64 head_dim = space.shape[kHeadDim], keys = space.shape[kKeys],
              queries = space.shape[kQueries], size = gemm_.acc_size;
    bool is_grouped = space.rank > kGroupHeads;
    for (int op = kKey; op < space.operands - 1; op++)
      is_grouped = is_grouped && step(kGroupHeads, op) == 0;
    if (!is_grouped) space.insert_unit(kGroupHeads);
    const i64 group_heads = space.shape[kGroupHeads], batch = space.count(kBatch, space.rank);
    const i64 padded_keys = padded(keys, gemm_.nr),
              value_dim = padded(space.shape[kValueDim], gemm_.nr);
    in_place_ = queries <= kFewQueries && step(kHeadDim, kKey) == gemm_.b_size &&
                step(kValueDim, kValue) == value_gemm_.b_size;
    cost_ = (f64)batch * max<i64>(group_heads * queries, 4) * (keys + 16) *
            (head_dim + value_dim + 32) * 0.5 / gemm_.lanes;
    threads_ = host.threads_for(cost_);
    task_heads_ =
        in_place_ ? min(kStrip / queries, ceil_div(group_heads, ceil_div(threads_, batch))) : 1;
    head_blocks_ = ceil_div(group_heads, task_heads_);
    query_block_ = padded(ceil_div(queries, ceil_div(threads_, batch * head_blocks_)), kStrip);
    query_blocks_ = ceil_div(queries, query_block_);
    layout_.add(sizeof(Cached));
    packed_keys_ = layout_.add(in_place_ ? 0 : padded_keys * gemm_.steps(head_dim) * size);
    packed_values_ = layout_.add(in_place_ ? 0 : value_gemm_.steps(keys) * value_dim * size);
    narrow_ = layout_.add(in_place_ ? 0 : max(keys, head_dim) * gemm_.nr * 2);
    query_ = layout_.add(kStrip * (query_stride_ = aligned(head_dim * size)));
    scores_ = layout_.add(kStrip * (padded_keys * size + 64));
    mask_ = layout_.add(kStrip * keys * kernel_.mask_size);
    result_ = layout_.add(kStrip * (result_stride_ = value_dim * size));
  }

  static i64 padded(i64 count, i64 unit) { return ceil_div(count, unit) * unit; }
  i64 step(int dimension, int op) const { return space_.strides[dimension][op]; }

  bool is_masked(const char* element) const {
    const f32 narrow = -__builtin_inff();
    const f64 wide = narrow;
    return kernel_.mask_size == 1   ? !*element
           : kernel_.mask_size == 4 ? !__builtin_memcmp(element, &narrow, 4)
                                    : !__builtin_memcmp(element, &wide, 8);
  }

  // How many of a mask's `count` elements are masked, before the first that is not.
  i64 count_masked(const char* at, i64 stride, i64 count) const {
    i64 done = 0;
    for (u64 words[4]; kernel_.mask_size == 1 && stride * stride == 1 && done + 32 <= count;
         done += 32) {
      __builtin_memcpy(words, stride > 0 ? at + done : at - done - 31, 32);
      if (words[0] | words[1] | words[2] | words[3]) break;
    }
    while (done < count && is_masked(at + done * stride)) done++;
    return done;
  }

  // The keys of `all` that any of these queries sees, from the start of a micro-panel.
  Range visible(Grid mask, i64 row, i64 rows, Range all) const {
    if (kernel_.causal) all.end = min(all.end, row + rows);
    if (!kernel_.mask_size) return all;
    Range found{all.end, all.first};
    for (i64 i = row + (mask.row_step ? rows : 1) - 1; i >= row; i--) {
      found.first =
          all.first + count_masked(mask.at(i, all.first), mask.col_step, found.first - all.first);
      found.end =
          all.end - count_masked(mask.at(i, all.end - 1), -mask.col_step, all.end - found.end);
    }
    if (found.count() <= 0) return {all.first, all.first};
    // The softmax applies a causal mask by column, so its keys must start at 0.
    return {kernel_.causal ? 0 : found.first / gemm_.nr * gemm_.nr, found.end};
  }

  void in_k_slices(void (*microkernel)(const GemmArgs&), GemmArgs p, i64 b_step) const {
    for (i64 rest = p.k; p.k = min(rest, kAccumulateK), microkernel(p), rest > kAccumulateK;
         rest -= kAccumulateK) {
      p.accumulate = true;
      p.a += kAccumulateK * gemm_.acc_size;
      p.b += kAccumulateK * b_step;
    }
  }

  // C = A B, where B is in micro-panels of `packed_k` elements.
  void multiply_packed(const Gemm& gemm, GemmArgs p, i64 packed_k, PrefetchList& upcoming) const {
    p.k = gemm.steps(p.k);
    p.prefetch = upcoming.spread(16, ceil_div(p.m, Gemm::kMR) * ceil_div(p.n, gemm.nr), p.k);
    p.b_stride = gemm.nr * gemm.acc_size;
    p.b_panel_stride = gemm.steps(packed_k) * p.b_stride;
    p.b_vector_stride = gemm.lanes * gemm.acc_size;
    p.n = padded(p.n, gemm.lanes);
    in_k_slices(gemm.multiply, p, p.b_stride);
  }

  struct Task {
    char* scratch;
    Grid query, key, value, mask, out;  // of the task's first head
    i64 heads;
    Range queries, keys;
  };

  // A head's rows are short and far apart, so the hardware does not prefetch them. Each strip
  // takes its share of the `next` task's: Q and K in its first GEMM, and the rest in its second.
  void add_prefetches(PrefetchList& first, PrefetchList& second, const Task& t, const Task& next,
                      i64 row, i64 rows) const {
    auto add = [&](PrefetchList& list, Grid grid, i64 from, i64 count, Dimension cols) {
      if (u64(grid.col_step) <= 8) list.add(grid.from(from, 0), count, space_.shape[cols]);
    };
    if (next.queries.first == t.queries.first) {
      add(first, next.query, row, rows, kHeadDim);
      add(second, next.out, row, rows, kValueDim);
    }
    if (next.key.data != t.key.data) {
      const i64 per_query = ceil_div(t.keys.count(), t.queries.count()),
                key = t.keys.first + (row - t.queries.first) * per_query,
                count = min(rows * per_query, t.keys.end - key);
      add(first, next.key.transposed(), key, count, kHeadDim);
      add(second, next.value, key, count, kValueDim);
    }
  }

  void run_strip(const Task& t, const Task* next, i64 row, i64 rows, Range keys) const {
    const i64 head_dim = space_.shape[kHeadDim], value_dim = space_.shape[kValueDim],
              size = gemm_.acc_size, count = keys.count(), skipped = keys.first - t.keys.first,
              all = t.heads * rows;
    const Grid scores{t.scratch + scores_, size, padded(count, gemm_.nr) * size + 64},
        result{t.scratch + result_, size, result_stride_};
    auto of_head = [&](Grid grid, int op, i64 head) {
      grid.data += head * step(kGroupHeads, op);
      return grid.from(row, 0);
    };
    Grid query = t.query.from(row, 0), mask = t.mask.from(row, keys.first);
    if (t.heads > 1 || query.col_step != size) {
      query = {t.scratch + query_, size, query_stride_};
      for (i64 head = 0; head < t.heads; head++)
        copy_grid(size, query.from(head * rows, 0), of_head(t.query, kQuery, head), rows, head_dim);
    }
    if (gemm_.narrow) {
      const Grid narrow{t.scratch + query_, gemm_.a_element(), query_stride_};
      for (i64 i = 0; i < all; i++) gemm_.narrow(narrow.at(i, 0), query.at(i, 0), head_dim);
      query = narrow;
    }
    if (const int bytes = kernel_.mask_size; bytes && mask.col_step != bytes) {
      const Grid copy{t.scratch + mask_, bytes, mask.row_step ? count * bytes : 0};
      copy_grid(bytes, copy, mask, mask.row_step ? rows : 1, count);
      mask = copy;
    }

    PrefetchList upcoming, later;
    if (next) add_prefetches(upcoming, later, t, *next, row, rows);
    GemmArgs p{.a = query.data,
               .b = t.key.at(0, keys.first),
               .c = scores.data,
               .a_stride = query.row_step,
               .b_stride = t.key.col_step,
               .c_stride = scores.row_step,
               .m = all,
               .n = count,
               .k = head_dim};
    if (in_place_) {
      // The next GEMM reads V a part of each row at a time, which the hardware is slow to prefetch.
      if (upcoming.add(t.value.from(keys.first, 0), count, value_dim).bytes)
        p.prefetch = upcoming.schedule(4, ceil_div(count, 4) * ceil_div(head_dim, 4 * gemm_.lanes));
      in_k_slices(gemm_.dots_in_place, p, gemm_.b_size);
    } else {
      p.b = t.scratch + packed_keys_ + skipped * gemm_.steps(head_dim) * size;
      multiply_packed(gemm_, p, head_dim, upcoming);
    }
    alignas(8) char factors[kStrip * sizeof(f64)];
    for (i64 head = 0; head < t.heads; head++)
      kernel_.softmax({.data = scores.at(head * rows, 0),
                       .mask = mask.data,
                       .stride = scores.row_step,
                       .mask_stride = mask.row_step,
                       .rows = rows,
                       .cols = count,
                       .visible = kernel_.causal ? row + 1 : count,
                       .scale = kernel_.scale,
                       .factors = factors + head * rows * size,
                       .narrows = value_gemm_.group > 1});

    const i64 stored = value_gemm_.b_size;
    p = {.a = scores.data,
         .b = t.value.at(keys.first, 0),
         .c = result.data,
         .a_stride = scores.row_step,
         .b_stride = t.value.row_step,
         .b_panel_stride = gemm_.nr * stored,
         .b_vector_stride = gemm_.lanes * stored,
         .c_stride = result.row_step,
         .m = all,
         .n = value_dim,
         .k = count};
    if (in_place_) {
      in_k_slices(value_gemm_.multiply_in_place, p, p.b_stride);
    } else {
      p.b = t.scratch + packed_values_ + value_gemm_.steps(skipped) * gemm_.nr * size;
      multiply_packed(value_gemm_, p, t.keys.count(), later);
    }
    for (i64 head = 0; head < t.heads; head++) {
      const Grid from = result.from(head * rows, 0),
                 out = of_head(t.out, space_.operands - 1, head),
                 to = out.col_step == size ? out : from;
      kernel_.normalise({.data = from.data,
                         .stride = from.row_step,
                         .rows = rows,
                         .cols = value_dim,
                         .factors = factors + head * rows * size},
                        to.data, to.row_step);
      if (out.col_step != size) copy_grid(size, out, from, rows, value_dim);
    }
  }

  Task task_at(i64 index, char* scratch) const {
    const i64 head = next_digit(index, head_blocks_) * task_heads_,
              first = next_digit(index, query_blocks_) * query_block_,
              end = min(first + query_block_, space_.shape[kQueries]);
    auto matrix = [&](int op, Dimension rows, Dimension cols) {
      Grid grid{space_.data[op] + head * step(kGroupHeads, op), step(cols, op), step(rows, op)};
      for (i64 d = kBatch, rest = index; d < space_.rank; d++)
        grid.data += next_digit(rest, space_.shape[d]) * step(d, op);
      return grid;
    };
    return {.scratch = scratch,
            .query = matrix(kQuery, kQueries, kHeadDim),
            .key = matrix(kKey, kHeadDim, kKeys),
            .value = matrix(kValue, kKeys, kValueDim),
            .mask = matrix(kMask, kQueries, kKeys),
            .out = matrix(space_.operands - 1, kQueries, kValueDim),
            .heads = min(task_heads_, space_.shape[kGroupHeads] - head),
            .queries = {first, end}};
  }

  void run_task(Task t, const Task* next) const {
    const auto [first, end] = t.queries;
    char* const scratch = t.scratch;
    Cached& cached = *(Cached*)scratch;
    const char* mask = kernel_.mask_size ? t.mask.data : scratch;
    const bool same_mask = cached.mask && cached.mask == mask && cached.row == first;
    t.keys =
        same_mask ? cached.visible : visible(t.mask, first, end - first, {0, space_.shape[kKeys]});
    if (!in_place_ && !(same_mask && cached.keys == t.key.data && cached.values == t.value.data)) {
      Packer{gemm_, scratch + narrow_}.panels(scratch + packed_keys_, t.key.from(0, t.keys.first),
                                              space_.shape[kHeadDim], t.keys.count());
      Packer{value_gemm_, scratch + narrow_}.panels(scratch + packed_values_,
                                                    t.value.from(t.keys.first, 0), t.keys.count(),
                                                    space_.shape[kValueDim]);
    }
    cached = {
        .mask = mask, .keys = t.key.data, .values = t.value.data, .row = first, .visible = t.keys};
    for (i64 row = first; row < end && !host_.is_stopped(); row += kStrip) {
      const i64 rows = min(kStrip, end - row);
      run_strip(t, next, row, rows, visible(t.mask, row, rows, t.keys));
    }
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const Attend& self = *(const Attend*)context;
    char* const scratch = self.memory_ + thread * self.layout_.bytes;
    Task next = self.task_at(begin, scratch);
    for (i64 index = begin + 1; index <= end; index++) {
      const Task task = next;
      if (index < end) next = self.task_at(index, scratch);
      self.run_task(task, index < end && !self.in_place_ ? &next : nullptr);
      if (self.host_.is_stopped()) return kStopped;
    }
    return 0;
  }

  const Attention& kernel_;
  const Gemm &gemm_, &value_gemm_;  // they share their accumulators' type and NR
  Space& space_;
  Host& host_;
  f64 cost_;
  int threads_;
  bool in_place_;
  i64 task_heads_, head_blocks_;    // of the heads that share K, V and the mask
  i64 query_block_, query_blocks_;  // of one head's queries
  ScratchLayout layout_;            // of each thread's scratch
  i64 packed_keys_, packed_values_, narrow_, query_, scores_, mask_, result_;
  i64 query_stride_, result_stride_;
  char* memory_;
};

}  // namespace opsmith
