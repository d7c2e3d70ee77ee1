// Copies a GEMM's operands, at any strides, into the layouts that its microkernels read.
#pragma once
#include "copy.h"
#include "host.h"

namespace opsmith {

// The microkernels that this processor can run.
inline const Gemm& runnable(const Gemm& gemm) {
  return gemm.needs & ~cpu_features() ? *gemm.fallback : gemm;
}

struct Packer {
  const Gemm& gemm;
  char* spare;  // room for the elements of one call of `rows`, at two bytes each

  // Into contiguous rows that are `pitch` lanes apart, with zeros after their `cols` elements.
  void rows(Storage storage, char* to, i64 pitch, Grid from, i64 count, i64 cols) const {
    const bool widens = storage < kPlain && gemm.group == 1;
    const int size = !widens ? gemm.a_element() : storage == kNarrow ? gemm.b_size : 2;
    char* target = widens ? spare : to;
    pitch *= gemm.group;
    if (cols < pitch)
      __builtin_memset(target, 0, count * pitch * size);  // stale subnormals are slow
    copy_grid(size, {target, size, pitch * size}, from, count, cols);
    if (widens) gemm.widen[storage](to, target, count * pitch);
  }

  // `k` by `cols` elements of B, into micro-panels.
  void panels(char* to, Grid from, i64 k, i64 cols) const {
    const i64 nr = gemm.nr, size = gemm.b_element(), steps = gemm.steps(k);
    if (from.col_step == size)
      return gemm.pack_b({.b = from.data, .c = to, .b_stride = from.row_step, .n = cols, .k = k});
    for (i64 col = 0; col < cols; col += nr, to += steps * nr * gemm.acc_size) {
      const Grid part = from.from(0, col);
      const i64 width = min(nr, cols - col);
      if (gemm.group == 1) {
        rows(size < gemm.acc_size ? kNarrow : kPlain, to, nr, part, k, width);
      } else if (from.row_step == size && k % gemm.group == 0) {  // whole lanes are transposed
        if (width < nr) __builtin_memset(to, 0, steps * nr * 4);
        copy_grid(4, {to, 4, nr * 4}, {part.data, part.col_step, 4}, steps, width);
      } else {
        copy_grid(size, {spare, size, nr * size}, part, k, width);
        gemm.pack_b({.b = spare, .c = to, .b_stride = nr * size, .n = width, .k = k});
      }
    }
  }
};

}  // namespace opsmith
