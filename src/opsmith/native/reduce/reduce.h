// The reduction driver. Kept positions are cut into tiles, and reduced ones into fixed blocks.
//
//   for each tile, in parallel
//     for each sweep, while the tile is in cache          softmax has three
//       prepare what depends on the kept position alone
//       for each block, run the loop along or across, and combine the results pairwise
//     finish: store the outputs that have no reduced axis
//
// With few tiles, threads take subtrees of the pairwise tree, so their number changes no bit.
#pragma once
#include "column_sums.h"

namespace opsmith {

class Reduce : ReducePlan {
 public:
  static int run(const Reduction& kernel, Space& space, int reduced, Host& host) {
    if (space.count(reduced, space.rank) == 0) return clear_column_sums(kernel, space), 0;
    Reduce self(kernel, space, reduced, host);
    self.host_ = &host;
    self.memory_ =
        host.scratch(host, self.per_call_.bytes + self.threads_ * self.per_thread_.bytes);
    if (!self.memory_) return kNoMemory;
    for (int k = 0; k < self.arrays_; k++) {
      if (!(self.copied_rows_ >> k & 1)) continue;
      const Grid row{space.data[k], self.copied_steps_[k], 0};
      space.data[k] = self.memory_ + self.offsets_[k];
      copy_grid(self.size(k), {space.data[k], self.size(k), 0}, row, 1, self.length_);
    }
    if (column_sums_of(kernel)) return self.run_with_column_sums();
    return self.nested_ ? self.run_nested() : self.run_sweeps(0, kernel.sweep_count);
  }

 private:
  using ReducePlan::ReducePlan;

  // Consecutive positions in a flattened range of dimensions.
  struct Range {
    i64 first, count;
  };

  // One array of `room` positions for each accumulator, seen from position `first` on.
  struct AccSet {
    char* data;
    i64 room, first = 0;
    AccSet from(i64 position) const { return {data, room, first + position}; }
  };

  char* at(AccSet set, int k) const {
    return set.data + offsets_[k] * set.room + set.first * size(k);
  }
  AccSet nth(char* sets, i64 n) const { return {sets + n * room_ * acc_bytes_, room_}; }
  AccSet partials() const { return {memory_ + partials_, aligned(kept_)}; }

  // One thread's view of one tile.
  struct Cursor {
    Range kept;
    char *per_thread, *per_tile;  // `per_tile` holds the stashes and the final accumulators
    char* sums;                   // the partial column sums that it adds to
    i64 buffered[kMaxOperands];   // the first position that each array's buffer holds
  };

  Cursor cursor(i64 tile, int thread) const {
    Cursor c;
    i64 per_run = ceil_div(run_, width_), start = tile % per_run * width_;
    c.kept = {tile / per_run * run_ + start, min(width_, run_ - start)};
    c.per_thread = memory_ + thread_offset(thread);
    c.per_tile = chunks_ > 1 ? memory_ + tile * per_tile_.bytes : c.per_thread;
    for (int k = 0; k < arrays_; k++) c.buffered[k] = -1;
    return c;
  }

  // The byte offset of a flattened position, and how many from there on lie `strides[begin]` apart.
  Range locate(int k, int begin, int end, Range range) const {
    if (end - begin == 1) return {range.first * space_.strides[begin][k], range.count};
    if ((begin == 0 && length_ == 0) || !varies(k, begin, end)) return {0, range.count};
    const i64 run = space_.run(begin, end, k);
    i64 offset = 0, rest = range.first;
    for (int d = begin; rest; d++)
      offset += next_digit(rest, space_.shape[d]) * space_.strides[d][k];
    return {offset, min(range.count, run - range.first % run)};
  }

  // One array's part of a tile, with reduced positions as columns.
  struct ArrayTile {
    int k;
    Range kept, reduced;
    Grid buffer;
  };

  // The stride and the count of the evenly spaced runs of length `run` that start `range`.
  Range repeats(int k, int begin, int end, Range range, i64 run) const {
    int next = begin;
    i64 whole = 1;
    while (run < range.count && whole < run && next < end) whole *= space_.shape[next++];
    if (next == begin || next == end || whole != run || range.first % run) return {0, 1};
    const i64 line = space_.run(next, end, k);
    return {space_.strides[next][k], min(range.count / run, line - range.first / run % line)};
  }

