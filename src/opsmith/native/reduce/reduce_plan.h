// Cuts a reduction into tiles and blocks, and lays out its scratch. reduce.h runs them.
//
// Every fold walks memory in its own order, so the bits of a float sum may follow the strides. The
// blocks, and whether lanes run along or across, never depend on the number of threads.
#pragma once
#include "space.h"

// A built library leaves out the code for column sums, unless some kernel has them.
#ifndef OPSMITH_COLUMN_SUMS
#define OPSMITH_COLUMN_SUMS 1
#endif

namespace opsmith {

inline int column_sums_of(const Reduction& kernel) {
  return OPSMITH_COLUMN_SUMS ? kernel.column_sums : 0;
}

struct ReducePlan {
  static constexpr i64 kAcrossBlock = 256, kRowsBlock = 1024, kAlongBlock = 4096,
                       kLongBlock = 16384, kTileElements = 8192, kMaxInterleavedRow = 63;
  static constexpr i64 kShortestRowBytes = 48;  // shorter rows are transposed, to fill the lanes
  static constexpr int kMaxIndices = 256;
  static constexpr int kInterleavedRows = 16;  // that run as one long row

  // The first `reduced` dimensions are the reduced ones.
  ReducePlan(const Reduction& kernel, Space& space, int reduced, const Host& host)
      : kernel_(kernel),
        space_(space),
        arrays_(space.operands),
        first_sum_(arrays_ - kernel.column_sums) {
    for (int s = 0; s < kernel.sweep_count; s++) searches_ |= kernel.sweeps[s].searches;
    sort_dimensions(reduced);
    if (kernel.nests && split_ > 1 && arrays_ < kMaxOperands && length_ > kAlongBlock) nest();
    choose_direction();
    plan_row_copies();
    blocks_ = max<i64>(1, ceil_div(length_, block_));
    for (int s = 0; s < kernel.sweep_count; s++)
      cost_ += element_cost(loop(s)) * kept_ * (length_ + 16);
    threads_ = host.threads_for(cost_);
    for (int k = 0; k < arrays_; k++)
      plain_rows_ |= u64(space.rank == 2 && length_ > 0 && space.strides[0][k] == size(k)) << k;
    plan_tiles();
    rows_ahead_ = along_ ? prefetch_rows_along() : prefetch_rows_across();
    streams_ = along_ && should_stream();
    plan_memory();
  }

  const Kernel& loop(int sweep) const {
    return along_ ? kernel_.sweeps[sweep].along : kernel_.sweeps[sweep].across;
  }
  int size(int index) const { return kernel_.sizes[index]; }
  bool is_swept(int k) const { return kernel_.swept >> k & 1; }

  bool varies(int k, int begin, int end) const {
    for (int d = begin; d < end; d++)
      if (space_.strides[d][k] != 0) return true;
    return false;
  }

  // A whole array with gaps is reduced in two levels: by rows, or by columns if rows are short, and
  // then over their results, which an added operand indexes. So nothing is copied.
  void nest() {
    nested_ = true;
    if (space_.shape[0] < 32 && space_.shape[1] > space_.shape[0]) space_.swap(0, 1);
    for (int d = 0; d < space_.rank; d++) space_.strides[d][arrays_] = d ? space_.count(1, d) : 0;
    space_.data[space_.operands++] = (char*)&space_;  // only differences from this are used
    sort_dimensions(1);
  }

  // Sorts the dimensions by the strides of `lead_`, the first array that is not broadcast. Those of
  // a search or a scan keep their order.
  void sort_dimensions(int reduced) {
    for (int k = arrays_ - 1; k >= 0; k--) {
      bool whole = true;
      for (int d = 0; d < space_.rank; d++) whole &= space_.shape[d] < 2 || space_.strides[d][k];
      if (whole) lead_ = k;
    }
    if (lead_ >= 0) {
      const int free = searches_ || kernel_.scans ? reduced : 0;
      for (int d = free; d < space_.rank; d++)
        if (space_.strides[d][lead_] < 0) space_.reverse(d);
      space_.sort(free, reduced, lead_);
      space_.sort(reduced, space_.rank, lead_);
    }
    split_ = space_.merge(0, reduced);
    if (split_ == 0) space_.insert_unit(split_++);
    if (space_.merge(split_, space_.rank) == split_) space_.insert_unit(split_);
    length_ = space_.count(0, split_);
    row_ = kept_ = space_.count(split_, space_.rank);
    for (int k = 0; k < arrays_; k++)
      if (is_swept(k)) row_ = min(row_, space_.run(split_, space_.rank, k));
  }

