// Runs an elementwise kernel over any layout, by cutting the space into tiles.
//
// A kernel sees only contiguous rows. An operand that is laid out otherwise goes through a
// buffer that stays in cache, so memory use does not grow with the arrays.
#pragma once
#include "space.h"

namespace opsmith {

class Map {
 public:
  // Simplifies `space` in place. Returns the kernel's status.
  static int run(const Kernel& kernel, Space& space, Host& host) {
    i64 count = space.count(0, space.rank);
    if (count == 0) return 0;
    for (int d = 0; d < space.rank; d++)
      if (space.strides[d][kernel.inputs] < 0) space.reverse(d);
    if (!has_row_operands(kernel)) space.sort(0, space.rank, kernel.inputs);
    space.merge(0, space.rank);
    while (space.rank < 2) space.insert_unit(space.rank);

    f64 cost = element_cost(kernel) * count;
    int threads = host.threads_for(cost);
    if (threads == 1 && space.shape[1] == 1 && is_plain(kernel, space)) {
      Tile tile{1, count, space.data, space.strides[1], false};
      tile.fetches = fetching_pays();
      if (count < kStreamBytes / 16 && cost < Host::kLongCost) return kernel.loop(&tile);
    }
    Map map(kernel, space, host, threads);
    return host.run(work, &map, map.tile_count(), cost, threads);
  }

 private:
  static constexpr i64 kBufferBytes = 68 << 10;
  static constexpr i64 kStreamBytes = 24 << 20;  // outputs this large would only evict the inputs
  static constexpr i64 kShortRow = 16, kLongRow = 256;

  static bool is_adjacent(const Kernel& kernel, const Space& space, int k) {
    return kernel.slots[k].access != kElement || space.strides[0][k] == kernel.slots[k].size ||
           space.shape[0] == 1;
  }

  // The caller has seen to it that these do not vary along the innermost dimension.
  static bool has_row_operands(const Kernel& kernel) {
    for (int k = 0; k < kernel.inputs; k++)
      if (kernel.slots[k].access == kRow) return true;
    return false;
  }

  static bool is_plain(const Kernel& kernel, const Space& space) {
    for (int k = 0; k < space.operands; k++)
      if (!is_adjacent(kernel, space, k)) return false;
    return true;
  }

  Map(const Kernel& kernel, Space& space, Host& host, int threads)
      : kernel_(kernel), space_(space), host_(host) {
    bool crossed = face_transposed_operand();
    flat_ = !(crossed && space.shape[0] >= 8) && should_flatten();
    if (flat_) plan_flat();
    else plan_rows(crossed, threads);
    i64 written = 0;
    for (int k = kernel.inputs; k < space.operands; k++)
      written += size(k) * space.count(0, space.rank);
    stream_ = written >= kStreamBytes && !crossed;
    for (int k = kernel.inputs; k < space.operands; k++) {
      stream_ &= !buffered_[k];
      for (int input = 0; input < kernel.inputs; input++)
        stream_ &= space.data[input] != space.data[k];
    }
  }

  int size(int k) const { return kernel_.slots[k].size; }

  // The bytes of an element in the operands that run along a dimension.
  int bytes_along(int d) const {
    int bytes = 0;
    for (int k = 0; k < space_.operands; k++)
      bytes += space_.strides[d][k] == size(k) ? size(k) : 0;
    return bytes;
  }

  // If operands run along an outer dimension, makes that the rows, to be read in squares. It
  // becomes the columns if that leaves less to transpose, or makes short rows long.
  bool face_transposed_operand() {
    for (int k = 0; k < space_.operands; k++)
      for (int d = 1; d < space_.rank; d++) {
        if (space_.distance(0, k) <= size(k) || space_.strides[d][k] != size(k)) continue;
        const i64 cols = space_.shape[0], rows = space_.shape[d];
        const bool turns =
            !has_row_operands(kernel_) && rows >= kShortRow &&
            (cols < kShortRow ? cols >= 4 || d > 1 : bytes_along(d) > bytes_along(0));
        if (!turns && min(cols, rows) < 4) continue;
        space_.move(d, !turns);
        // So few rows would make tiny tiles. They come next, while their lines are still in cache.
        if (turns && cols < 4 && space_.rank > 2 && space_.shape[2] > cols) space_.swap(1, 2);
        turned_ = turns;
        return true;
      }
    return false;
  }