  void transfer(bool gather, const ArrayTile& p, bool kept_is_inner) const {
    auto extent = [&](i64 count, i64 inside, i64 outside) {
      return gather ? Extent{count, inside, outside} : Extent{count, outside, inside};
    };
    for (i64 i = 0; i < p.kept.count;) {
      const Range kept{p.kept.first + i, p.kept.count - i},
          rows = locate(p.k, split_, space_.rank, kept),
          more_rows = repeats(p.k, split_, space_.rank, kept, rows.count);
      for (i64 j = 0; j < p.reduced.count;) {
        const Range reduced{p.reduced.first + j, p.reduced.count - j},
            cols = locate(p.k, 0, split_, reduced),
            more_cols = repeats(p.k, 0, split_, reduced, cols.count);
        Extent box[4];
        box[kept_is_inner] = extent(cols.count, p.buffer.col_step, space_.strides[0][p.k]);
        box[!kept_is_inner] = extent(rows.count, p.buffer.row_step, space_.strides[split_][p.k]);
        box[2] = extent(more_cols.count, cols.count * p.buffer.col_step, more_cols.first);
        box[3] = extent(more_rows.count, rows.count * p.buffer.row_step, more_rows.first);
        char *outside = space_.data[p.k] + rows.first + cols.first, *inside = p.buffer.at(i, j);
        copy_box(size(p.k), gather ? inside : outside, gather ? outside : inside, box, 4);
        j += cols.count * more_cols.count;
      }
      i += rows.count * more_rows.count;
    }
  }

  // Where a loop finds an array's part of a tile. If that is a buffer, `p` then describes it.
  __attribute__((noinline)) Grid resolve(ArrayTile& p, Access access, bool along,
                                         const Cursor& c) const {
    const int k = p.k, bytes = size(k);
    if (access == kScalar || (p.reduced.count == 0 && is_swept(k))) return {space_.data[k], 0, 0};
    Range rows = locate(k, split_, space_.rank, p.kept), cols = locate(k, 0, split_, p.reduced);
    Grid grid{space_.data[k] + rows.first + cols.first, space_.strides[0][k],
              space_.strides[split_][k]};
    bool by_element = access == kElement;
    bool adjacent = !by_element || (along ? grid.col_step == bytes || p.reduced.count <= 1
                                          : grid.row_step == bytes || p.kept.count == 1);
    if (adjacent && rows.count == p.kept.count && cols.count == p.reduced.count) return grid;
    p.buffer.data = c.per_thread + offsets_[k];
    // Only the directions in which the loop reads it are laid out.
    if (along ? !by_element : !varies(k, 0, split_)) p.reduced.count = 1;
    if (along ? !varies(k, split_, space_.rank) : !by_element) p.kept.count = 1;
    if (p.reduced.count > 1) p.buffer.col_step = along ? bytes : bytes * p.kept.count;
    if (p.kept.count > 1) p.buffer.row_step = along ? bytes * p.reduced.count : bytes;
    return p.buffer;
  }

  // The reduced positions of one `run_loop`, dealt round-robin to `lanes` sets of accumulators.
  struct Slice {
    Range reduced;
    int lanes = 1;
    bool continues = false;
    i64 prefetch_rows = 0;
  };

