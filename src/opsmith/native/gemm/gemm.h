// The GEMM microkernels. Cache blocking, packing and threads are in matmul.h.
//
// A and C are row-major, and A is never packed into micro-panels. B is micro-panels of K x NR, each
// row-major, where NR is 2 or 4 vectors. Strides let an unpacked, row-major B pass for those.
//
//   for each MR rows of A                  multiply
//     for each NR columns of B             sweep_n
//       for each k                         microkernel: MR x NR accumulators stay in registers
//         acc[i][j] += broadcast(A[i][k]) * B[k][j]
//
// `dots` serves a transposed B or a small N. Its lanes run along K, in register tiles of 3 x 4, and
// each accumulator ends in a horizontal reduction.
#pragma once
#include "prefetch.h"
#include "fold.h"
#include "lane_dots.h"

#if !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")  // it hoists broadcasts and spills accumulators
#endif

namespace opsmith {

template <class Stored, class V, class C> OPS_INLINE V widened(const char* from, C count) {
  if constexpr (sizeof(Stored) > 1) return Memory<Stored, V>::load(from, count);
  else
    return lanes_as<V>(
        lanes_as<Vec<i32, kLanes<V>>>(load_bits<Vec<Stored, kLanes<V>>>(from, count)));
}

// T is the accumulators' type, and Stored is B's.
template <class T, class Stored, class Dot = LaneDot<>> struct GemmMicrokernels {
  static constexpr int kLanes = kVectorBytes / sizeof(T), kMR = Gemm::kMR;
#if defined(__AVX512F__) || defined(__aarch64__)
  static constexpr int kVectors = 4;  // 24 of 32 registers are accumulators
#else
  static constexpr int kVectors = 2;  // 12 of 16
#endif
  static constexpr int kPanelVectors = kVectorBytes == 32 ? 2 : 4, kNR = kPanelVectors * kLanes;
  using V = Vec<T, kLanes>;

  OPS_INLINE i64 vector_stride(const GemmArgs& p) {
    return kVectorBytes == kPackedBytes ? p.b_vector_stride : kLanes * sizeof(Stored);
  }

  // MR by Vectors accumulators, which may span several micro-panels. The last vector stores only
  // `lanes`, and a lone one loads only those. With PacksB it copies what it reads of B to
  // `p.packed_b`, and prefetches later columns: the hardware follows only a few rows at once.
  template <int MR, int Vectors, bool PacksB = false>
  static __attribute__((noinline)) void microkernel(const GemmArgs& p, const char* a, const char* b,
                                                    char* c, int lanes) {
    const i64 a_stride = p.a_stride, b_stride = p.b_stride, panel_stride = p.b_panel_stride,
              step = vector_stride(p);
    const auto count = [=] {
      if constexpr (Vectors == 1) return lanes;
      else return Full{};
    }();
    char* packed = p.packed_b;
    V acc[MR][Vectors];
    OPS_EACH (i, MR)
      OPS_EACH (j, Vectors) acc[i][j] = V{};
    auto advance = [&](int k) __attribute__((always_inline)) {
      const char* row = b;
      b += b_stride;
      asm("" : "+r"(b));  // or GCC precomputes each step's offsets, and spills them
      OPS_EACH (part, Dot::kParts) {
        V b_values[Vectors];
        if (part) asm("" : "+r"(row), "+r"(a));  // to load again is cheaper than to spill
        OPS_EACH (j, Vectors)
          b_values[j] = Dot::right(
              widened<Stored, V>(row + j / kPanelVectors * panel_stride + j % kPanelVectors * step,
                                 count),
              part);
        if constexpr (PacksB) {
          OPS_EACH (line, (Vectors * kLanes * sizeof(Stored) + 63) / 64)
            __builtin_prefetch(row + 3 * Vectors * sizeof(V) + 64 * line, 0, 2);
          OPS_EACH (j, Vectors)
            store_bits(packed + (k * Vectors + j) * sizeof(V), b_values[j], Full{});
        }
        OPS_EACH (i, MR) {
          V a_value = Dot::left(load_bits<V>(a + i * a_stride + k * sizeof(T), One{}), part);
          OPS_EACH (j, Vectors) Dot::add(acc[i][j], a_value, b_values[j]);
        }
      }
    };
    auto move = [&](int steps) __attribute__((always_inline)) {
      a += steps * sizeof(T);
      packed += steps * Vectors * sizeof(V);
    };
    // Unrolls K: where two hardware threads share a core, loop overhead costs a tenth.
    constexpr int kUnroll = MR >= 4 && Vectors > 1 ? 4 / Dot::kParts : 1;
    const i64 interval = (p.prefetch ? p.prefetch->interval : p.k) * sizeof(T);
    for (const char* const last = a + (p.k & -kUnroll) * sizeof(T); a != last;) {
      if constexpr (!PacksB && MR >= 4) prefetch_burst(p.prefetch);
      const char* end = last - a > interval ? a + interval : last;
      do {
        OPS_EACH (k, kUnroll) advance(k);
      } while (move(kUnroll), a != end);
    }
#pragma GCC unroll 1
    for (int rest = p.k & (kUnroll - 1); rest > 0; rest--) {
      advance(0);
      move(1);
    }
    const i64 c_stride = p.c_stride;
    constexpr int kLast = Vectors - 1;
    const char* old_c = c;
    asm("" : "+r"(old_c));  // or GCC precomputes every address, for both loops below
    if (p.accumulate)
      OPS_EACH (i, MR)
        OPS_EACH (j, kLast) acc[i][j] += load_bits<V>(old_c + i * c_stride + j * sizeof(V), Full{});
    OPS_EACH (i, MR)
      OPS_EACH (j, kLast) store_bits(c + i * c_stride + j * sizeof(V), acc[i][j], Full{});
    c += kLast * sizeof(V);
    if (lanes < kLanes) {
      V rows[MR];
      OPS_EACH (i, MR) rows[i] = acc[i][kLast];
      return store_partial(p, c, rows, MR, lanes);
    }
    if (p.accumulate)
      OPS_EACH (i, MR) acc[i][kLast] += load_bits<V>(c + i * c_stride, Full{});
    OPS_EACH (i, MR) store_bits(c + i * c_stride, acc[i][kLast], Full{});
  }

  static __attribute__((noinline)) void store_partial(const GemmArgs& p, char* c, const V* acc,
                                                      int rows, int lanes) {
    for (const V* end = acc + rows; acc < end; c += p.c_stride, acc++)
      store_bits(c, p.accumulate ? *acc + load_bits<V>(c, lanes) : *acc, lanes);
  }

  OPS_INLINE const char* b_column(const GemmArgs& p, u64 col) {
    return p.b + col / kNR * p.b_panel_stride + col % kNR / kLanes * vector_stride(p);
  }

  // Covers MR rows of C from `col` on, with microkernels of Vectors and then with narrower ones.
  template <int MR, int Vectors> OPS_INLINE void sweep_n(const GemmArgs& p, i64 row, i64 col) {
    for (; col + (Vectors > 1 ? Vectors * kLanes : 1) <= p.n; col += Vectors * kLanes)
      microkernel<MR, Vectors>(
          p, p.a + row * p.a_stride, b_column(p, col), p.c + row * p.c_stride + col * sizeof(T),
          live_count(p.n - p.n_padding - col - (Vectors - 1) * kLanes, kLanes));
    constexpr int kNext = Vectors > kVectors ? kVectors : Vectors > 2 && MR == kMR ? 2 : 1;
    if constexpr (Vectors > 1) sweep_n<MR, kNext>(p, row, col);
  }

  // MR for the `rest` rows. The last two row panels split theirs evenly, so that each has enough
  // accumulators to hide the FMA's latency.
  OPS_INLINE i64 next_mr(i64 rest) {
    return rest <= kMR ? rest : rest < 2 * kMR - 1 ? (rest + 1) / 2 : kMR;
  }

  // All of B stays in registers, as in a rotation of points. It rounds as the microkernel does.
  template <int K, int Lanes> OPS_INLINE void tiny_k(const GemmArgs& p, int cols) {
    if constexpr (Lanes > 4)
      if (cols <= 4) return tiny_k<K, 4>(p, cols);
    if constexpr (K > 2)
      if (p.k < K) return tiny_k<K - 1, Lanes>(p, cols);
    using S = Vec<T, Lanes>;
    S b_values[K];
    OPS_EACH (k, K) b_values[k] = widened<Stored, S>(p.b + k * p.b_stride, cols);
    const i64 a_stride = p.a_stride, c_stride = p.c_stride;
    // A whole-vector store may overrun into later rows, which are then written over.
    const i64 exact_rows =
        c_stride == cols * i64(sizeof(T)) || cols == Lanes ? (Lanes - 1) / cols : p.m;
    const char* a = p.a;
    char* c = p.c;
    for (i64 rest = p.m; rest > 0; rest--, a += a_stride, c += c_stride) {
      S acc{};
      OPS_EACH (k, K) acc = fma(load_bits<S>(a + k * sizeof(T), One{}), b_values[k], acc);
      if (rest > exact_rows) store_bits(c, acc, Full{});
      else store_bits(c, acc, cols);
    }
  }

  // A smaller MR leaves registers for a wider microkernel.
  static __attribute__((noinline)) void multiply(const GemmArgs& p) {
    if constexpr (Dot::kGroup == 1)
      if (p.n > 0 && p.n <= kLanes && p.k > 1 && p.k <= Gemm::kTinyK && !p.accumulate)
        return tiny_k<Gemm::kTinyK, kLanes>(p, p.n - p.n_padding);
    for (i64 row = 0, rows; row < p.m; row += rows) {
      switch (rows = next_mr(p.m - row)) {
        case 1:
          sweep_n<1, 8>(p, row, 0);
          break;
        case 2:
          sweep_n<2, 4>(p, row, 0);
          break;
        case 3:
          sweep_n<3, kVectors>(p, row, 0);
          break;
        case 4:
          sweep_n<4, kVectors>(p, row, 0);
          break;
        case 5:
          sweep_n<5, kVectors>(p, row, 0);
          break;
        default:
          sweep_n<kMR, kVectors>(p, row, 0);
      }
    }
  }

  // K is kGemvK, so all of A stays in registers, and B is a few streams in memory's order.
  template <int M> static void gemv(const GemmArgs& p) {
    constexpr int D = Gemm::kGemvK;
    V a_values[M][D];
    OPS_EACH (i, M)
      OPS_EACH (k, D) a_values[i][k] = load_bits<V>(p.a + i * p.a_stride + k * sizeof(T), One{});
    const i64 stride = p.b_stride, c_stride = p.c_stride;
    const bool add = p.accumulate;
    auto step = [&, b = p.b, c = p.c](i64 col, auto count) __attribute__((always_inline)) {
      V acc[M] = {};
      OPS_EACH (k, D) {
        const V b_value = widened<Stored, V>(b + k * stride + col * sizeof(Stored), count);
        OPS_EACH (i, M) acc[i] = fma(a_values[i][k], b_value, acc[i]);
      }
      OPS_EACH (i, M) {
        char* const to = c + i * c_stride + col * sizeof(T);
        store_bits(to, add ? acc[i] + load_bits<V>(to, count) : acc[i], count);
      }
    };
    i64 col = 0;
    for (const i64 cols = p.n; col + kLanes <= cols; col += kLanes) step(col, Full{});
    if (col < p.n) step(col, int(p.n - col));
  }

  // Reads the unpacked B once: the first row panel packs each micro-panel, and the rest use that.
  static void multiply_in_place(const GemmArgs& p) {
    if (p.m <= 3 && p.k == Gemm::kGemvK)
      return (p.m == 1 ? gemv<1> : p.m == 2 ? gemv<2> : gemv<3>)(p);
    if (!p.packed_b) return multiply(p);
    const i64 first = p.m == kMR || p.m >= kMR + 4 ? kMR : 4;
    GemmArgs rest = p;
    rest.a += first * p.a_stride;
    rest.m -= first;
    rest.b = p.packed_b;
    rest.b_stride = kVectors * sizeof(V);
    rest.b_vector_stride = sizeof(V);
    rest.n = kVectors * kLanes;
    i64 col = 0;
    for (; col + rest.n <= p.n; col += rest.n) {
      (first == kMR ? microkernel<kMR, kVectors, true>
                    : microkernel<4, kVectors, true>)(p, p.a, b_column(p, col),
                                                      p.c + col * sizeof(T), kLanes);
      rest.c = p.c + first * p.c_stride + col * sizeof(T);
      if (rest.m) GemmMicrokernels<T, T>::multiply(rest);
    }
    rest = p;
    rest.b = b_column(p, col);
    rest.c += col * sizeof(T);
    rest.n -= col;
    if (rest.n) multiply(rest);
  }

  // Reads a few rows of B at a time, and so nearly in memory's order. Lanes past N are zero.
  static void pack_b(const GemmArgs& p) {
    constexpr i64 kRowsAtOnce = 8;
    const i64 kc = p.k, cols = p.n, stride = p.b_stride;
    for (i64 top = 0; top < kc; top += kRowsAtOnce)
      for (i64 col = 0; col < cols; col += kNR) {
        const char* from = p.b + top * stride + col * sizeof(Stored);
        V* to = (V*)p.c + (col * kc + top * kNR) / kLanes;
        for (i64 k = live_count(kc - top, kRowsAtOnce); k > 0;
             k--, from += stride, to += kPanelVectors) {
          OPS_EACH (line, (kNR * sizeof(Stored) + 63) / 64)
            __builtin_prefetch(from + kRowsAtOnce * stride + 64 * line);
          if (col + kNR <= cols)
            OPS_EACH (j, kPanelVectors)
              to[j] = widened<Stored, V>(from + j * kLanes * sizeof(Stored), Full{});
          else
            for (int j = 0; j < kPanelVectors; j++)
              to[j] = widened<Stored, V>(from + j * kLanes * sizeof(Stored),
                                         live_count(cols - col - j * kLanes, kLanes));
        }
      }
  }

  template <int MR, int NR>
  static __attribute__((noinline)) void dot_microkernel(const GemmArgs& p, i64 row, i64 col) {
    const i64 a_stride = p.a_stride, b_stride = p.b_stride, kc = p.k;
    const char *a = p.a + row * a_stride, *b = p.b + col * b_stride,
               *next = p.prefetches_b ? b + NR * b_stride : nullptr;
    V acc[MR][NR] = {};
    auto step = [&](i64 k, auto count) __attribute__((always_inline)) {
      V a_values[MR];
      OPS_EACH (i, MR) a_values[i] = load_bits<V>(a + i * a_stride + k * sizeof(T), count);
      if (NR > 1 && next)
        prefetch_lines<NR * kLanes * sizeof(Stored)>(next + k * NR * sizeof(Stored));
      OPS_EACH (j, NR) {
        V b_value = widened<Stored, V>(b + j * b_stride + k * sizeof(Stored), count);
        OPS_EACH (i, MR) Dot::add(acc[i][j], a_values[i], b_value);
      }
    };
    i64 k = 0;
    for (const i64 whole = kc / kLanes * kLanes,
                   interval = p.prefetch ? p.prefetch->interval * kLanes : whole;
         k < whole;) {
      if constexpr (MR > 1 && NR > 1) prefetch_burst(p.prefetch);
      const i64 end = whole - k > interval ? k + interval : whole;
      do step(k, Full{});
      while ((k += kLanes) < end);
    }
    if (k < kc) step(k, int(kc - k));
    OPS_EACH (i, MR) {
      T totals[4], *c = (T*)(p.c + (row + i) * p.c_stride) + col;
      if constexpr (NR == 4)
        store_reduced<T>((char*)totals, OPS_FUNCTION(add), acc[i][0], acc[i][1], acc[i][2],
                         acc[i][3]);
      else store_reduced<T>((char*)totals, OPS_FUNCTION(add), acc[i][0]);
      using Row = Vec<T, NR>;
      store_bits((char*)c,
                 load_bits<Row>((char*)totals, Full{}) +
                     (p.accumulate ? load_bits<Row>((char*)c, Full{}) : Row{}),
                 Full{});
    }
  }

  template <int NR> OPS_INLINE void dot_sweep_m(const GemmArgs& p, i64 col) {
    i64 row = 0;
    for (; row + 3 <= p.m && p.m - row != 4; row += 3) dot_microkernel<3, NR>(p, row, col);
    for (; row + 2 <= p.m; row += 2) dot_microkernel<2, NR>(p, row, col);
    if (row < p.m) dot_microkernel<1, NR>(p, row, col);
  }

  static void add_row(char* to, const char* from, i64 count) {
    for (i64 i = 0; i < count; i += kLanes) {
      const i64 at = i * sizeof(T);
      store_bits(to + at, load_bits<V>(to + at, Full{}) + load_bits<V>(from + at, Full{}), Full{});
    }
  }

  static void dots(const GemmArgs& p) {
    i64 col = 0;
    for (; col + 4 <= p.n; col += 4) dot_sweep_m<4>(p, col);
    for (; col < p.n; col++) dot_sweep_m<1>(p, col);
  }
};

template <class Stored, class T = f32>
static void widen_row(char* to, const char* from, i64 count) {
  using V = Vec<T, kVectorBytes / sizeof(T)>;
  i64 i = 0;
  for (; i + kLanes<V> <= count; i += kLanes<V>)
    store_bits(to + sizeof(T) * i, widened<Stored, V>(from + sizeof(Stored) * i, Full{}), Full{});
  if (int rest = count - i)
    store_bits(to + sizeof(T) * i, widened<Stored, V>(from + sizeof(Stored) * i, rest), rest);
}

template <class T, class Stored> constexpr Gemm make_gemm() {
  using Plain = GemmMicrokernels<T, T>;
  using Widening = GemmMicrokernels<T, Stored>;
  return {.acc_size = sizeof(T),
          .b_size = sizeof(Stored),
          .lanes = Plain::kLanes,
          .nr = Plain::kNR,
          .multiply = Plain::multiply,
          .multiply_in_place = Widening::multiply_in_place,
          .dots = Plain::dots,
          .dots_in_place = Widening::dots,
          .pack_b = Widening::pack_b,
          .widen = {widen_row<Half>, widen_row<BFloat>,
                    sizeof(Stored) < sizeof(T) ? widen_row<Stored, T> : nullptr},
          .multiply_prepacked = Widening::multiply,
          .add = Plain::add_row};
}

}  // namespace opsmith
