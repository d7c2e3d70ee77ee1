// Runs a reduction kernel: several sweeps over each tile of kept positions, while it is in cache.
//
// The reduced positions are cut into fixed blocks, whose results are combined in pairs. The cuts
// and the direction of the lanes depend on the shape alone, so no stride and no number of
// threads changes a bit of the result.
#pragma once
#include "space.h"

namespace opsmith {

class Reduce {
 public:
  // The first `reduced` dimensions are the reduced ones. `trailing` counts the kept positions
  // that lie inside the last reduced axis in C order.
  static int run(const Reduction& kernel, Space& space, int reduced, i64 trailing, Host& host) {
    if (space.count(reduced, space.rank) == 0) return 0;
    Reduce self(kernel, space, reduced, trailing, host);
    self.memory_ = host.scratch(host, self.shared_.bytes + self.threads_ * self.own_.bytes);
    if (!self.memory_) return kNoMemory;
    if (self.chunks_ == 1)
      return host.run(whole_tiles, &self, self.tiles_, self.cost_, self.threads_);
    for (i64 tile = 0; tile < self.tiles_; tile++)
      if (int status = self.run_split(tile, host)) return status;
    return 0;
  }

 private:
  static constexpr i64 kAlongBlock = 4096, kLongBlock = 16384, kAcrossBlock = 256,
                       kTileElements = 8192, kGroupedLength = 1024, kMaxChunks = 64;
  static constexpr int kMaxIndices = 256;

  // Consecutive positions in a flattened range of dimensions.
  struct Range {
    i64 first, count;
  };

  // One thread's view of one tile.
  struct Cursor {
    Range kept;
    char *own, *common;          // `common` holds the stashes and the finished results
    i64 buffered[kMaxOperands];  // the block that each array's buffer holds
  };

  Reduce(const Reduction& kernel, Space& space, int reduced, i64 trailing, Host& host)
      : kernel_(kernel), space_(space), host_(host) {
    split_ = space.merge(0, reduced);
    if (split_ == 0) space.insert_unit(split_++);
    if (space.merge(split_, space.rank) == split_) space.insert_unit(split_);
    length_ = space.count(0, split_);
    kept_ = space.count(split_, space.rank);
    along_ = !kernel.sweeps[0].across.loop ||
             (kernel.sweeps[0].along.loop && (kept_ == 1 || (trailing < 8 && length_ >= 16)));
    block_ = along_ ? (length_ > kLongBlock ? kLongBlock : kAlongBlock) : kAcrossBlock;
    blocks_ = max<i64>(1, ceil_div(length_, block_));
    cost_ = 0;
    for (int s = 0; s < kernel.sweep_count; s++)
      cost_ += element_cost(loop(s)) * kept_ * (length_ + 16);
    threads_ = host.threads_for(cost_);
    for (int k = 0; k < space.operands; k++)
      plain_rows_ |= u64(space.rank == 2 && length_ > 0 && space.strides[0][k] == size(k)) << k;
    plan_tiles();
    plan_memory();
  }

  const Kernel& loop(int sweep) const {
    return along_ ? kernel_.sweeps[sweep].along : kernel_.sweeps[sweep].across;
  }
  int size(int index) const { return kernel_.sizes[index]; }

  bool varies(int k, int begin, int end) const {
    for (int d = begin; d < end; d++)
      if (space_.strides[d][k] != 0) return true;
    return false;
  }