  // Runs one loop on a tile. Its accumulators go to `accs`, one lane's after another.
  int run_loop(const Kernel& loop, const u8* operands, bool along, Cursor& c, const Slice& slice,
               AccSet accs) const {
    char* data[kMaxOperands];
    i64 row_strides[kMaxOperands];
    ArrayTile pending[kMaxOperands];
    int pending_count = 0;
    const Range reduced = slice.reduced;
    u64 stored_at = 0;  // the addresses and strides of the output arrays, for their alignment
    for (int arg = 0; arg < loop.inputs + loop.outputs; arg++) {
      const int k = operands[arg], bytes = size(k);
      Grid grid;
      if (k >= arrays_ + kernel_.accumulators) {
        grid = along ? Grid{c.per_tile + offsets_[k], bytes, bytes * length_}
                     : Grid{c.per_tile + offsets_[k], bytes * width_, bytes};
        grid = grid.from(0, reduced.first);
      } else if (k >= arrays_) {
        grid = {at(arg < loop.inputs ? nth(c.per_tile, 0) : accs, k), 0, bytes};
      } else if (k >= first_sum_) {
        grid = Grid{c.sums + offsets_[k], bytes * sum_lanes_, along ? 0 : bytes}.from(
            0, reduced.first);
      } else if (along && plain_rows_ >> k & 1) {
        grid = Grid{space_.data[k], bytes, space_.strides[1][k]}.from(c.kept.first, reduced.first);
      } else {
        ArrayTile p{k, c.kept, reduced, {}};
        grid = resolve(p, loop.args[arg].access, along, c);
        if (p.buffer.data && arg >= loop.inputs) pending[pending_count++] = p;
        else if (p.buffer.data && c.buffered[k] != reduced.first) transfer(true, p, !along);
        if (p.buffer.data) c.buffered[k] = interleaved_ ? -1 : reduced.first;
      }
      data[arg] = grid.data;
      row_strides[arg] = along ? grid.row_step : grid.col_step;
      if (arg >= loop.inputs && k < first_sum_) stored_at |= u64(grid.data) | grid.row_step;
    }
    char* upcoming[kMaxOperands];
    const bool looks_ahead = along && slice.prefetch_rows;
    for (int k = 0; looks_ahead && k < arrays_; k++)
      upcoming[k] =
          space_.data[k] + locate(k, split_, space_.rank, c.kept).first + reduced.first * size(k) +
          (prefetches_blocks() ? block_ * size(k) : rows_ahead_ * space_.strides[split_][k]);
    Tile tile{.rows = along ? c.kept.count : reduced.count,
              .cols = along ? reduced.count : c.kept.count,
              .data = data,
              .row_strides = row_strides,
              .nontemporal = streams_ && along && !pending_count && stored_at % 64 == 0,
              .first = reduced.first,
              .continues = slice.continues,
              .prefetches = prefetch_pays(),
              .prefetch_rows = slice.prefetch_rows,
              .upcoming = looks_ahead ? upcoming : nullptr};
    if (int status = slice.lanes == 1
                         ? loop.loop(&tile)
                         : run_interleaved(loop, operands, c, tile, data, row_strides, slice.lanes))
      return status;
    for (int i = 0; i < pending_count; i++) transfer(false, pending[i], !along);
    return 0;
  }

  // Takes `lanes` short rows as one. What does not vary from row to row is repeated to match.
  int run_interleaved(const Kernel& loop, const u8* operands, const Cursor& c, Tile tile,
                      char** data, i64* row_strides, int lanes) const {
    for (int arg = 0; arg < loop.inputs + loop.outputs; arg++) {
      const int k = operands[arg], bytes = size(k);
      const bool repeats = k < arrays_ ? !is_swept(k) : k < arrays_ + kernel_.accumulators;
      row_strides[arg] *= lanes;
      if (arg < loop.inputs && loop.args[arg].access == kElement && repeats) {
        char* repeated = c.per_thread + repeated_ + k * repeated_bytes_;
        copy_grid(bytes, {repeated, bytes, tile.cols * bytes}, {data[arg], bytes, 0}, lanes,
                  tile.cols);
        data[arg] = repeated;
      }
    }
    tile.rows /= lanes;
    tile.cols *= lanes;
    return loop.loop(&tile);
  }

  // into = left op right, for `rows` runs of `count` positions that start `gap` apart.
  void combine(int s, AccSet into, AccSet left, AccSet right, i64 count, i64 rows = 1,
               i64 gap = 0) const {
    const Sweep& sweep = kernel_.sweeps[s];
    char* data[3 * kMaxOperands];
    i64 row_strides[3 * kMaxOperands];
    const AccSet sets[] = {left, right, into};
    for (int i = 0; i < 3 * sweep.folds; i++) {
      const int k = acc_operand(s, i % sweep.folds);
      data[i] = at(sets[i / sweep.folds], k);
      row_strides[i] = gap * size(k);
    }
    Tile tile{rows, count, data, row_strides};
    if (sweep.folds) sweep.combine.loop(&tile);
  }

  int acc_operand(int s, int i) const {
    const Sweep& sweep = kernel_.sweeps[s];
    return sweep.operands[loop(s).inputs + loop(s).outputs - sweep.folds + i];
  }

