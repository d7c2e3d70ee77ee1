// Gathers slices of an array by index.
#pragma once
#include "space.h"

namespace opsmith {

class Take {
 public:
  // Operands are the source, int64 indices and the result. The source's stride is 0 along the
  // dimensions that stand for its indexed axis, which has `length` slices, `stride` bytes apart.
  // Bit 0 of `mode` says that a negative index wraps. The others count the dimensions that the axis
  // joins, if no one stride serves them. `digits` then has each one's size and stride, innermost
  // first. Returns 1 for an index out of range.
  static int run(Space& space, int size, i64 length, i64 stride, i64 mode, const i64* digits,
                 Host& host) {
    i64 count = space.count(0, space.rank);
    if (count == 0) return 0;
    space.merge(0, space.rank);
    if (space.rank == 0 || space.strides[0][kIndices] != 0) space.insert_unit(0);
    while (space.rank < 3) space.insert_unit(space.rank);
    // If each column picks from its own, a band of columns stays cached for all the rows of
    // indices.
    const i64 line = space.shape[1];
    if (space.shape[0] == 1 && space.strides[1][kSource] && !space.strides[2][kSource] &&
        8 * space.shape[2] > length && line > 64 &&
        line * size * f64(length) > l2_cache_bytes() / 2) {
      const i64 band = max<i64>(64, l2_cache_bytes() / 2 / size / length);
      for (i64 first = 0; first < line; first += band) {
        Space part = space;
        part.shape[1] = min(band, line - first);
        for (int k = 0; k < 3; k++) part.data[k] += first * space.strides[1][k];
        if (int status = run(part, size, length, stride, mode, digits, host)) return status;
      }
      return 0;
    }
    Take self{space,
              size,
              length,
              stride,
              (mode & 1) * length,
              host,
              digits,
              digits + (mode & -2),
              /*width=*/space.shape[0]};
    // If a slice's elements lie far apart, a few columns go at a time, so their lines stay cached.
    if (!self.transposes_slices(space) && space.shape[0] > 1 &&
        space.distance(0, kSource) > max<i64>(64, max(stride, -stride)))
      self.width = min<i64>(space.shape[0], 64 / size);
    const i64 runs = space.count(1, space.rank) * ceil_div(space.shape[0], self.width);
    const f64 cost = 2.0 * runs + count * size / 16.0;
    return host.run(work, &self, runs, cost, host.threads_for(cost));
  }

  const Space& space;
  int size;
  i64 length, stride;
  i64 wrap;  // what a negative index gains
  Host& host;
  const i64 *digits, *digits_end;
  i64 width;                   // columns of a slice that are copied at a time
  i64 rows = 1, row_step = 0;  // of a slice that is a matrix, in the result

 private:
  enum Operand { kSource, kIndices, kResult };

  // If the source is contiguous along an outer dimension, as channels-last images are, that leaves
  // the space and becomes the rows of each slice.
  bool transposes_slices(Space& own) {
    for (int d = 2; d < own.rank && own.shape[0] >= 8 && own.strides[0][kSource] != size; d++)
      if (own.strides[d][kSource] == size && !own.strides[d][kIndices] && own.shape[d] >= 4) {
        rows = own.shape[d], row_step = own.strides[d][kResult], own.shape[d] = 1;
        return true;
      }
    return false;
  }

  __attribute__((noinline)) i64 offset_of(i64 index) const {
    i64 offset = 0;
    for (const i64* at = digits; at < digits_end; at += 2)
      offset += next_digit(index, at[0]) * at[1];
    return offset;
  }

  // Calls `copy(to, from)` for each index in part of a line, or in several whole ones.
  template <class Copy>
  __attribute__((noinline)) int each(char* const* at, i64 count, Copy copy) const {
    const i64 *steps = space.strides[1], source_step = steps[kSource], index_step = steps[kIndices],
              step = steps[kResult], length = this->length, stride = this->stride;
    const i64 line = min(count, space.shape[1]), *next = space.strides[2];
    const bool unravels = digits != digits_end;
    for (i64 row = 0; count > 0; row++, count -= line) {
      char *source = at[kSource] + row * next[kSource],
           *indices = at[kIndices] + row * next[kIndices], *to = at[kResult] + row * next[kResult];
      for (i64 i = line; i > 0; i--, source += source_step, indices += index_step, to += step) {
        u64 index;
        __builtin_memcpy(&index, indices, sizeof index);
        if (OPS_UNLIKELY(index >= u64(length)) && (index += wrap) >= u64(length)) return 1;
        copy(to, source + (OPS_UNLIKELY(unravels) ? offset_of(index) : i64(index) * stride));
      }
    }
    return 0;
  }

