// Runs a reduction of one short contiguous row, for which planning would take longer than the work.
//
// It calls the loops that reduce.h would, on the same one tile, so the bits are the same.
#pragma once
#include "space.h"

namespace opsmith {

class ShortRow {
 public:
  // The first `reduced` dimensions are the reduced ones.
  ShortRow(const Reduction& kernel, const Space& space, int reduced)
      : kernel_(kernel), space_(space), arrays_(space.operands) {
    if (!kernel.sweeps[0].along.loop || kernel.accumulators > kMaxAccs ||
        kernel.stashes > kMostStashes || kernel.column_sums)
      return;
    i64 length = 1;
    for (int d = 0; d < space.rank; length *= space.shape[d++]) {
      if (space.shape[d] == 1) continue;
      if (d >= reduced || space.shape[d] > kLongest || length * space.shape[d] > kLongest) return;
      for (int k = 0; k < arrays_; k++)
        if (space.strides[d][k] != (kernel.swept >> k & 1 ? length * kernel.sizes[k] : 0)) return;
    }
    length_ = length;
  }

  bool is_possible() const { return length_ > 0; }

  int run() {
    for (const Sweep* s = kernel_.sweeps; s < kernel_.sweeps + kernel_.sweep_count; s++) {
      run_loop(s->prepare.kernel, s->prepare.operands, 1);
      if (const int status = run_loop(s->along, s->operands, length_)) return status;
    }
    return run_loop(kernel_.finish.kernel, kernel_.finish.operands, 1);
  }

 private:
  static constexpr int kLongest = 256, kMaxAccs = 16, kMostStashes = 2, kWidest = 16;

  int run_loop(const Kernel& loop, const u8* operands, i64 columns) {
    if (!loop.loop) return 0;
    static constexpr i64 kRowStrides[kMaxOperands] = {};
    char* data[kMaxOperands];
    for (int arg = 0; arg < loop.inputs + loop.outputs; arg++) {
      const int k = operands[arg], acc = k - arrays_, stash = acc - kernel_.accumulators;
      data[arg] = acc < 0 ? space_.data[k] : stash < 0 ? accs_[acc] : stashes_[stash];
    }
    Tile tile{1, columns, data, kRowStrides, false};
    tile.prefetches = false;
    return loop.loop(&tile);
  }

  const Reduction& kernel_;
  const Space& space_;
  const int arrays_;
  i64 length_ = 0;
  alignas(64) char accs_[kMaxAccs][kRowGroup * kWidest];
  alignas(64) char stashes_[kMostStashes][kLongest * kWidest];
};

}  // namespace opsmith
