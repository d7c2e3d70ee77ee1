// Cuts a reduction into tiles and blocks, and lays out its scratch. reduce.h runs them.
//
// The order of a float sum follows the shape alone, while the strides choose whether lanes run
// along or across it. The loop across imitates the loop along, with an accumulator for each lane.
#pragma once
#include "space.h"

namespace opsmith {

struct ReducePlan {
  // Past kShortFold, a float sum has an accumulator for each lane, even as an outer reduction.
  static constexpr i64 kShortFold = 128, kAcrossBlock = 256, kRowsBlock = 1024, kAlongBlock = 4096,
                       kLongBlock = 16384, kTileElements = 8192, kMaxInterleavedRow = 256;
  static constexpr int kMaxIndices = 256;

  // The first `reduced` dimensions are the reduced ones. `trailing` counts the kept positions
  // that lie inside the last reduced axis in C order. If it is negative, the strides say instead,
  // and the bits may follow them.
  ReducePlan(const Reduction& kernel, Space& space, int reduced, i64 trailing, const Host& host)
      : kernel_(kernel), space_(space), arrays_(space.operands) {
    for (int s = 0; s < kernel.sweep_count; s++) {
      order_matters_ |= kernel.sweeps[s].order_matters;
      searches_ |= kernel.sweeps[s].searches;
    }
    if (kernel.nests && order_matters_ && arrays_ < kMaxOperands &&
        space.count(0, reduced) > kAlongBlock)
      nest(reduced, trailing);
    sort_dimensions(reduced);
    choose_direction(trailing);
    blocks_ = max<i64>(1, ceil_div(length_, block_));
    for (int s = 0; s < kernel.sweep_count; s++)
      cost_ += element_cost(loop(s)) * kept_ * (length_ + 16);
    threads_ = host.threads_for(cost_);
    for (int k = 0; k < arrays_; k++)
      plain_rows_ |= u64(space.rank == 2 && length_ > 0 && space.strides[0][k] == size(k)) << k;
    plan_tiles();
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

  // How many accumulators the loop across keeps for each kept position.
  int lanes(const Sweep& sweep) const {
    return !along_ && !sweep.searches && (interleaved_ || (acc_per_lane_ && sweep.order_matters))
               ? sweep.lanes
               : 1;
  }

  // A whole array is reduced in two levels: by rows, or by columns if rows are short, and then over
  // their results, which an added operand indexes. So any layout has an axis to vectorise.
  void nest(int& reduced, i64& trailing) {
    int axes = 0;
    for (int d = 0; d < reduced; d++)
      if (space_.shape[d] > 1) space_.swap(axes++, d);
    if (!(nested_ = axes > 1)) return;
    for (reduced = 1; reduced < axes - 1 && space_.count(0, reduced) < 256;) reduced++;
    const i64 row = space_.count(0, reduced);
    if (row < 32 || (row < 256 && space_.shape[axes - 1] >= 256)) {
      space_.move(axes - 1, 0);
      reduced = 1;
      trailing = row;
    }
    for (int d = 0; d < space_.rank; d++)
      space_.strides[d][arrays_] = d < reduced ? 0 : space_.count(reduced, d);
    space_.data[space_.operands++] = (char*)&space_;  // only differences from this are used
  }

  // Sorts the dimensions whose order changes no bit by the strides of `lead_`, the first array that
  // is not broadcast.
  void sort_dimensions(int reduced) {
    for (int k = arrays_ - 1; k >= 0; k--) {
      bool whole = true;
      for (int d = 0; d < space_.rank; d++) whole &= space_.shape[d] < 2 || space_.strides[d][k];
      if (whole) lead_ = k;
    }
    if (lead_ >= 0) {
      const int free = order_matters_ || searches_ || kernel_.scans ? reduced : 0;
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

  // Whether short rows are adjacent in every array, so that `lanes` of them, one for each
  // accumulator, can run as one long row.
  bool can_interleave() const {
    const i64 row = row_;
    bool dense = split_ == 1 && row <= kMaxInterleavedRow && row * length_ >= 2048 &&
                 !kernel_.scans && !searches_ && (order_matters_ ? acc_per_lane_ : row < 32);
    for (int k = 0; k < arrays_; k++)
      dense &= !is_swept(k) ||
               (space_.strides[1][k] == size(k) && space_.strides[0][k] == row * size(k));
    return dense;
  }

  void choose_direction(i64 trailing) {
    const Sweep& first = kernel_.sweeps[0];
    const bool by_strides = trailing < 0;
    if (by_strides)
      trailing =
          lead_ >= 0 && space_.distance(split_, lead_) < space_.distance(0, lead_) ? row_ : 1;
    const bool is_inner = first.along.loop && (kept_ == 1 || (trailing < 8 && length_ >= 16));
    bool is_pinned = order_matters_ && kernel_.scans;  // to a loop that the other cannot imitate
    for (int s = 0; s < kernel_.sweep_count; s++)
      is_pinned |= kernel_.sweeps[s].order_matters && kernel_.sweeps[s].searches;
    along_ = is_inner || !first.across.loop;
    const bool is_long = length_ > kShortFold && (trailing < 32 || !by_strides);
    acc_per_lane_ = order_matters_ && (along_ || (is_long && !is_pinned));
    interleaved_ = first.across.loop && kept_ > 1 && can_interleave();
    if (interleaved_) along_ = false;
    else if (first.along.loop && first.across.loop && lead_ >= 0 && kept_ > 1 && !is_pinned &&
             (acc_per_lane_ || !order_matters_))
      along_ =
          length_ >= 16 && (space_.distance(0, lead_) < space_.distance(split_, lead_) || row_ < 8);
    const bool by_rows = order_matters_ ? trailing >= 8 && kept_ > 1 : !along_ && row_ >= 8;
    block_ = !along_ && !acc_per_lane_ && !interleaved_ ? kAcrossBlock
             : by_rows                                  ? kRowsBlock
             : length_ > kLongBlock                     ? kLongBlock
                                                        : kAlongBlock;
    depth_ = max<i64>(1, min(length_, along_ ? block_ : kAcrossBlock));
  }

  void plan_tiles() {
    bool copies = false, transposes = false;
    for (int k = 0, d = along_ ? 0 : split_; k < arrays_; k++)
      if (space_.shape[d] > 1 && space_.strides[d][k] != 0 && space_.strides[d][k] != size(k)) {
        copies = true;
        transposes |= space_.distance(d, k) > 4 * size(k);
      }
    const i64 unit = !along_ ? 16 : min(length_, block_) <= kRowsBlock ? kRowGroup : 1;
    auto fit = [](i64 rows) {
      return max<i64>(64, min<i64>(1024, kTileElements / rows / 64 * 64));
    };
    if (along_)
      width_ = max<i64>(transposes ? 16 : unit,
                        min<i64>(256, kTileElements * (kernel_.sweep_count > 1 || copies ? 1 : 4) /
                                          max<i64>(length_, 1) / unit * unit));
    else if (interleaved_) width_ = kMaxInterleavedRow;
    else if (kernel_.sweep_count > 1 && length_ <= 1024) width_ = fit(max<i64>(length_, 1));
    else if (copies) width_ = max<i64>(fit(depth_), transposes ? 0 : 256);
    else width_ = kernel_.stashes ? 64 : !acc_per_lane_ ? 4096 : length_ <= kShortFold ? 256 : 1024;
    // A tile that stays within a row copies no swept array, but a tiny one costs more than a copy.
    run_ = interleaved_ || (row_ >= (along_ ? 2 : 16) && row_ * length_ >= 256) ? row_ : kept_;
    const bool splits = blocks_ >= (along_ ? 2 * threads_ : 2) && !kernel_.scans;
    const i64 wanted = threads_ == 1 ? 1 : ceil_div(2 * threads_, splits ? blocks_ : 1);
    width_ = min(min(width_, run_), ceil_div(ceil_div(kept_, wanted), unit) * unit);
    interleaved_ &= width_ == row_;
    tiles_ = kept_ / run_ * ceil_div(run_, width_);
    if (splits && tiles_ < 4 * threads_ && tiles_ % threads_ != 0) {
      while (ceil_div(blocks_, chunk_blocks_) * tiles_ > max(64, 8 * threads_)) chunk_blocks_ *= 2;
      chunks_ = ceil_div(blocks_, chunk_blocks_);
    }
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
    int levels = 0, most_lanes = 0, widest = 0;
    while (i64(1) << levels < blocks_) levels++;
    tree_ = per_thread_.add(levels * room_ * acc_bytes_);
    for (int s = 0; s < kernel_.sweep_count; s++) {
      const Sweep& sweep = kernel_.sweeps[s];
      if (lanes(sweep) > 1) most_lanes = max(most_lanes, sweep.lanes * sweep.parts(block_));
      widest = max(widest, sweep.lanes);
    }
    lane_room_ = aligned(most_lanes * width_);
    lane_accs_ = per_thread_.add(lane_room_ * acc_bytes_);
    for (int k = 0; interleaved_ && k < arrays_ + kernel_.accumulators; k++)
      repeated_bytes_ = max(repeated_bytes_, aligned(widest * width_ * size(k)));
    repeated_ = per_thread_.add((arrays_ + kernel_.accumulators) * repeated_bytes_);
    for (int k = 0; k < arrays_; k++) {
      const bool is_whole = space_.rank == 2 && space_.strides[!along_][k] == size(k);
      offsets_[k] = is_realigned(k) ? per_call_.add(length_ * size(k))
                                    : per_thread_.add(is_whole ? 0 : width_ * depth_ * size(k));
    }
  }

  // A broadcast row, such as a norm's gain, gets an aligned copy, so no load straddles cache lines.
  bool is_realigned(int k) const {
    return along_ && kept_ >= 16 && length_ <= kLongBlock && plain_rows_ >> k & 1 &&
           !space_.strides[1][k];
  }

  bool exceeds_caches() const { return kept_ * length_ * size(lead_) >= 16 << 20; }

  // How many rows ahead a sweep along prefetches. Of several sweeps, the second prefetches the next
  // tile: it rereads what the first has just cached, so it has no misses of its own to wait for.
  i64 prefetch_rows_along(int sweep) const {
    if (lead_ < 0 || !along_ || !(plain_rows_ >> lead_ & 1)) return 0;
    if (blocks_ > 1) return sweep == 0 && exceeds_caches() ? width_ : 0;
    const i64 bytes = length_ * size(lead_);
    if (bytes < 512 || bytes * kept_ < 1 << 20 || space_.strides[1][lead_] > bytes + 64) return 0;
    if (kernel_.sweep_count > 1) return sweep == 1 ? width_ : 0;
    return length_ > kernel_.sweeps[0].max_short_row ? 1 : kRowGroup;
  }

  // How many rows ahead a sweep across prefetches. The hardware prefetcher loses track of rows that
  // share a page, which costs only when they come from DRAM.
  i64 prefetch_rows_across(int lanes) const {
    if (lead_ < 0 || !exceeds_caches()) return 0;
    return space_.distance(0, lead_) * lanes <= 4096 ? Sweep::kSteps : 0;
  }

  const Reduction& kernel_;
  Space& space_;
  const int arrays_;
  int lead_ = -1, split_, threads_;
  bool order_matters_ = false, searches_ = false, nested_ = false;
  bool along_, acc_per_lane_, interleaved_;
  u64 plain_rows_ = 0;  // a bit for each array that is one matrix of contiguous rows
  f64 cost_ = 0;
  i64 length_, block_, blocks_, depth_, chunks_ = 1, chunk_blocks_ = 1;  // of the reduced positions
  i64 kept_, row_, run_, width_, tiles_;                                 // of the kept ones
  ScratchLayout per_call_, per_thread_, per_tile_;
  i64 acc_bytes_ = 0, room_, lane_room_;  // bytes for one position; positions in a set
  i64 tree_, lane_accs_, repeated_, repeated_bytes_ = 0, partials_, extremes_ = 0;
  i64 offsets_[kMaxIndices];  // of a buffer or a stash; for an accumulator, the bytes before it
};

}  // namespace opsmith