  // Reduces a block with the loop across.
  int across(int s, Cursor& c, Range block, AccSet into) const {
    const Sweep& sweep = kernel_.sweeps[s];
    auto run = [&](const Slice& slice, AccSet accs) {
      return run_loop(sweep.across, sweep.operands, false, c, slice, accs);
    };
    if (!interleaved_) return run({block, 1, false, rows_ahead_}, into);
    constexpr int lanes = kInterleavedRows;
    const i64 width = c.kept.count, span = block.count / lanes * lanes;
    const int tail = block.count - span;
    const AccSet accs{c.per_thread + lane_accs_, lane_room_};
    if (int status = run({{block.first, span}, lanes}, accs)) return status;
    if (int status = tail ? run({{block.first + span, tail}, tail, true}, accs) : 0) return status;
    for (int gap = 1; gap < lanes; gap *= 2)
      combine(s, 2 * gap == lanes ? into : accs, accs, accs.from(gap * width), width,
              lanes / (2 * gap), 2 * gap * width);
    return 0;
  }

  u64 extreme(AccSet set) const {
    u64 bits = 0;
    __builtin_memcpy(&bits, at(set, acc_operand(0, 0)), size(acc_operand(0, 0)));
    return bits;
  }

  // For argmax: whether a block may hold the row's extreme. Equal zeros or NaNs may differ in bits.
  bool may_hold_extreme(const Cursor& c, i64 block) const {
    const u64 whole = extreme(nth(c.per_tile, 0)), exponent = whole & kernel_.exponent;
    return ((u64*)(c.per_tile + extremes_))[block] == whole ||
           (kernel_.exponent && (exponent == 0 || exponent == kernel_.exponent));
  }

  // Sweeps blocks [begin, end) pairwise. `tree` has a set of accumulators for each level.
  int sweep(int s, Cursor& c, i64 begin, i64 end, AccSet into, char* tree) const {
    i64* const found = extremes_ && s == 1 ? (i64*)at(into, acc_operand(1, 0)) : nullptr;
    if (end - begin == 1) {
      if (host_->is_stopped()) return kStopped;
      const Range block{begin * block_, min(block_, length_ - begin * block_)};
      if (!along_) return across(s, c, block, into);
      if (found && !may_hold_extreme(c, begin)) return *found = length_, 0;
      const int status = run_loop(loop(s), kernel_.sweeps[s].operands, true, c,
                                  {.reduced = block, .prefetch_rows = rows_ahead_}, into);
      if (extremes_ && s == 0) ((u64*)(c.per_tile + extremes_))[begin] = extreme(into);
      return status;
    }
    const i64 half = middle(begin, end);
    if (int status = sweep(s, c, begin, half, into, tree)) return status;
    if (found && *found < length_) return 0;
    if (kernel_.scans) return sweep(s, c, half, end, into, tree);
    if (int status = sweep(s, c, half, end, nth(tree, 0), nth(tree, 1).data)) return status;
    combine(s, into, into, nth(tree, 0), c.kept.count);
    return 0;
  }

  int run_kept_pass(const KeptPass& pass, Cursor& c) const {
    if (!pass.kernel.loop) return 0;
    auto invalidate_buffers = [&] {  // a sweep lays them out in another way
      for (int arg = 0; arg < pass.kernel.inputs; arg++)
        if (pass.operands[arg] < arrays_) c.buffered[pass.operands[arg]] = -1;
    };
    invalidate_buffers();
    int status = run_loop(pass.kernel, pass.operands, false, c, {{0, 1}}, nth(c.per_tile, 0));
    invalidate_buffers();
    return status;
  }

  // Runs before sweep `s`, or after the last. A nested tile first gets the earlier sweeps' totals.
  void prepare(int s, Cursor& c) const {
    for (int earlier = 0; nested_ && earlier < s; earlier++) {
      run_kept_pass(kernel_.sweeps[earlier].prepare, c);
      for (int f = 0; f < kernel_.sweeps[earlier].folds; f++) {
        const int k = acc_operand(earlier, f);
        copy_grid(size(k), {at(nth(c.per_tile, 0), k), size(k), 0}, {at(partials(), k), 0, 0}, 1,
                  c.kept.count);
      }
    }
    if (s < kernel_.sweep_count) run_kept_pass(kernel_.sweeps[s].prepare, c);
  }