  void plan_tiles() {
    i64 depth = max<i64>(1, min(length_, block_));
    bool copies = false;
    for (int k = 0, d = along_ ? 0 : split_; k < space_.operands; k++)
      copies |= space_.shape[d] > 1 && space_.strides[d][k] != 0 && space_.strides[d][k] != size(k);
    const i64 unit = !along_ ? 16 : length_ <= kGroupedLength ? kRowGroup : 1;
    if (along_)
      width_ = max<i64>(copies ? 16 : unit,
                        min<i64>(256, kTileElements * (kernel_.sweep_count > 1 ? 1 : 4) /
                                          max<i64>(length_, 1) / unit * unit));
    else if (kernel_.sweep_count > 1)
      width_ = max<i64>(64, min<i64>(1024, kTileElements / max<i64>(length_, 1) / 64 * 64));
    else width_ = copies ? max<i64>(64, min<i64>(1024, kTileElements / depth / 64 * 64)) : 1024;
    // A tile that stays within the innermost kept dimension needs no copies.
    run_ = space_.shape[split_] >= (along_ ? 2 : 16) ? space_.shape[split_] : kept_;
    bool splits = blocks_ >= 2 * threads_ && !kernel_.scans;
    if (threads_ > 1 && !splits)
      width_ = min(width_, ceil_div(ceil_div(kept_, 2 * threads_), unit) * unit);
    width_ = min(width_, run_);
    tiles_ = kept_ / run_ * ceil_div(run_, width_);
    chunks_ = 1;
    if (threads_ > 1 && splits && tiles_ < 4 * threads_ && tiles_ % threads_ != 0) {
      for (chunk_blocks_ = 1; ceil_div(blocks_, chunk_blocks_) > kMaxChunks;) chunk_blocks_ *= 2;
      chunks_ = ceil_div(blocks_, chunk_blocks_);
    }
  }

  void plan_memory() {
    Parts results;
    int index = space_.operands;
    for (int i = 0; i < kernel_.results; i++, index++)
      offsets_[index] = results.add((width_ + kRowGroup) * size(index));
    set_bytes_ = results.bytes;
    // The first set of running results is the finished one. A split tile has one for each chunk.
    Parts& common = chunks_ > 1 ? shared_ : own_;
    common.add(chunks_ * set_bytes_);
    for (int i = 0; i < kernel_.stashes; i++, index++)
      offsets_[index] = common.add(width_ * length_ * size(index));
    int levels = 0;
    while (i64(1) << levels < blocks_) levels++;
    spare_ = own_.add(levels * set_bytes_);
    for (int k = 0; k < space_.operands; k++)
      offsets_[k] = own_.add(width_ * max<i64>(1, min(length_, block_)) * size(k));
  }

  Cursor cursor(i64 tile, int thread) const {
    Cursor c;
    i64 per_run = ceil_div(run_, width_), start = tile % per_run * width_;
    c.kept = {tile / per_run * run_ + start, min(width_, run_ - start)};
    c.own = memory_ + shared_.bytes + thread * own_.bytes;
    c.common = chunks_ > 1 ? memory_ : c.own;
    for (int k = 0; k < space_.operands; k++) c.buffered[k] = -1;
    return c;
  }

  // The byte offset of a flattened position, and how many from there on lie `strides[begin]` apart.
  Range locate(int k, int begin, int end, Range range) const {
    if (end - begin == 1) return {range.first * space_.strides[begin][k], range.count};
    if ((begin == 0 && length_ == 0) || !varies(k, begin, end)) return {0, range.count};
    i64 offset = 0, rest = range.first;
    for (int d = begin; d < end; rest /= space_.shape[d++])
      offset += rest % space_.shape[d] * space_.strides[d][k];
    return {offset, min(range.count, space_.shape[begin] - range.first % space_.shape[begin])};
  }

  // One array's part of a tile, with reduced positions as columns.
  struct Patch {
    int k;
    Range kept, reduced;
    Grid buffer;
  };

  void transfer(bool gather, const Patch& p, bool kept_is_inner) const {
    for (i64 i = 0; i < p.kept.count;) {
      Range rows = locate(p.k, split_, space_.rank, {p.kept.first + i, p.kept.count - i});
      for (i64 j = 0; j < p.reduced.count;) {
        Range cols = locate(p.k, 0, split_, {p.reduced.first + j, p.reduced.count - j});
        Grid outside{space_.data[p.k] + rows.first + cols.first, space_.strides[0][p.k],
                     space_.strides[split_][p.k]};
        Grid to = gather ? p.buffer.from(i, j) : outside,
             from = gather ? outside : p.buffer.from(i, j);
        if (kept_is_inner)
          copy_grid(size(p.k), to.transposed(), from.transposed(), cols.count, rows.count);
        else copy_grid(size(p.k), to, from, rows.count, cols.count);
        j += cols.count;
      }
      i += rows.count;
    }
  }

