// Copies between strided memory and the contiguous buffers that kernels work on.
//
// `copy_box` loops over the outer dimensions, and `copy_grid` copies each matrix: in vectors if its
// source is contiguous, reversed, broadcast, interleaved or transposed, and else by elements.
#pragma once
#include "cpu.h"
#include "memory.h"

// A built library has copies only for the element sizes in the mask OPSMITH_SIZES, and only up to
// the `cpu_level` of its kernels, OPSMITH_LEVEL.
#ifndef OPSMITH_SIZES
#define OPSMITH_SIZES 31
#define OPSMITH_LEVEL 2
#endif

namespace opsmith {

// A matrix of elements. Steps are in bytes.
struct Grid {
  char* data;
  i64 col_step, row_step;

  char* at(i64 row, i64 col) const { return data + row * row_step + col * col_step; }
  Grid from(i64 row, i64 col) const { return {at(row, col), col_step, row_step}; }
  Grid transposed() const { return {data, row_step, col_step}; }
};

template <int Size>
static __attribute__((noinline)) void copy_elements(Grid to, Grid from, i64 rows, i64 cols) {
  if (cols < 8 && rows > cols && cols > 0)
    return copy_elements<Size>(to.transposed(), from.transposed(), cols, rows);
  // Where rows share cache lines, columns are blocked, so that all rows use a line before eviction.
  constexpr i64 kBlockCols = 128;
  if (rows > 1 && u64(from.row_step + 63) < 127)
    for (; cols > kBlockCols;
         cols -= kBlockCols, to = to.from(0, kBlockCols), from = from.from(0, kBlockCols))
      copy_elements<Size>(to, from, rows, kBlockCols);
  for (i64 row = 0; row < rows; row++) {
    char *target = to.at(row, 0), *source = from.at(row, 0);
#pragma GCC unroll 4
    for (i64 col = 0; col < cols; col++, target += to.col_step, source += from.col_step)
      __builtin_memcpy(target, source, Size);
  }
}

// 16 bytes from each of several places, `step` apart, as one vector.
template <class V> OPS_INLINE V load_128s(const char* from, i64 step) {
  if constexpr (sizeof(V) == 16) {
    return load_bits<V>(from, Full{});
  } else {
    using Half = Vec<u32, sizeof(V) / 8>;
    return (V)take<0, 1>(load_128s<Half>(from, step),
                         load_128s<Half>(from + i64(sizeof(Half)) / 16 * step, step),
                         Count<sizeof(V) / 4>{});
  }
}

// `zip` within each 128 bits, which takes one cheap unpack instruction.
template <int Start, class V, int... I> OPS_INLINE V zip_128s(V a, V b, Indices<I...>) {
  constexpr int n = 16 / kSize<V>;
  return shuffle<(I / n * n + Start + I % n / 2 + I % 2 * kLanes<V>)...>(a, b);
}

// An in-register transpose, which fills one vector in each of n rows, where n elements make 16
// bytes. Zipping the two halves of a square together log2(n) times transposes it.
template <class V> OPS_INLINE void transpose_strip(Grid to, Grid from) {
  constexpr int n = 16 / kSize<V>;
  V lines[n], zipped[n];
  OPS_EACH (i, n) lines[i] = load_128s<V>(from.at(0, i), n * from.col_step);
  OPS_EACH (round, __builtin_ctz(n)) {
    OPS_EACH (i, n / 2) {
      zipped[2 * i] = zip_128s<0>(lines[i], lines[i + n / 2], Count<kLanes<V>>{});
      zipped[2 * i + 1] = zip_128s<n / 2>(lines[i], lines[i + n / 2], Count<kLanes<V>>{});
    }
    OPS_EACH (i, n) lines[i] = zipped[i];
  }
  OPS_EACH (i, n) store_bits(to.at(i, 0), lines[i], Full{});
}

// Runs a statement for every N-th index. The last step overlaps the one before, so no tail is left.
#define OPS_COVER(i, count, N, ...)            \
  {                                            \
    i64 i = 0;                                 \
    for (; i + N < count; i += N) __VA_ARGS__; \
    i = count - N;                             \
    __VA_ARGS__;                               \
  }

template <class V> OPS_INLINE V reversed(V v) {
  return take<kLanes<V> - 1, -1>(v, v, Count<kLanes<V>>{});
}

template <class V> OPS_INLINE V permuted(V v, V indices) {
#if defined(__clang__)
  return __builtin_shufflevector(v, indices);
#else
  return __builtin_shuffle(v, indices);
#endif
}

// Every second element of each row. No vector reads past the last one.
template <class V> OPS_INLINE void copy_alternate(Grid to, Grid from, i64 rows, i64 cols) {
  const i64 whole = (cols - 1) / kLanes<V> * kLanes<V>;
  for (i64 row = 0; row < rows; row++) {
    const char* source = from.at(row, 0);
    for (char *target = to.at(row, 0), *end = to.at(row, whole); target < end;
         target += sizeof(V), source += 2 * sizeof(V)) {
      __builtin_prefetch(source + 8192, 0, 2);  // it arrives while the kernel runs
      const V low = load_bits<V>(source, Full{}), high = load_bits<V>(source + sizeof(V), Full{});
      store_bits(target, unzip<0>(low, high, Count<kLanes<V>>{}), Full{});
    }
  }
  copy_elements<kSize<V>>(to.from(0, whole), from.from(0, whole), rows, cols - whole);
}

// Rows whose elements are a few apart, such as one channel of pixels. Each store overruns what its
// load held, and the next one writes over that.
template <class V> OPS_INLINE bool deinterleave(Grid to, Grid from, i64 rows, i64 cols) {
  constexpr int n = kLanes<V>, size = kSize<V>;
  if (from.col_step <= 0 || from.col_step % size || from.col_step > n / 2 * size || cols < 2 * n)
    return false;
  const int step = from.col_step / size, found = (n - 1) / step + 1;
  const V indices = iota<V>(Count<n>{}) * Elem<V>(step) & (n - 1);
  i64 col = 0;
  for (i64 row = 0; row < rows; row++) {
    char *target = to.at(row, 0), *source = from.at(row, 0);
    for (col = 0; col + n <= cols; col += found, source += found * step * size)
      store_bits(target + col * size, permuted(load_bits<V>(source, Full{}), indices), Full{});
  }
  copy_elements<size>(to.from(0, col), from.from(0, col), rows, cols - col);
  return true;
}

// A few contiguous columns, or one that is broadcast, into dense short rows. Stores overrun, as
// `deinterleave`'s do.
template <class V> OPS_INLINE bool interleave(Grid to, Grid from, i64 rows, i64 cols) {
  constexpr int n = kLanes<V>, size = kSize<V>;
  if (cols > n / 2 || cols > 7 || rows < 2 * n || from.row_step != size ||
      to.row_step != cols * size)
    return false;
  V own_row{}, own_col{};  // of each lane
  int filled = 0;
  for (int lane = 0; lane + cols <= n; filled++)
    for (int col = 0; col < cols; col++, lane++) own_row[lane] = filled, own_col[lane] = col;
  const int sources = from.col_step ? cols : 1;
  i64 row = 0;
  for (; row + n <= rows; row += filled) {
    const char* source = from.data + row * size;
    V lanes = permuted(load_bits<V>(source, Full{}), own_row);
#pragma GCC unroll 6
    for (int col = 1; col < 7 && col < sources; col++) {
      const V next = permuted(load_bits<V>(source + col * from.col_step, Full{}), own_row);
      lanes = own_col == Elem<V>(col) ? next : lanes;
    }
    store_bits(to.at(row, 0), lanes, Full{});
  }
  copy_elements<size>(to.from(row, 0), from.from(row, 0), rows - row, cols);
  return true;
}

// The vector loops for a copy into contiguous rows. Returns false if none applies.
template <int Size, int Bytes>
OPS_INLINE bool copy_vectors(Grid to, Grid from, i64 rows, i64 cols) {
  using T = typename Ints<Size>::Unsigned;
  constexpr int n = Bytes / Size;
  using V = Vec<T, n>;
  // The widest vector that one instruction permutes. SSE2 has no such instruction.
  using Permuted = Vec < T, Bytes == 32 && Size<4 ? n / 2 : n>;
#if defined(__x86_64__)
  constexpr bool permutes = Bytes > 16;
#else
  constexpr bool permutes = true;
#endif
  if constexpr (permutes)
    if (interleave<Permuted>(to, from, rows, cols)) return true;
  if (Bytes == 16 && cols < n && rows > n && from.col_step == 0 && to.row_step == cols * Size) {
    // Each store overruns into the rows after it, which are then written over.
    for (i64 row = 0; row < rows - n; row++)
      store_bits(to.at(row, 0), load_bits<V>(from.at(row, 0), One{}), Full{});
    copy_elements<Size>(to.from(rows - n, 0), from.from(rows - n, 0), n, cols);
    return true;
  }
  if (cols < n) return false;
  if (from.col_step == Size || from.col_step == 0 || from.col_step == -Size) {
    for (i64 row = 0; row < rows; row++) {
      char *target = to.at(row, 0), *source = from.at(row, 0);
      if (from.col_step == Size) {
        OPS_COVER(
            col, cols, n,
            store_bits(target + col * Size, load_bits<V>(source + col * Size, Full{}), Full{}))
      } else if (from.col_step == 0) {
        V repeated = load_bits<V>(source, One{});
        OPS_COVER(col, cols, n, store_bits(target + col * Size, repeated, Full{}))
      } else {
        // The hardware prefetches the source only if each row is read in the order of the rows.
        const bool goes_up = rows > 1 && from.row_step > 0;
        const i64 first = goes_up ? (cols - n) * Size : 0, step = goes_up ? -Size : Size;
        target += first, source -= first + (n - 1) * Size;
        OPS_COVER(col, cols, n,
                  store_bits(target + col * step,
                             reversed(load_bits<V>(source - col * step, Full{})), Full{}))
      }
    }
    return true;
  }
  if (from.row_step != Size || rows < 16 / Size) {
    if (from.col_step == 2 * Size) return copy_alternate<V>(to, from, rows, cols), true;
    if constexpr (permutes) return deinterleave<Permuted>(to, from, rows, cols);
    return false;
  }
  for (i64 next = 0; next < cols; next += n) {
    i64 col = next + n <= cols ? next : cols - n;
    // The hardware does not prefetch short reads that lie far apart.
    if (from.col_step >= 128 && rows * Size <= 512 && (col + 3 * n <= cols || from.col_step <= 512))
      for (i64 row = 0; row < rows + 63 / Size; row += 64 / Size)
        OPS_EACH (i, n) __builtin_prefetch(from.at(row, col + 2 * n + i), 0, 2);
    OPS_COVER(row, rows, 16 / Size, transpose_strip<V>(to.from(row, col), from.from(row, col)))
  }
  return true;
}

#if defined(__x86_64__)
template <int Size>
__attribute__((target("avx512f"))) static bool copy_avx512(Grid to, Grid from, i64 rows, i64 cols) {
  return copy_vectors<Size, 64>(to, from, rows, cols);
}
template <int Size>
__attribute__((target("avx2"))) static bool copy_avx2(Grid to, Grid from, i64 rows, i64 cols) {
  return copy_vectors<Size, 32>(to, from, rows, cols);
}
#endif

template <int Size> static void copy_sized(Grid to, Grid from, i64 rows, i64 cols) {
  if (to.col_step != Size && to.row_step == Size)
    return copy_sized<Size>(to.transposed(), from.transposed(), cols, rows);
  // A short row that repeats is written 16 times, and those are copied as one long row.
  if (from.row_step == 0 && cols < 16 && rows >= 64 && to.col_step == Size &&
      to.row_step == cols * Size) {
    const i64 first = 16 + rows % 16;
    copy_sized<Size>(to, from, first, cols);
    return copy_sized<Size>({to.at(first, 0), Size, 16 * to.row_step}, {to.data, Size, 0},
                            rows / 16 - 1, 16 * cols);
  }
  if (to.col_step == Size) {
#if defined(__x86_64__)
    if constexpr (Size >= 4)  // for narrower ones it is not worth a built library's bytes
      if (OPSMITH_LEVEL >= 2 && cpu_level() >= 2 && copy_avx512<Size>(to, from, rows, cols)) return;
    if (OPSMITH_LEVEL >= 1 && cpu_level() >= 1 && copy_avx2<Size>(to, from, rows, cols)) return;
#endif
    if (copy_vectors<Size, 16>(to, from, rows, cols)) return;
  }
  copy_elements<Size>(to, from, rows, cols);
}

inline void copy_grid(int size, Grid to, Grid from, i64 rows, i64 cols) {
  if (rows == 0 || cols == 0) return;
  if (OPSMITH_SIZES & 1 && size == 1) copy_sized<1>(to, from, rows, cols);
  if (OPSMITH_SIZES & 2 && size == 2) copy_sized<2>(to, from, rows, cols);
  if (OPSMITH_SIZES & 4 && size == 4) copy_sized<4>(to, from, rows, cols);
  if (OPSMITH_SIZES & 8 && size == 8) copy_sized<8>(to, from, rows, cols);
  if (OPSMITH_SIZES & 16 && size == 16) copy_elements<16>(to, from, rows, cols);
}

// One dimension of a copy, with its step in bytes on each side.
struct Extent {
  i64 count, to, from;
};

constexpr int kMostListed = 256;

// A box of tiny matrices, as in a pixel shuffle. One slice's offsets are listed, and serve them
// all.
template <int Size>
static __attribute__((noinline)) void copy_listed(char* to, char* from, const Extent* extents,
                                                  int rank) {
  i64 targets[kMostListed], sources[kMostListed], count = 1;
  targets[0] = sources[0] = 0;
  for (const Extent* own = extents; own < extents + rank - 1; count *= own++->count)
    for (i64 i = count; i < count * own->count; i++)
      targets[i] = targets[i - count] + own->to, sources[i] = sources[i - count] + own->from;
  const Extent last = extents[rank - 1];
  for (i64 rest = last.count; rest > 0; rest--, to += last.to, from += last.from)
#pragma GCC unroll 4
    for (i64 i = 0; i < count; i++) __builtin_memcpy(to + targets[i], from + sources[i], Size);
}

// The first extent is each matrix's columns. Its rows are the extent that leaves the fewest
// matrices, where a contiguous one counts fourfold, as it moves in vectors.
inline void copy_box(int size, char* to, char* from, Extent* extents, int rank) {
  auto worth = [&](const Extent& e) {
    return e.to == size || e.from == size ? 4 * e.count - 4 : e.count - 1;
  };
  i64 listed = 1, longest = extents[rank - 1].count;
  for (int d = 0; d < rank - 1; d++)
    listed *= extents[d].count, longest = longest > extents[d].count ? longest : extents[d].count;
  if (rank > 3 && extents[0].count < 8 && longest < 32 && listed > 0 && listed <= kMostListed &&
      extents[rank - 1].count > 3) {
    if (OPSMITH_SIZES & 2 && size == 2) return copy_listed<2>(to, from, extents, rank);
    if (OPSMITH_SIZES & 4 && size == 4) return copy_listed<4>(to, from, extents, rank);
  }
  for (int d = 2; d < rank; d++)
    if (const Extent other = extents[d]; worth(other) > worth(extents[1]))
      extents[d] = extents[1], extents[1] = other;
  while (rank > 2 && extents[rank - 1].count == 1) rank--;
  const Extent cols = extents[0], rows = extents[1], last = extents[rank - 1];
  if (rank == 2)
    return copy_grid(size, {to, cols.to, rows.to}, {from, cols.from, rows.from}, rows.count,
                     cols.count);
  for (i64 i = 0; i < last.count; i++)
    copy_box(size, to + i * last.to, from + i * last.from, extents, rank - 1);
}

}  // namespace opsmith