  int finish(Cursor& c) const {
    if (!nested_) return run_kept_pass(kernel_.finish, c);
    for (i64 i = 0; i < c.kept.count;) {
      const Range run = locate(arrays_, split_, space_.rank, {c.kept.first + i, c.kept.count - i});
      const i64 first = space_.data[arrays_] - (char*)&space_ + run.first;
      for (int f = 0; f < kernel_.sweeps[first_sweep_].folds; f++) {
        const int k = acc_operand(first_sweep_, f);
        copy_grid(size(k),
                  {at(partials().from(first), k), space_.strides[split_][arrays_] * size(k), 0},
                  {at(nth(c.per_tile, 0).from(i), k), size(k), 0}, 1, run.count);
      }
      i += run.count;
    }
    return 0;
  }

  __attribute__((noinline)) int run_tiles(i64 begin, i64 end, int thread, char* sums) const {
    for (i64 tile = begin; tile < end; tile++) {
      Cursor c = cursor(tile, thread);
      c.sums = sums;
      for (int s = first_sweep_; s < end_sweep_; s++) {
        prepare(s, c);
        if (int status = sweep(s, c, 0, blocks_, nth(c.per_tile, 0), c.per_thread + tree_))
          return status;
      }
      if (int status = finish(c)) return status;
    }
    return 0;
  }

  static int whole_tiles(const void* context, i64 begin, i64 end, int thread) {
    const Reduce& self = *(const Reduce*)context;
    return self.run_tiles(begin, end, thread, nullptr);
  }

  // With too few tiles to share out, threads take chunks of them. Each is a subtree of the blocks.
  static int some_chunks(const void* context, i64 begin, i64 end, int thread) {
    const Reduce& self = *(const Reduce*)context;
    for (i64 item = begin; item < end; item++) {
      Cursor c = self.cursor(item % self.tiles_, thread);
      const i64 chunk = item / self.tiles_, first = chunk * self.chunk_blocks_;
      if (int status =
              self.sweep(self.first_sweep_, c, first, min(first + self.chunk_blocks_, self.blocks_),
                         self.nth(c.per_tile, chunk), c.per_thread + self.tree_))
        return status;
    }
    return 0;
  }

  int run_sweeps(int first, int end) {
    const f64 cost = cost_ / kernel_.sweep_count;
    first_sweep_ = first;
    end_sweep_ = end;
    if (chunks_ == 1) return host_->run(whole_tiles, this, tiles_, cost * (end - first), threads_);
    for (int s = first; s < end; first_sweep_ = ++s) {
      for (i64 tile = 0; tile < tiles_; tile++) {
        Cursor c = cursor(tile, 0);
        prepare(s, c);
      }
      if (int status = host_->run(some_chunks, this, tiles_ * chunks_, cost, threads_))
        return status;
      for (i64 tile = 0; tile < tiles_; tile++) {
        Cursor c = cursor(tile, 0);
        for (i64 gap = 1; gap < chunks_; gap *= 2)
          for (i64 i = 0; i + gap < chunks_; i += 2 * gap)
            combine(s, nth(c.per_tile, i), nth(c.per_tile, i), nth(c.per_tile, i + gap),
                    c.kept.count);
        if (int status = s + 1 == end ? finish(c) : 0) return status;
      }
    }
    return 0;
  }

  int run_nested() {
    const AccSet all = partials();
    for (int s = 0; s < kernel_.sweep_count; s++) {
      if (int status = run_sweeps(s, s + 1)) return status;
      for (i64 count = kept_; count > 1; count -= count / 2)
        combine(s, all, all, all.from(count - count / 2), count / 2);
    }
    Cursor c = cursor(0, 0);
    c.kept.count = 1;
    prepare(kernel_.sweep_count, c);
    return run_kept_pass(kernel_.finish, c);
  }

  int run_with_column_sums() {
    first_sweep_ = 0;
    end_sweep_ = kernel_.sweep_count;
    auto run = [&](i64 begin, i64 end, int thread, char* sums) {
      return run_tiles(begin, end, thread, sums);
    };
    return ColumnSums<decltype(run)>{*this, memory_, run}.run(*host_);
  }

  Host* host_;
  char* memory_;
  int first_sweep_, end_sweep_;
};

}  // namespace opsmith