  // Where a loop finds an array's part of a tile. If that is a buffer, `p` then describes it.
  __attribute__((noinline)) Grid place(Patch& p, Access access, bool along, const Cursor& c) const {
    const int k = p.k, bytes = size(k);
    if (access == kScalar || (p.reduced.count == 0 && kernel_.swept >> k & 1))
      return {space_.data[k], 0, 0};
    Range rows = locate(k, split_, space_.rank, p.kept), cols = locate(k, 0, split_, p.reduced);
    Grid grid{space_.data[k] + rows.first + cols.first, space_.strides[0][k],
              space_.strides[split_][k]};
    bool by_element = access == kElement;
    bool adjacent = !by_element || (along ? grid.col_step == bytes || p.reduced.count <= 1
                                          : grid.row_step == bytes || p.kept.count == 1);
    if (adjacent && rows.count == p.kept.count && cols.count == p.reduced.count) return grid;
    p.buffer.data = c.own + offsets_[k];
    // Only the directions in which the loop reads it are laid out.
    if (along ? !by_element : !varies(k, 0, split_)) p.reduced.count = 1;
    if (along ? !varies(k, split_, space_.rank) : !by_element) p.kept.count = 1;
    if (p.reduced.count > 1) p.buffer.col_step = along ? bytes : bytes * p.kept.count;
    if (p.kept.count > 1) p.buffer.row_step = along ? bytes * p.reduced.count : bytes;
    return p.buffer;
  }

  // Runs one loop on a tile. `results` is where its running results go.
  int call(const Kernel& loop, const u8* operands, bool along, Cursor& c, Range reduced,
           char* results) const {
    char* data[kMaxOperands];
    i64 row_strides[kMaxOperands];
    Patch pending[kMaxOperands];
    int pending_count = 0;
    const int arrays = space_.operands, inputs = loop.inputs, slots = inputs + loop.outputs;
    for (int slot = 0; slot < slots; slot++) {
      const int k = operands[slot], bytes = size(k);
      Grid grid;
      if (k >= arrays + kernel_.results) {
        grid = along ? Grid{c.common + offsets_[k], bytes, bytes * length_}
                     : Grid{c.common + offsets_[k], bytes * width_, bytes};
        grid = grid.from(0, reduced.first);
      } else if (k >= arrays) {
        grid = {(slot < inputs ? c.common : results) + offsets_[k], 0, bytes};
      } else if (along && plain_rows_ >> k & 1) {
        grid = Grid{space_.data[k], bytes, space_.strides[1][k]}.from(c.kept.first, reduced.first);
      } else {
        Patch p{k, c.kept, reduced, {}};
        grid = place(p, loop.slots[slot].access, along, c);
        if (p.buffer.data && slot >= inputs) pending[pending_count++] = p;
        else if (p.buffer.data && c.buffered[k] != reduced.first) transfer(true, p, !along);
        if (p.buffer.data) c.buffered[k] = reduced.first;
      }
      data[slot] = grid.data;
      row_strides[slot] = along ? grid.row_step : grid.col_step;
    }
    Tile tile{along ? c.kept.count : reduced.count,
              along ? reduced.count : c.kept.count,
              data,
              row_strides,
              false,
              reduced.first};
    if (int status = loop.loop(&tile)) return status;
    for (int i = 0; i < pending_count; i++) transfer(false, pending[i], !along);
    return 0;
  }

  void combine(int s, const Cursor& c, char* into, char* other) const {
    const Sweep& sweep = kernel_.sweeps[s];
    const u8* folds = sweep.operands + loop(s).inputs + loop(s).outputs - sweep.folds;
    char* data[3 * kMaxOperands];
    static const i64 no_strides[3 * kMaxOperands] = {};
    for (int i = 0; i < sweep.folds; i++) {
      data[i] = data[2 * sweep.folds + i] = into + offsets_[folds[i]];
      data[sweep.folds + i] = other + offsets_[folds[i]];
    }
    Tile tile{1, c.kept.count, data, no_strides, false};
    if (sweep.folds) sweep.combine.loop(&tile);
  }

