// The elementwise driver. A kernel sees only contiguous rows, so an operand of any other layout
// goes through a buffer that stays in cache, and memory use does not grow with the arrays.
//
//   sort the dimensions into the first output's order, and merge those that can be
//   for each tile, in parallel
//     gather the strided inputs, run the kernel's loop, scatter the strided outputs
#pragma once
#include "space.h"

namespace opsmith {

class Map {
 public:
  // Simplifies `space` in place. Returns the kernel's status.
  static int run(const Kernel& given, Space& space, Host& host) {
    i64 count = space.count(0, space.rank);
    if (count == 0) return 0;
    // One short row needs no plan.
    if (space.rank == 1 && count <= kLongRow && count * given.cost < 4000 * given.lanes &&
        is_plain(given, space)) {
      static constexpr i64 kNoStrides[kMaxOperands] = {};
      const Tile tile{1, count, space.data, kNoStrides, false};
      return given.loop(&tile);
    }
    for (int d = 0; d < space.rank; d++)
      if (space.strides[d][given.inputs] < 0) space.reverse(d);
    if (!has_row_operands(given)) space.sort(0, space.rank, given.inputs);
    space.merge(0, space.rank);
    while (space.rank < 2) space.insert_unit(space.rank);
    const Kernel& kernel = given.by_rows && suits(*given.by_rows, space) ? *given.by_rows : given;

    f64 cost = element_cost(kernel) * count;
    int threads = host.threads_for(cost);
    if (threads == 1 && is_one_tile(kernel, space) && is_plain(kernel, space)) {
      Tile tile{.rows = space.shape[1],
                .cols = space.shape[0],
                .data = space.data,
                .row_strides = space.strides[1]};
      tile.prefetches = prefetch_pays();
      if (count < kNonTemporalBytes / 16 && cost < Host::kLongCost) return kernel.loop(&tile);
    }
    Map map(kernel, space, host, threads);
    return host.run(work, &map, map.tile_count(), cost, threads);
  }

 private:
  static constexpr i64 kBufferBytes = 68 << 10;
  static constexpr i64 kShortRow = 16, kLongRow = 256;

  static bool is_adjacent(const Kernel& kernel, const Space& space, int k) {
    return kernel.args[k].access != kElement || space.strides[0][k] == kernel.args[k].size ||
           space.shape[0] == 1;
  }

  // The caller ensures that kRow operands do not vary along the innermost dimension.
  static bool has_row_operands(const Kernel& kernel) {
    for (int k = 0; k < kernel.inputs; k++)
      if (kernel.args[k].access == kRow) return true;
    return false;
  }

  // One row, or rows that cannot be flattened since the output has gaps between them.
  static bool is_one_tile(const Kernel& kernel, const Space& space) {
    const i64 cols = space.shape[0], row_bytes = cols * kernel.args[kernel.inputs].size;
    return space.shape[1] == 1 ||
           (space.rank == 2 && cols >= kShortRow && space.strides[1][kernel.inputs] > row_bytes);
  }

  static bool suits(const Kernel& by_rows, const Space& space) {
    for (int k = 0; k < by_rows.inputs; k++)
      if (by_rows.args[k].access == kRow && space.strides[0][k]) return false;
    return space.shape[0] >= Kernel::kLongRow;
  }

  static bool is_plain(const Kernel& kernel, const Space& space) {
    for (int k = 0; k < space.operands; k++)
      if (!is_adjacent(kernel, space, k)) return false;
    return true;
  }

  Map(const Kernel& kernel, Space& space, Host& host, int threads)
      : kernel_(kernel), space_(space), host_(host) {
    bool transposes = order_for_transpose();
    flat_ = !(transposes && space.shape[0] >= 8) && should_flatten();
    if (flat_) plan_flat();
    else plan_rows(transposes, threads);
    nontemporal_ = is_large() && !transposes;
    for (int k = kernel.inputs; k < space.operands; k++) {
      nontemporal_ &= !buffered_[k];
      for (int input = 0; input < kernel.inputs; input++)
        nontemporal_ &= space.data[input] != space.data[k];
    }
  }

  int size(int k) const { return kernel_.args[k].size; }

  bool is_large() const {
    i64 bytes[2] = {};  // read and written
    for (int k = 0; k < space_.operands; k++) {
      i64 own = size(k);
      for (int d = 0; d < space_.rank; d++) own *= space_.strides[d][k] ? space_.shape[d] : 1;
      bytes[k >= kernel_.inputs] += own;
    }
    return bypasses_caches(bytes[1], bytes[0]);
  }

