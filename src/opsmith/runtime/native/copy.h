// Copies between strided memory and the contiguous buffers that kernels work on.
#pragma once
#include "memory.h"

namespace opsmith {

// A matrix of elements. Steps are in bytes.
struct Grid {
  char* data;
  i64 col_step, row_step;

  char* at(i64 row, i64 col) const { return data + row * row_step + col * col_step; }
  Grid from(i64 row, i64 col) const { return {at(row, col), col_step, row_step}; }
  Grid transposed() const { return {data, row_step, col_step}; }
};

template <int Size> static __attribute__((noinline)) void copy_elements(Grid to, Grid from, i64 rows, i64 cols) {
  if (cols < 8 && rows > cols) return copy_elements<Size>(to.transposed(), from.transposed(), cols, rows);
  for (i64 row = 0; row < rows; row++) {
    char *target = to.at(row, 0), *source = from.at(row, 0);
#pragma GCC unroll 4
    for (i64 col = 0; col < cols; col++, target += to.col_step, source += from.col_step)
      __builtin_memcpy(target, source, Size);
  }
}

// Transposes one square of vectors. Zipping its halves together log2(n) times does it.
template <class V> OPS_INLINE void transpose_square(Grid to, Grid from) {
  constexpr int n = kLanes<V>;
  V lines[n], zipped[n];
#pragma GCC unroll 16
  for (int i = 0; i < n; i++) lines[i] = load_bits<V>(from.at(0, i), Full{});
#pragma GCC unroll 4
  for (int round = 1; round < n; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < n / 2; i++) {
      zipped[2 * i] = zip<0>(lines[i], lines[i + n / 2], Count<n>{});
      zipped[2 * i + 1] = zip<n / 2>(lines[i], lines[i + n / 2], Count<n>{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < n; i++) lines[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < n; i++) store_bits(to.at(i, 0), lines[i], Full{});
}

// Loops over every N-th index. The last step overlaps the one before, so no tail is left.
#define OPS_COVER(i, count, N) for (i64 i = 0, last = (count) - N; i <= last; i = i < last && i + N > last ? last : i + N)

// The vector forms of a copy into contiguous rows. Returns false if none applies.
template <int Size, int Bytes> OPS_INLINE bool copy_vectors(Grid to, Grid from, i64 rows, i64 cols) {
  using T = typename Ints<Size>::Unsigned;
  constexpr int n = Size < 4 ? 16 / Size : Bytes / Size;
  using V = Vec<T, n>;
  if (cols < n) return false;
  if (from.col_step == Size || from.col_step == 0 || from.col_step == -Size) {
    for (i64 row = 0; row < rows; row++) {
      char *target = to.at(row, 0), *source = from.at(row, 0);
      if (from.col_step == Size) {
        OPS_COVER(col, cols, n) store_bits(target + col * Size, load_bits<V>(source + col * Size, Full{}), Full{});
      } else if (from.col_step == 0) {
        V repeated = load_bits<V>(source, One{});
        OPS_COVER(col, cols, n) store_bits(target + col * Size, repeated, Full{});
      } else {
        OPS_COVER(col, cols, n) {
          V backwards = load_bits<V>(source - (col + n - 1) * Size, Full{});
          store_bits(target + col * Size, take<n - 1, -1>(backwards, backwards, Count<n>{}), Full{});
        }
      }
    }
    return true;
  }
  if (from.row_step != Size || rows < n) return false;
  OPS_COVER(col, cols, n) OPS_COVER(row, rows, n) transpose_square<V>(to.from(row, col), from.from(row, col));
  return true;
}

#if defined(__x86_64__)
template <int Size> __attribute__((target("avx512f"))) static bool copy_avx512(Grid to, Grid from, i64 rows, i64 cols) {
  return copy_vectors<Size, 64>(to, from, rows, cols);
}
template <int Size> __attribute__((target("avx2"))) static bool copy_avx2(Grid to, Grid from, i64 rows, i64 cols) {
  return copy_vectors<Size, 32>(to, from, rows, cols);
}
#endif

template <int Size> static void copy_sized(Grid to, Grid from, i64 rows, i64 cols) {
  if (to.col_step != Size && to.row_step == Size) return copy_sized<Size>(to.transposed(), from.transposed(), cols, rows);
  if (to.col_step == Size) {
#if defined(__x86_64__)
    if constexpr (Size >= 4) {
      if (__builtin_cpu_supports("avx512f") && copy_avx512<Size>(to, from, rows, cols)) return;
      if (__builtin_cpu_supports("avx2") && copy_avx2<Size>(to, from, rows, cols)) return;
    }
#endif
    if (copy_vectors<Size, 16>(to, from, rows, cols)) return;
  }
  copy_elements<Size>(to, from, rows, cols);
}

inline void copy_grid(int size, Grid to, Grid from, i64 rows, i64 cols) {
  switch (size) {
    case 1: return copy_sized<1>(to, from, rows, cols);
    case 2: return copy_sized<2>(to, from, rows, cols);
    case 4: return copy_sized<4>(to, from, rows, cols);
    case 8: return copy_sized<8>(to, from, rows, cols);
    default: return copy_elements<16>(to, from, rows, cols);
  }
}

}  // namespace opsmith
