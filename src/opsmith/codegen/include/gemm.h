// The inner loops of matmul. Blocking, packing and threads are in the runtime's matmul.h.
#pragma once
#include "fold.h"

#if !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")  // it would hoist the broadcasts and spill the sums
#endif

namespace opsmith {

// T is the type of the sums, and Stored that of the right operand.
template <class T, class Stored> struct GemmLoops {
  static constexpr int kLanes = kVectorBytes / sizeof(T);
#if defined(__AVX512F__) || defined(__aarch64__)
  static constexpr int kRows = 6, kVectors = 4;  // 24 of 32 registers hold sums
#else
  static constexpr int kRows = 6, kVectors = 2;  // 12 of 16
#endif
  static constexpr int kPanelVectors = kVectorBytes == 32 ? 2 : 4, kPanel = kPanelVectors * kLanes;
  using V = Vec<T, kLanes>;

  OPS_INLINE i64 vector_stride(const Product& p) { return kVectorBytes == kPackedBytes ? p.b_vector_stride : kLanes * sizeof(Stored); }

  // One register tile: Rows by Vectors sums, which may span several panels.
  template <int Rows, int Vectors, bool Prefetches> static __attribute__((noinline)) void tile(const Product& p, const char* a, const char* b, char* c) {
    const i64 a_stride = p.a_stride, b_stride = p.b_stride, panel_stride = p.b_panel_stride, c_stride = p.c_stride;
    const i64 step = vector_stride(p);
    V sums[Rows][Vectors] = {};
    const i64 ahead_step = p.ahead_step * Vectors;
    const char* ahead = p.ahead;
#pragma GCC unroll 2
    for (const char* end = a + p.depth * sizeof(T); a != end; a += sizeof(T), b += b_stride, ahead += ahead_step) {
      if constexpr (Prefetches) __builtin_prefetch(ahead, 0, 2);
      V right[Vectors];
      OPS_EACH(j, Vectors) right[j] = Memory<Stored, V>::load(b + j / kPanelVectors * panel_stride + j % kPanelVectors * step, Full{});
      OPS_EACH(i, Rows) {
        V left = load_bits<V>(a + i * a_stride, One{});
        OPS_EACH(j, Vectors) sums[i][j] = fma(left, right[j], sums[i][j]);
      }
    }
    if constexpr (Prefetches) p.ahead = ahead;
    if (p.add) OPS_EACH(i, Rows) OPS_EACH(j, Vectors) sums[i][j] += load_bits<V>(c + i * c_stride + j * sizeof(V), Full{});
    OPS_EACH(i, Rows) OPS_EACH(j, Vectors) store_bits(c + i * c_stride + j * sizeof(V), sums[i][j], Full{});
  }

  // Columns from `col` on, in tiles of Vectors and then in narrower ones.
  template <int Rows, int Vectors> OPS_INLINE void band(const Product& p, i64 row, i64 col) {
    for (; col + Vectors * kLanes <= p.cols; col += Vectors * kLanes) {
      const char* b = p.b + col / kPanel * p.b_panel_stride + col % kPanel / kLanes * vector_stride(p);
      constexpr bool kMayPrefetch = Rows >= 4 && Vectors == kVectors && sizeof(T) == sizeof(Stored);
      (p.ahead_step ? tile<Rows, Vectors, kMayPrefetch> : tile<Rows, Vectors, false>)(p, p.a + row * p.a_stride, b, p.c + row * p.c_stride + col * sizeof(T));
    }
    if constexpr (Vectors > 1) band<Rows, (Vectors > kVectors ? kVectors : 1)>(p, row, col);
  }

  // A band of few rows takes wider tiles, to keep enough sums in flight.
  static void panels(const Product& p) {
    for (i64 row = 0; row < p.rows;) {
      i64 left = p.rows - row, rows = left == kRows + 1 || left == kRows + 2 ? 4 : left < kRows ? left : kRows;
      switch (rows) {
        case 1: band<1, 8>(p, row, 0); break;
        case 2: band<2, 4>(p, row, 0); break;
        case 3: band<3, kVectors>(p, row, 0); break;
        case 4: band<4, kVectors>(p, row, 0); break;
        case 5: band<5, kVectors>(p, row, 0); break;
        default: band<kRows, kVectors>(p, row, 0);
      }
      row += rows;
    }
  }

  template <int Rows, int Cols> static __attribute__((noinline)) void dot_tile(const Product& p, i64 row, i64 col) {
    const i64 a_stride = p.a_stride, b_stride = p.b_stride, depth = p.depth;
    const char *a = p.a + row * a_stride, *b = p.b + col * b_stride;
    V sums[Rows][Cols] = {};
    auto step = [&](i64 k, auto count) __attribute__((always_inline)) {
      V left[Rows];
      OPS_EACH(i, Rows) left[i] = load_bits<V>(a + i * a_stride + k * sizeof(T), count);
      OPS_EACH(j, Cols) {
        V right = Memory<Stored, V>::load(b + j * b_stride + k * sizeof(Stored), count);
        OPS_EACH(i, Rows) sums[i][j] = fma(left[i], right, sums[i][j]);
      }
    };
    i64 k = 0;
    for (; k + kLanes <= depth; k += kLanes) step(k, Full{});
    if (k < depth) step(k, int(depth - k));
    OPS_EACH(i, Rows) OPS_EACH(j, Cols) {
      T* sum = (T*)(p.c + (row + i) * p.c_stride) + col + j;
      *sum = fold_lanes(sums[i][j], OPS_FUNCTION(add))[0] + (p.add ? *sum : T(0));
    }
  }

  template <int Cols> OPS_INLINE void dot_band(const Product& p, i64 col) {
    i64 row = 0;
    for (; row + 3 <= p.rows && p.rows - row != 4; row += 3) dot_tile<3, Cols>(p, row, col);
    for (; row + 2 <= p.rows; row += 2) dot_tile<2, Cols>(p, row, col);
    if (row < p.rows) dot_tile<1, Cols>(p, row, col);
  }

  static void dots(const Product& p) {
    i64 col = 0;
    for (; col + 4 <= p.cols; col += 4) dot_band<4>(p, col);
    for (; col < p.cols; col++) dot_band<1>(p, col);
  }
};

template <class Stored> static void widen_run(char* to, const char* from, i64 count) {
  using V = Vec<f32, kVectorBytes / 4>;
  i64 i = 0;
  for (; i + kLanes<V> <= count; i += kLanes<V>) store_bits(to + 4 * i, Memory<Stored, V>::load(from + 2 * i, Full{}), Full{});
  if (int rest = count - i) store_bits(to + 4 * i, Memory<Stored, V>::load(from + 2 * i, rest), rest);
}

template <class T, class Stored> constexpr Gemm make_gemm() {
  using Plain = GemmLoops<T, T>;
  using Direct = GemmLoops<T, Stored>;
  return {sizeof(T), sizeof(Stored), Plain::kLanes, Plain::kPanel, Plain::panels, Direct::panels,
          Plain::dots, Direct::dots, {widen_run<Half>, widen_run<BFloat>}};
}

}  // namespace opsmith