  // Single elements, where all three operands are contiguous. The fewer instructions each takes,
  // the more cache misses are in flight at once.
  template <int Size> __attribute__((noinline)) int dense(char* const* at, i64 count) const {
    const i64 line = min(count, space.shape[1]), *next = space.strides[2];
    const u64 length = this->length;
    for (i64 row = 0; count > 0; row++, count -= line) {
      char *source = at[kSource] + row * next[kSource],
           *indices = at[kIndices] + row * next[kIndices], *to = at[kResult] + row * next[kResult];
#pragma GCC unroll 4
      for (i64 i = 0; i < line; i++) {
        u64 index;
        __builtin_memcpy(&index, indices + i * sizeof index, sizeof index);
        if (OPS_UNLIKELY(index >= length) && (index += wrap) >= length) return 1;
        __builtin_memcpy(to + i * Size, source + index * Size, Size);
      }
    }
    return 0;
  }

  template <int Size> int elements(char* const* at, i64 count, i64 cols) const {
    const i64* steps = space.strides[1];
    if (cols == 1 && stride == Size && !steps[kSource] && steps[kIndices] == 8 &&
        steps[kResult] == Size && digits == digits_end)
      return dense<Size>(at, count);
    if (cols == 1)
      return each(at, count, [](char* to, char* from) { __builtin_memcpy(to, from, Size); });
    const i64 step = space.strides[0][kResult], source_step = space.strides[0][kSource];
    return each(at, count, [=](char* to, char* from) {
      for (i64 col = 0; col < cols; col++)
        __builtin_memcpy(to + col * step, from + col * source_step, Size);
    });
  }

  // Contiguous slices of Size bytes or more, in moves that may overlap.
  template <int Size> int slices(char* const* at, i64 count, i64 bytes) const {
    return each(at, count, [=](char* to, char* from) {
      OPS_COVER(i, bytes, Size, __builtin_memcpy(to + i, from + i, Size))
    });
  }

  int copy_runs(char* const* at, i64 count, i64 cols) const {
    const i64 step = space.strides[0][kResult], source_step = space.strides[0][kSource],
              bytes = cols * size;
    if (cols > 1 && step == size && source_step == size && bytes >= 8)
      return bytes < 16    ? slices<8>(at, count, bytes)
             : bytes < 128 ? slices<16>(at, count, bytes)
                           : each(
                                 at, count,
                                 [=](char* to, char* from) { __builtin_memmove(to, from, bytes); });
    if (cols <= 16 && rows == 1) {
      if (OPSMITH_SIZES & 1 && size == 1) return elements<1>(at, count, cols);
      if (OPSMITH_SIZES & 2 && size == 2) return elements<2>(at, count, cols);
      if (OPSMITH_SIZES & 4 && size == 4) return elements<4>(at, count, cols);
      if (OPSMITH_SIZES & 8 && size == 8) return elements<8>(at, count, cols);
      if (OPSMITH_SIZES & 16 && size == 16) return elements<16>(at, count, cols);
    }
    return each(at, count, [&](char* to, char* from) {
      copy_grid(size, {to, step, row_step}, {from, source_step, size}, rows, cols);
    });
  }

  static int work(const void* context, i64 begin, i64 end, int) {
    const Take& self = *(const Take*)context;
    const Space& space = self.space;
    for (i64 count; begin < end; begin += count) {
      char* at[] = {space.data[kSource], space.data[kIndices], space.data[kResult]};
      i64 rest = begin;
      for (int d = 1; d < space.rank; d++) {
        const i64 index = next_digit(rest, space.shape[d]);
        for (int k = 0; k < 3; k++) at[k] += index * space.strides[d][k];
      }
      const i64 col = rest * self.width;
      for (int k = 0; k < 3; k++) at[k] += col * space.strides[0][k];
      if (self.host.is_stopped()) return kStopped;
      const i64 line = space.shape[1], first = begin % line;
      count = min(end - begin, 1 + (1 << 20) / (self.width * self.rows));
      count = first || count < line
                  ? min(count, line - first)
                  : min(count / line, space.shape[2] - begin / line % space.shape[2]) * line;
      if (self.copy_runs(at, count, min(self.width, space.shape[0] - col))) return 1;
    }
    return 0;
  }
};

}  // namespace opsmith