  bool is_dense(int k, int dims) const {
    for (int d = 0; d < dims; d++)
      if (space_.shape[d] > 1 && space_.strides[d][k] != size(k) * space_.count(0, d)) return false;
    return true;
  }

  // Short rows are joined into one long row. That is free for a dense operand, and a row that
  // repeats (a scale for each of R, G and B) is expanded once.
  bool should_flatten() const {
    i64 cols = space_.shape[0];
    if (space_.shape[1] == 1 || cols >= kLongRow || cols * 16 * space_.operands > kBufferBytes / 2)
      return false;
    if (has_row_operands(kernel_)) return false;
    if (cols < kShortRow) return true;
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
        buffered_[k] = kernel_.slots[k].access == kElement && !is_dense(k, dims_);
      if (dims_ == space_.rank || space_.count(0, dims_) * 32 * space_.operands > kBufferBytes / 2)
        break;
    }
    for (int d = 0; d < dims_; d++) box_[d] = space_.shape[d];
    i64 fit = min<i64>(capacity(), 2048) / space_.count(0, dims_ - 1);
    box_[dims_ - 1] = min(box_[dims_ - 1], fit > 16 ? fit / 16 * 16 : max<i64>(fit, 1));
  }

  void plan_rows(bool crossed, int threads) {
    dims_ = 2;
    bool buffers = false;
    for (int k = 0; k < space_.operands; k++)
      buffers |= buffered_[k] = !is_adjacent(kernel_, space_, k);
    i64 room = min<i64>(capacity(), crossed ? 16384 : 2048);
    const i64 share = space_.count(0, space_.rank) / (threads > 1 ? 16 * threads : 1);
    if (!buffers)
      room = max<i64>(256, min<i64>(share, 4 * Host::kLongCost / element_cost(kernel_)));
    i64 widest = crossed ? room / min<i64>(space_.shape[1], room < 1024 ? 4
                                                            : turned_   ? 128
                                                                        : 32)
                         : room;
    box_[0] = space_.shape[0] <= widest ? space_.shape[0] : widest > 64 ? widest / 64 * 64 : widest;
    box_[1] = min(space_.shape[1], room / box_[0]);
    if (box_[1] > 16 && box_[1] < space_.shape[1]) box_[1] = box_[1] / 16 * 16;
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
      if (buffered_[k]) unused += ceil_div(volume * size(k), 64) * 64;
    }
    for (i64 d = 0, rest = begin; d < space_.rank; rest /= steps(d++))
      index[d] = rest % steps(d) * (d < dims_ ? box_[d] : 1);

    for (i64 item = begin; item < end; item++) {
      if (host_.is_stopped()) return kStopped;
      i64 count = 1;
      for (int d = 0; d < dims_; d++)
        count *= extents[d] = min(box_[d], space_.shape[d] - index[d]);
      Tile tile{flat_ ? 1 : extents[1], flat_ ? count : extents[0], data, row_strides, stream_};
      tile.fetches = fetching_pays();
      bool same_box = count == held_count && count == volume;
      held_count = count;
      for (int k = 0; k < operands; k++) {
        memory[k] = space_.data[k];
        for (int d = 0; d < space_.rank; d++) memory[k] += index[d] * space_.strides[d][k];
        data[k] = buffered_[k] ? buffers[k] : memory[k];
        row_strides[k] = buffered_[k] ? extents[0] * size(k) : space_.strides[1][k];
        if (k >= kernel_.inputs) {
          tile.stream &= ((u64)data[k] | (tile.rows > 1 ? row_strides[k] : 0)) % 64 == 0;
        } else if (buffered_[k] && !(same_box && held[k] == memory[k])) {
          space_.transfer(true, k, size(k), held[k] = memory[k], buffers[k], extents, dims_);
        }
      }
      if (int status = kernel_.loop(&tile)) return status;
      for (int k = kernel_.inputs; k < operands; k++)
        if (buffered_[k]) space_.transfer(false, k, size(k), memory[k], buffers[k], extents, dims_);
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
  bool stream_, turned_ = false;
  bool buffered_[kMaxOperands];
};

}  // namespace opsmith
