// Cuts a reduction into tiles and blocks, and lays out its memory. reduce.h runs them.
//
// The order of a fold that rounds follows the shape alone. Which way a vector's lanes run follows
// the strides: a loop across the fold can keep a running result for each lane of a loop along it.
#pragma once
#include "space.h"

namespace opsmith {

struct ReducePlan {
  // A long fold that rounds has lanes even where rows are kept.
  static constexpr i64 kShortFold = 128, kAcrossBlock = 256, kRowsBlock = 1024, kAlongBlock = 4096,
                       kLongBlock = 16384, kTileElements = 8192, kWidestWoven = 256;
  static constexpr int kMaxIndices = 256;

  // The first `reduced` dimensions are the reduced ones. `trailing` counts the kept positions
  // that lie inside the last reduced axis in C order. If it is negative, the strides say instead,
  // and the bits may follow them.
  ReducePlan(const Reduction& kernel, Space& space, int reduced, i64 trailing, const Host& host)
      : kernel_(kernel), space_(space), arrays_(space.operands) {
    for (int s = 0; s < kernel.sweep_count; s++) {
      rounds_ |= kernel.sweeps[s].rounds;
      searches_ |= kernel.sweeps[s].searches;
    }
    if (kernel.nests && rounds_ && arrays_ < kMaxOperands && space.count(0, reduced) > kAlongBlock)
      nest(reduced, trailing);
    follow_memory(reduced);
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

  // How many running results a loop across the fold keeps for each position.
  int lanes(const Sweep& sweep) const {
    return !along_ && !sweep.searches && (woven_ || (has_lanes_ && sweep.rounds)) ? sweep.lanes : 1;
  }

  // A whole array is folded by rows, or by columns if its rows are short, and then their results
  // are. So any layout has an axis to run along. A last operand numbers those results.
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

  // Puts each dimension whose order does not matter as the first whole array has it.
  void follow_memory(int reduced) {
    for (int k = arrays_ - 1; k >= 0; k--) {
      bool whole = true;
      for (int d = 0; d < space_.rank; d++) whole &= space_.shape[d] < 2 || space_.strides[d][k];
      if (whole) lead_ = k;
    }
    if (lead_ >= 0) {
      const int free = rounds_ || searches_ || kernel_.scans ? reduced : 0;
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

  // Whether short rows follow on in every array, so that a row for each lane is one long row.
  bool can_weave() const {
    const i64 row = row_;
    bool dense = split_ == 1 && row <= kWidestWoven && row * length_ >= 2048 && !kernel_.scans &&
                 !searches_ && (rounds_ ? has_lanes_ : row < 32);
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
    const bool is_last = first.along.loop && (kept_ == 1 || (trailing < 8 && length_ >= 16));
    bool is_bound = rounds_ && kernel_.scans;  // to one loop, which the other cannot imitate
    for (int s = 0; s < kernel_.sweep_count; s++)
      is_bound |= kernel_.sweeps[s].rounds && kernel_.sweeps[s].searches;
    along_ = is_last || !first.across.loop;
    const bool is_long = length_ > kShortFold && (trailing < 32 || !by_strides);
    has_lanes_ = rounds_ && (along_ || (is_long && !is_bound));
    woven_ = first.across.loop && kept_ > 1 && can_weave();
    if (woven_) along_ = false;
    else if (first.along.loop && first.across.loop && lead_ >= 0 && kept_ > 1 && !is_bound &&
             (has_lanes_ || !rounds_))
      along_ =
          length_ >= 16 && (space_.distance(0, lead_) < space_.distance(split_, lead_) || row_ < 8);
    const bool by_rows = rounds_ ? trailing >= 8 && kept_ > 1 : !along_ && row_ >= 8;
    block_ = !along_ && !has_lanes_ && !woven_ ? kAcrossBlock
             : by_rows                         ? kRowsBlock
             : length_ > kLongBlock            ? kLongBlock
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
    else if (woven_) width_ = kWidestWoven;
    else if (kernel_.sweep_count > 1 && length_ <= 1024) width_ = fit(max<i64>(length_, 1));
    else if (copies) width_ = max<i64>(fit(depth_), transposes ? 0 : 256);
    else width_ = kernel_.stashes ? 64 : !has_lanes_ ? 4096 : length_ <= kShortFold ? 256 : 1024;
    // A tile that stays within a row copies no swept array, but a tiny one costs more than a copy.
    run_ = woven_ || (row_ >= (along_ ? 2 : 16) && row_ * length_ >= 256) ? row_ : kept_;
    const bool splits = blocks_ >= (along_ ? 2 * threads_ : 2) && !kernel_.scans;
    const i64 wanted = threads_ == 1 ? 1 : ceil_div(2 * threads_, splits ? blocks_ : 1);
    width_ = min(min(width_, run_), ceil_div(ceil_div(kept_, wanted), unit) * unit);
    woven_ &= width_ == row_;
    tiles_ = kept_ / run_ * ceil_div(run_, width_);
    if (splits && tiles_ < 4 * threads_ && tiles_ % threads_ != 0) {
      while (ceil_div(blocks_, chunk_blocks_) * tiles_ > max(64, 8 * threads_)) chunk_blocks_ *= 2;
      chunks_ = ceil_div(blocks_, chunk_blocks_);
    }
  }

  void plan_memory() {
    int index = arrays_;
    for (int i = 0; i < kernel_.results; i++, index++) {
      offsets_[index] = result_bytes_;
      result_bytes_ += size(index);
    }
    room_ = aligned(width_ + kRowGroup);
    // The first set of running results is the finished one. A split tile has one for each chunk.
    common_.add(chunks_ * room_ * result_bytes_);
    for (int i = 0; i < kernel_.stashes; i++, index++)
      offsets_[index] = common_.add(width_ * length_ * size(index));
    if (kernel_.finds_extreme && along_ && width_ == 1 && blocks_ > 1)
      extremes_ = common_.add(blocks_ * sizeof(u64));
    (chunks_ > 1 ? shared_ : own_).add((chunks_ > 1 ? tiles_ : 1) * common_.bytes);
    partials_ = shared_.add(nested_ ? aligned(kept_) * result_bytes_ : 0);
    int levels = 0, most_lanes = 0, widest = 0;
    while (i64(1) << levels < blocks_) levels++;
    spare_ = own_.add(levels * room_ * result_bytes_);
    for (int s = 0; s < kernel_.sweep_count; s++) {
      const Sweep& sweep = kernel_.sweeps[s];
      if (lanes(sweep) > 1) most_lanes = max(most_lanes, sweep.lanes * sweep.parts(block_));
      widest = max(widest, sweep.lanes);
    }
    lane_room_ = aligned(most_lanes * width_);
    lane_results_ = own_.add(lane_room_ * result_bytes_);
    for (int k = 0; woven_ && k < arrays_ + kernel_.results; k++)
      repeated_bytes_ = max(repeated_bytes_, aligned(widest * width_ * size(k)));
    repeated_ = own_.add((arrays_ + kernel_.results) * repeated_bytes_);
    for (int k = 0; k < arrays_; k++) {
      const bool is_whole = space_.rank == 2 && space_.strides[!along_][k] == size(k);
      offsets_[k] = is_realigned(k) ? shared_.add(length_ * size(k))
                                    : own_.add(is_whole ? 0 : width_ * depth_ * size(k));
    }
  }

  // A row that all the others use, such as a norm's gain, is copied to where no load straddles.
  bool is_realigned(int k) const {
    return along_ && kept_ >= 16 && length_ <= kLongBlock && plain_rows_ >> k & 1 &&
           !space_.strides[1][k];
  }

  bool is_from_memory() const { return kept_ * length_ * size(lead_) >= 16 << 20; }

  // How many rows ahead a sweep prefetches. Of several, the second has the least to wait for.
  i64 rows_ahead(int sweep) const {
    if (lead_ < 0 || !along_ || !(plain_rows_ >> lead_ & 1)) return 0;
    if (blocks_ > 1) return sweep == 0 && is_from_memory() ? width_ : 0;
    const i64 bytes = length_ * size(lead_);
    if (bytes < 512 || bytes * kept_ < 1 << 20 || space_.strides[1][lead_] > bytes + 64) return 0;
    if (kernel_.sweep_count > 1) return sweep == 1 ? width_ : 0;
    return length_ > kernel_.sweeps[0].grouped ? 1 : kRowGroup;
  }

  // The same, across. The hardware loses track of rows that share pages, which costs only where
  // they come from memory.
  i64 band_ahead(int lanes) const {
    if (lead_ < 0 || !is_from_memory()) return 0;
    return space_.distance(0, lead_) * lanes <= 4096 ? Sweep::kSteps : 0;
  }

  const Reduction& kernel_;
  Space& space_;
  const int arrays_;
  int lead_ = -1, split_, threads_;
  bool rounds_ = false, searches_ = false, nested_ = false;
  bool along_, has_lanes_, woven_;
  u64 plain_rows_ = 0;  // a bit for each array that is one matrix of contiguous rows
  f64 cost_ = 0;
  i64 length_, block_, blocks_, depth_, chunks_ = 1, chunk_blocks_ = 1;  // of the reduced positions
  i64 kept_, row_, run_, width_, tiles_;                                 // of the kept ones
  ScratchLayout shared_, own_, common_;      // for the call, for each thread, and for each tile
  i64 result_bytes_ = 0, room_, lane_room_;  // for one position, and positions in a set
  i64 spare_, lane_results_, repeated_, repeated_bytes_ = 0, partials_, extremes_ = 0;
  i64 offsets_[kMaxIndices];  // of a buffer or a stash; for a result, the bytes of those before it
};

}  // namespace opsmith