  // Whether short rows are adjacent in every array, so that several can run as one long row, with
  // accumulators for each.
  bool can_interleave() const {
    const i64 row = row_;
    bool dense = split_ == 1 && row <= kMaxInterleavedRow && row * length_ >= 2048 &&
                 !kernel_.scans && !searches_ && !kernel_.column_sums;
    for (int k = 0; k < arrays_; k++)
      dense &= !is_swept(k) ||
               (space_.strides[1][k] == size(k) && space_.strides[0][k] == row * size(k));
    return dense;
  }

  void choose_direction() {
    const Sweep& first = kernel_.sweeps[0];
    // With no whole array, as in pairwise distances, the one that the innermost kept loop reads
    // leads.
    int lead = lead_;
    for (int k = arrays_ - 1; lead_ < 0 && k >= 0; k--)
      if (is_swept(k) && space_.strides[split_][k]) lead = k;
    const bool is_inner = lead < 0 || space_.distance(0, lead) < space_.distance(split_, lead);
    const bool is_row = lead >= 0 && space_.strides[0][lead] == size(lead) && split_ == 1;
    interleaved_ = first.across.loop && kept_ > 1 && can_interleave();
    along_ = !first.across.loop ||
             (first.along.loop && !interleaved_ &&
              (kept_ == 1 || (length_ >= 16 && (is_inner || row_ * size(lead) < 32)) ||
               (is_row && length_ * size(lead) >= kShortestRowBytes)));
    const bool is_long = length_ > kLongBlock || column_sums_of(kernel_);
    block_ = along_         ? (is_long ? kLongBlock : kAlongBlock)
             : interleaved_ ? kAlongBlock
                            : kAcrossBlock;
    // A block that crossed from one run of an array into the next would be copied.
    const i64 run = space_.shape[0];
    if (along_ && split_ > 1 && length_ > kAlongBlock && run >= 128 && run < kLongBlock)
      block_ = run;
    depth_ = max<i64>(1, min(length_, along_ ? block_ : kAcrossBlock));
  }

  void plan_tiles() {
    bool copies = false, expands = false, transposes = false;
    for (int k = 0, d = along_ ? 0 : split_; k < arrays_; k++)
      if (space_.shape[d] > 1 && space_.strides[d][k] != 0 && space_.strides[d][k] != size(k)) {
        copies = true;
        transposes |= space_.distance(d, k) > 4 * size(k);
      }
    // An array that varies both ways, but not along the lanes, is expanded into a buffer.
    for (int k = 0; k < first_sum_ && !along_; k++)
      expands |= !space_.strides[split_][k] && is_swept(k) && varies(k, split_, space_.rank);
    const i64 unit = !along_ ? 16 : min(length_, block_) <= kRowsBlock ? kRowGroup : 1;
    auto fit = [](i64 rows) {
      return max<i64>(64, min<i64>(1024, kTileElements / rows / 64 * 64));
    };
    if (along_) {
      const i64 elements = kTileElements * (kernel_.sweep_count > 1 || copies ? 1 : 4);
      width_ = max<i64>(transposes ? 16 : unit,
                        min<i64>(256, elements / max<i64>(length_, 1) / unit * unit));
      if (block_ < kRowsBlock) width_ = max(width_, kAlongBlock / block_ / unit * unit);
    } else if (interleaved_) width_ = row_;
    else if (kernel_.sweep_count > 1 && length_ <= 1024) width_ = fit(max<i64>(length_, 1));
    else if (expands) width_ = fit(depth_);
    else if (copies) width_ = max<i64>(fit(depth_), transposes ? 0 : 256);
    else width_ = kernel_.stashes ? 64 : 4096;
    // A tile that stays within a row copies no swept array, but a tiny one costs more than a copy.
    run_ = interleaved_ || (row_ >= (along_ ? 2 : 16) && row_ * length_ >= 256) ? row_ : kept_;
    if (column_sums_of(kernel_)) return plan_leaves();
    const bool splits = blocks_ >= (along_ ? 2 * threads_ : 2) && !kernel_.scans;
    const i64 wanted = threads_ == 1 ? 1 : ceil_div(2 * threads_, splits ? blocks_ : 1);
    if (!interleaved_)
      width_ = min(min(width_, run_), ceil_div(ceil_div(kept_, wanted), unit) * unit);
    tiles_ = kept_ / run_ * ceil_div(run_, width_);
    if (splits && tiles_ < 4 * threads_ && tiles_ % threads_ != 0) {
      while (ceil_div(blocks_, chunk_blocks_) * tiles_ > max(64, 8 * threads_)) chunk_blocks_ *= 2;
      chunks_ = ceil_div(blocks_, chunk_blocks_);
    }
  }

