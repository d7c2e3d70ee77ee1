// Sums over a reduction's kept positions, such as the gradient of a norm's weight. The kernel's
// last sweep adds each tile's terms to partial sums.
//
//   for each subtree of the leaves, in parallel
//     for each leaf, which is a run of tiles
//       clear a set of sums, and run the tiles
//     add the sets pairwise
//   add the subtrees' sets pairwise, and then the lanes of a sweep across
#pragma once
#include "reduce_plan.h"

namespace opsmith {

// For a space with no rows. The one folded dimension is the first.
inline void clear_column_sums(const Reduction& kernel, const Space& space) {
  char zero[sizeof(f64)] = {};
  for (int k = space.operands - column_sums_of(kernel); k < space.operands; k++)
    copy_grid(kernel.sizes[k], {space.data[k], space.strides[0][k], 0}, {zero, 0, 0}, 1,
              space.shape[0]);
}

template <class RunTiles> struct ColumnSums {
  const ReducePlan& plan;
  char* memory;
  RunTiles run_tiles;

  int run(Host& host) const {
    const i64 subtrees = ceil_div(plan.leaves_, plan.subtree_leaves_), lanes = plan.sum_lanes_;
    if (int status = host.run(work, this, subtrees, plan.cost_, plan.threads_)) return status;
    for (i64 gap = 1; gap < subtrees; gap *= 2)
      for (i64 n = 0; n + gap < subtrees; n += 2 * gap) add(subtree(n), subtree(n + gap), 0, lanes);
    char* const sums = subtree(0);
    for (i64 count = lanes; count > 1; count -= count / 2)
      add(sums, sums, count - count / 2, count / 2);
    for (int k = plan.first_sum_; k < plan.arrays_; k++)
      copy_grid(plan.size(k), {plan.space_.data[k], plan.space_.strides[0][k], 0},
                {sums + plan.offsets_[k], lanes * plan.size(k), 0}, 1, plan.length_);
    return 0;
  }

 private:
  char* subtree(i64 n) const { return memory + plan.subtree_sums_ + n * plan.sums_.bytes; }

  // For each column, adds `count` lanes of `from`, from lane `first` on, to the first of `into`.
  __attribute__((noinline)) void add(char* into, char* from, i64 first, i64 count) const {
    char* data[3 * kMaxOperands];
    i64 row_strides[3 * kMaxOperands];
    const Reduction& kernel = plan.kernel_;
    for (int i = 0; i < 3 * kernel.column_sums; i++) {
      const int k = plan.first_sum_ + i % kernel.column_sums;
      data[i] =
          (i / kernel.column_sums == 1 ? from + first * plan.size(k) : into) + plan.offsets_[k];
      row_strides[i] = plan.sum_lanes_ * plan.size(k);
    }
    const i64 rows = count == plan.sum_lanes_ ? 1 : plan.length_;
    const Tile tile{rows, plan.length_ * count / max<i64>(rows, 1), data, row_strides};
    kernel.sweeps[kernel.sweep_count - 1].combine.loop(&tile);
  }

  // Runs leaves [begin, end). `tree` has room for a set of sums for each level.
  __attribute__((noinline)) int sum(i64 begin, i64 end, int thread, char* into, char* tree) const {
    if (end - begin == 1) {
      __builtin_memset(into, 0, plan.sums_.bytes);
      return run_tiles(begin * plan.leaf_tiles_, min(end * plan.leaf_tiles_, plan.tiles_), thread,
                       into);
    }
    const i64 half = ReducePlan::middle(begin, end);
    if (int status = sum(begin, half, thread, into, tree)) return status;
    if (int status = sum(half, end, thread, tree, tree + plan.sums_.bytes)) return status;
    add(into, tree, 0, plan.sum_lanes_);
    return 0;
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const ColumnSums& self = *(const ColumnSums*)context;
    const ReducePlan& plan = self.plan;
    char* const tree = self.memory + plan.thread_offset(thread) + plan.sum_tree_;
    for (i64 n = begin, each = plan.subtree_leaves_; n < end; n++)
      if (int status =
              self.sum(n * each, min((n + 1) * each, plan.leaves_), thread, self.subtree(n), tree))
        return status;
    return 0;
  }
};

}  // namespace opsmith