  static i64 middle(i64 begin, i64 end) {
    return begin + (i64(1) << (63 - __builtin_clzll(end - begin - 1)));
  }

  // Sweeps blocks [begin, end). `spare` has room for a set of results at each level of the tree.
  int sweep(int s, Cursor& c, i64 begin, i64 end, char* into, char* spare) const {
    if (end - begin == 1) {
      if (host_.is_stopped()) return kStopped;
      Range reduced{begin * block_, min(block_, length_ - begin * block_)};
      return call(loop(s), kernel_.sweeps[s].operands, along_, c, reduced, into);
    }
    i64 half = middle(begin, end);
    if (int status = sweep(s, c, begin, half, into, spare)) return status;
    if (kernel_.scans) return sweep(s, c, half, end, into, spare);
    if (int status = sweep(s, c, half, end, spare, spare + set_bytes_)) return status;
    combine(s, c, into, spare);
    return 0;
  }

  int over_kept(const KeptPass& pass, Cursor& c) const {
    if (!pass.kernel.loop) return 0;
    auto forget_buffers = [&] {  // a sweep lays them out in another way
      for (int slot = 0; slot < pass.kernel.inputs; slot++)
        if (pass.operands[slot] < space_.operands) c.buffered[pass.operands[slot]] = -1;
    };
    forget_buffers();
    int status = call(pass.kernel, pass.operands, false, c, {0, 1}, c.common);
    forget_buffers();
    return status;
  }

  static int whole_tiles(const void* context, i64 begin, i64 end, int thread) {
    const Reduce& self = *(const Reduce*)context;
    for (i64 tile = begin; tile < end; tile++) {
      Cursor c = self.cursor(tile, thread);
      for (int s = 0; s < self.kernel_.sweep_count; s++) {
        self.over_kept(self.kernel_.sweeps[s].prepare, c);
        if (int status = self.sweep(s, c, 0, self.blocks_, c.common, c.own + self.spare_))
          return status;
      }
      if (int status = self.over_kept(self.kernel_.finish, c)) return status;
    }
    return 0;
  }

  // With too few tiles to share out, threads take chunks of one. Each is a subtree of the blocks.
  static int some_chunks(const void* context, i64 begin, i64 end, int thread) {
    const Reduce& self = *(const Reduce*)context;
    Cursor c = self.cursor(self.split_tile_, thread);
    for (i64 chunk = begin; chunk < end; chunk++) {
      i64 first = chunk * self.chunk_blocks_, last = min(first + self.chunk_blocks_, self.blocks_);
      if (int status = self.sweep(self.split_sweep_, c, first, last,
                                  c.common + chunk * self.set_bytes_, c.own + self.spare_))
        return status;
    }
    return 0;
  }

  int run_split(i64 tile, Host& host) {
    Cursor c = cursor(split_tile_ = tile, 0);
    for (split_sweep_ = 0; split_sweep_ < kernel_.sweep_count; split_sweep_++) {
      over_kept(kernel_.sweeps[split_sweep_].prepare, c);
      if (int status =
              host.run(some_chunks, this, chunks_, cost_ / tiles_ / kernel_.sweep_count, threads_))
        return status;
      for (i64 gap = 1; gap < chunks_; gap *= 2)
        for (i64 i = 0; i + gap < chunks_; i += 2 * gap)
          combine(split_sweep_, c, c.common + i * set_bytes_, c.common + (i + gap) * set_bytes_);
    }
    return over_kept(kernel_.finish, c);
  }

  const Reduction& kernel_;
  Space& space_;
  Host& host_;
  int split_, threads_, split_sweep_;
  bool along_;
  u64 plain_rows_ = 0;  // a bit for each array that is one matrix of contiguous rows
  f64 cost_;
  i64 length_, block_, blocks_, chunks_, chunk_blocks_;  // of the reduced positions
  i64 kept_, run_, width_, tiles_, split_tile_;          // of the kept ones
  Parts shared_, own_;
  i64 set_bytes_, spare_, offsets_[kMaxIndices];
  char* memory_;
};

}  // namespace opsmith