  // Column sums are pairwise over leaves, which are runs of tiles. Threads take subtrees, so
  // nothing else here may depend on their number.
  void plan_leaves() {
    const i64 steps = max<i64>(1, min<i64>(2 * Sweep::kSteps, kept_ / 16));
    // Half as many rows, as such a kernel reads two arrays, and its sums need L1 too.
    width_ = min(
        along_ ? min(ceil_div(width_, 2 * kRowGroup) * kRowGroup, steps) : min<i64>(width_, 256),
        run_);
    tiles_ = kept_ / run_ * ceil_div(run_, width_);
    leaf_tiles_ = along_ ? steps / width_ : Sweep::kSteps;
    leaves_ = ceil_div(tiles_, leaf_tiles_);
    while (ceil_div(leaves_, subtree_leaves_) > (threads_ > 1 ? 4 * threads_ : 1))
      subtree_leaves_ *= 2;
    sum_lanes_ = along_ ? 1 : width_;
  }

  // Whether the last sweep only stores, and so much that it should bypass the caches.
  bool should_stream() const {
    const Sweep& last = kernel_.sweeps[kernel_.sweep_count - 1];
    const Kernel& stores = last.along;
    i64 bytes = 0;
    for (int i = 0; !last.folds && i < stores.outputs - kernel_.column_sums; i++) {
      const int k = last.operands[stores.inputs + i];
      bytes += size(k) * kept_ * length_;
      for (int other = 0; other < k; other++)
        if (space_.data[other] == space_.data[k]) return false;
    }
    return bypasses_caches(bytes, footprint() - bytes);
  }

  i64 thread_offset(int thread) const { return per_call_.bytes + thread * per_thread_.bytes; }

  // Where a pairwise tree parts its leaves.
  static i64 middle(i64 begin, i64 end) {
    return begin + (i64(1) << (63 - __builtin_clzll(end - begin - 1)));
  }

  static int tree_levels(i64 leaves) {
    int levels = 0;
    while (i64(1) << levels < leaves) levels++;
    return levels;
  }

  void plan_memory() {
    int index = arrays_;
    for (int i = 0; i < kernel_.accumulators; i++, index++) {
      offsets_[index] = acc_bytes_;
      acc_bytes_ += size(index);
    }
    room_ = aligned(width_ + kRowGroup);
    // The first set of accumulators is the final one. A split tile has a set for each chunk.
    per_tile_.add(chunks_ * room_ * acc_bytes_);
    for (int i = 0; i < kernel_.stashes; i++, index++)
      offsets_[index] = per_tile_.add(width_ * length_ * size(index));
    if (kernel_.finds_extreme && along_ && width_ == 1 && blocks_ > 1)
      extremes_ = per_tile_.add(blocks_ * sizeof(u64));
    (chunks_ > 1 ? per_call_ : per_thread_).add((chunks_ > 1 ? tiles_ : 1) * per_tile_.bytes);
    partials_ = per_call_.add(nested_ ? aligned(kept_) * acc_bytes_ : 0);
    tree_ = per_thread_.add(tree_levels(blocks_) * room_ * acc_bytes_);
    lane_room_ = aligned(interleaved_ * kInterleavedRows * width_);
    lane_accs_ = per_thread_.add(lane_room_ * acc_bytes_);
    for (int k = 0; interleaved_ && k < arrays_ + kernel_.accumulators; k++)
      repeated_bytes_ = max(repeated_bytes_, aligned(kInterleavedRows * width_ * size(k)));
    repeated_ = per_thread_.add((arrays_ + kernel_.accumulators) * repeated_bytes_);
    for (int k = first_sum_; k < arrays_; k++)
      offsets_[k] = sums_.add(sum_lanes_ * length_ * size(k));
    subtree_sums_ = per_call_.add(ceil_div(leaves_, subtree_leaves_) * sums_.bytes);
    sum_tree_ = per_thread_.add(tree_levels(subtree_leaves_) * sums_.bytes);
    for (int k = 0; k < first_sum_; k++) {
      const bool is_whole = space_.rank == 2 && space_.strides[!along_][k] == size(k);
      offsets_[k] = copied_rows_ >> k & 1
                        ? per_call_.add(length_ * size(k))
                        : per_thread_.add(is_whole ? 0 : width_ * depth_ * size(k));
    }
  }