  // The element sizes, added up, of the operands that are contiguous along dimension `d`, or are
  // interleaved with a few others there.
  int bytes_along(int d) const {
    int bytes = 0;
    for (int k = 0; k < space_.operands; k++)
      bytes += space_.strides[d][k] > 0 && space_.strides[d][k] <= 4 * size(k) ? size(k) : 0;
    return bytes;
  }

  // If an operand is contiguous along an outer dimension, makes that the tile's rows, for a blocked
  // transpose. It becomes the columns if that leaves less to transpose, or makes short rows long.
  bool order_for_transpose() {
    for (int k = 0; k < space_.operands; k++)
      for (int d = 1; d < space_.rank; d++) {
        if (space_.distance(0, k) <= size(k) || space_.strides[d][k] != size(k)) continue;
        const i64 cols = space_.shape[0], rows = space_.shape[d];
        const bool interchanges =
            !has_row_operands(kernel_) && rows >= kShortRow &&
            (cols < kShortRow ? cols >= 4 || d > 1 : bytes_along(d) > bytes_along(0));
        if (!interchanges && min(cols, rows) < 4) continue;
        space_.move(d, !interchanges);
        // Under 4 rows would make tiny tiles. One loop out, their cache lines are still reused.
        if (interchanges && cols < 4 && space_.rank > 2 && space_.shape[2] > cols)
          space_.swap(1, 2);
        interchanged_ = interchanges;
        return true;
      }
    return false;
  }

  bool is_dense(int k, int dims) const {
    for (int d = 0; d < dims; d++)
      if (space_.shape[d] > 1 && space_.strides[d][k] != size(k) * space_.count(0, d)) return false;
    return true;
  }

  // Whether to flatten short rows into one long row. That is free for a dense operand, and a row
  // that repeats (a scale for each of R, G and B) is expanded once.
  bool should_flatten() const {
    i64 cols = space_.shape[0];
    if (space_.shape[1] == 1 || cols >= kLongRow || cols * 16 * space_.operands > kBufferBytes / 2)
      return false;
    if (has_row_operands(kernel_)) return false;
    if (cols < kShortRow || (space_.rank > 2 && space_.count(0, 2) < kLongRow / 2)) return true;
    // Non-temporal stores need whole cache lines.
    const int out = kernel_.inputs;
    if (is_dense(out, 2) && cols * size(out) % 64 && is_large()) return true;
    for (int k = 0; k < space_.operands; k++)
      if (space_.strides[1][k] != 0 && !is_dense(k, 2)) return false;
    return cols % kernel_.lanes != 0 || cols < 4 * kernel_.lanes;
  }

  // How many elements of each buffered operand fit.
  i64 capacity() const {
    i64 bytes = 0;
    for (int k = 0; k < space_.operands; k++) bytes += buffered_[k] ? size(k) : 0;
    return bytes ? (kBufferBytes - 64 * space_.operands) / bytes : kBufferBytes;
  }

  void plan_flat() {
    for (dims_ = 2;; dims_++) {
      for (int k = 0; k < space_.operands; k++)
        buffered_[k] = kernel_.args[k].access == kElement && !is_dense(k, dims_);
      if (dims_ == space_.rank || space_.count(0, dims_) * 32 * space_.operands > kBufferBytes / 2)
        break;
    }
    for (int d = 0; d < dims_; d++) box_[d] = space_.shape[d];
    i64 fit = min<i64>(capacity(), 2048) / space_.count(0, dims_ - 1);
    box_[dims_ - 1] = min(box_[dims_ - 1], fit > 16 ? fit / 16 * 16 : max<i64>(fit, 1));
  }

  void plan_rows(bool transposes, int threads) {
    dims_ = 2;
    bool buffers = false;
    for (int k = 0; k < space_.operands; k++)
      buffers |= buffered_[k] = !is_adjacent(kernel_, space_, k);
    i64 room = min<i64>(capacity(), transposes ? 16384 : 2048);
    const i64 share = space_.count(0, space_.rank) / (threads > 1 ? 16 * threads : 1);
    if (!buffers)
      room = max<i64>(256, min<i64>(share, 4 * Host::kLongCost / element_cost(kernel_)));
    i64 widest = transposes ? room / min<i64>(space_.shape[1], room < 1024     ? 4
                                                               : interchanged_ ? 128
                                                                               : 32)
                            : room;
    box_[0] = space_.shape[0] <= widest ? space_.shape[0] : widest > 64 ? widest / 64 * 64 : widest;
    box_[1] = min(space_.shape[1], room / box_[0]);
    if (box_[1] > 16 && box_[1] < space_.shape[1]) box_[1] = box_[1] / 16 * 16;
  }

  // How many outputs from `k` on alternate in memory, as the pieces of a stack on the last axis do.
  // One pass stores them all.
  int interleaved_outputs(int k) const {
    auto is_next = [&](int other) {
      bool same = size(other) == size(k) && buffered_[other] &&
                  space_.data[other] == space_.data[k] + (other - k) * size(k);
      for (int d = 0; d < space_.rank; d++)
        same &= space_.strides[d][other] == space_.strides[d][k];
      return same;
    };
    int count = 1;
    while (k + count < space_.operands && is_next(k + count)) count++;
    return count;
  }

  i64 steps(int d) const {
    return d < dims_ ? ceil_div(space_.shape[d], box_[d]) : space_.shape[d];
  }

  i64 tile_count() const {
    i64 count = 1;
    for (int d = 0; d < space_.rank; d++) count *= steps(d);
    return count;
  }

  static int work(const void* self, i64 begin, i64 end, int) {
    return ((const Map*)self)->run_tiles(begin, end);
  }

  int run_tiles(i64 begin, i64 end) const {
    alignas(64) char storage[kBufferBytes];
    char *buffers[kMaxOperands], *held[kMaxOperands], *memory[kMaxOperands], *data[kMaxOperands];
    i64 index[kMaxRank], extents[kMaxRank], row_strides[kMaxOperands], volume = 1, held_count = 0;
    const int operands = space_.operands;
    for (int d = 0; d < dims_; d++) volume *= box_[d];
    char* unused = storage;
    for (int k = 0; k < operands; k++) {
      buffers[k] = unused;
      held[k] = nullptr;
      if (buffered_[k]) unused += aligned(volume * size(k));
    }
    for (i64 d = 0, rest = begin; d < space_.rank; rest /= steps(d++))
      index[d] = rest % steps(d) * (d < dims_ ? box_[d] : 1);

    for (i64 item = begin; item < end; item++) {
      if (host_.is_stopped()) return kStopped;
      i64 count = 1;
      for (int d = 0; d < dims_; d++)
        count *= extents[d] = min(box_[d], space_.shape[d] - index[d]);
      Tile tile{.rows = flat_ ? 1 : extents[1],
                .cols = flat_ ? count : extents[0],
                .data = data,
                .row_strides = row_strides,
                .nontemporal = nontemporal_};
      tile.prefetches = prefetch_pays();
      bool same_box = count == held_count && count == volume;
      held_count = count;
      for (int k = 0; k < operands; k++) {
        memory[k] = space_.data[k];
        for (int d = 0; d < space_.rank; d++) memory[k] += index[d] * space_.strides[d][k];
        data[k] = buffered_[k] ? buffers[k] : memory[k];
        row_strides[k] = buffered_[k] ? extents[0] * size(k) : space_.strides[1][k];
        if (k >= kernel_.inputs) {
          tile.nontemporal &= ((u64)data[k] | (tile.rows > 1 ? row_strides[k] : 0)) % 64 == 0;
        } else if (buffered_[k] && !(same_box && held[k] == memory[k])) {
          space_.transfer(true, k, size(k), held[k] = memory[k], buffers[k], extents, dims_);
        }
      }
      if (int status = kernel_.loop(&tile)) return status;
      for (int k = kernel_.inputs, planes; k < operands; k += planes) {
        planes = buffered_[k] ? interleaved_outputs(k) : 1;
        if (buffered_[k])
          space_.transfer(false, k, size(k), memory[k], buffers[k], extents, dims_,
                          {planes, size(k), aligned(volume * size(k))});
      }
      for (int d = 0; d < space_.rank && (index[d] += d < dims_ ? box_[d] : 1) >= space_.shape[d];
           d++)
        index[d] = 0;
    }
    return 0;
  }

  const Kernel& kernel_;
  Space& space_;
  Host& host_;
  int dims_;           // a tile is a box in this many inner dimensions
  i64 box_[kMaxRank];  // of these extents
  bool flat_;          // the kernel sees the box as one row
  bool nontemporal_, interchanged_ = false;
  bool buffered_[kMaxOperands];
};

}  // namespace opsmith