  // A broadcast row, such as a norm's gain, gets one contiguous and aligned copy. No load of it
  // then straddles cache lines. Its stride here becomes the copy's.
  void plan_row_copies() {
    for (int k = 0; k < first_sum_ && along_ && split_ == 1 && length_ > 0; k++) {
      i64& step = space_.strides[0][k];
      const bool pays = step == size(k) ? kept_ >= 16 && length_ <= kLongBlock
                                        : kept_ >= 2 && length_ <= 16 * kLongBlock;
      if (!pays || !is_swept(k) || varies(k, split_, space_.rank)) continue;
      copied_rows_ |= u64(1) << k;
      copied_steps_[k] = step;
      step = size(k);
    }
  }

  // The bytes of the arrays that vary both ways.
  i64 footprint() const {
    i64 bytes = 0;
    for (int k = 0; k < first_sum_; k++)
      if (is_swept(k) && (kept_ == 1 || varies(k, split_, space_.rank))) bytes += size(k);
    return bytes * kept_ * length_;
  }
  bool exceeds_caches() const { return footprint() >= 16 << 20; }

  // How many rows ahead the sweeps along prefetch. Several share the next tile between them. One
  // sweep of a long row prefetches its next block instead.
  i64 prefetch_rows_along() const {
    if (lead_ < 0 || !along_ || space_.strides[0][lead_] != size(lead_) ||
        space_.run(0, split_, lead_) < length_)
      return 0;
    if (prefetches_blocks()) return exceeds_caches() && prefetch_pays();
    const i64 bytes = length_ * size(lead_);
    if ((!prefetch_pays() && !exceeds_caches()) || (blocks_ > 1 && width_ > 1)) return 0;
    if (bytes * kept_ < 1 << 20 || space_.strides[split_][lead_] > bytes + 64) return 0;
    if (kernel_.sweep_count > 1) return width_;
    if (length_ > kernel_.sweeps[0].max_short_row) return prefetch_pays();
    return max<i64>(kRowGroup, 4096 / bytes);
  }

  bool prefetches_blocks() const {
    return blocks_ > 1 && (kernel_.sweep_count == 1 || length_ > 2 * kLongBlock);
  }

  // How many rows ahead a sweep across prefetches. The hardware prefetcher loses track of rows that
  // share a page, which costs only when they come from DRAM.
  i64 prefetch_rows_across() const {
    if (lead_ < 0 || !exceeds_caches()) return 0;
    return space_.distance(0, lead_) <= 4096 ? Sweep::kSteps : 0;
  }

  const Reduction& kernel_;
  Space& space_;
  const int arrays_, first_sum_;
  int lead_ = -1, split_, threads_;
  bool searches_ = false, nested_ = false;
  bool along_, interleaved_, streams_;
  u64 plain_rows_ = 0;  // a bit for each array that is one matrix of contiguous rows
  u64 copied_rows_ = 0;
  i64 copied_steps_[kMaxOperands];
  i64 rows_ahead_;
  f64 cost_ = 0;
  i64 length_, block_, blocks_, depth_, chunks_ = 1, chunk_blocks_ = 1;  // of the reduced positions
  i64 kept_, row_, run_, width_, tiles_;                                 // of the kept ones
  ScratchLayout per_call_, per_thread_, per_tile_, sums_;
  i64 leaves_ = 0, leaf_tiles_, subtree_leaves_ = 1, sum_lanes_, subtree_sums_, sum_tree_;
  i64 acc_bytes_ = 0, room_, lane_room_;  // bytes for one position; positions in a set
  i64 tree_, lane_accs_, repeated_, repeated_bytes_ = 0, partials_, extremes_ = 0;
  i64 offsets_[kMaxIndices];  // of a buffer or a stash; for an accumulator, the bytes before it
};

}  // namespace opsmith
