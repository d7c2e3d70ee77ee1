// The inner loops of matmul. Blocking, packing and threads are in the runtime's matmul.h.
#pragma once
#include "ahead.h"
#include "fold.h"

#if !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")  // it would hoist the broadcasts and spill the sums
#endif

namespace opsmith {

// Left to itself, GCC moves the sums of an unrolled tile between registers, and spills some.
template <class V> OPS_INLINE void accumulate(V& sum, V a, V b) {
#if defined(__FMA__)
  if constexpr (!kIsFloat<V>) sum += a * b;
  else if constexpr (kSize<V> == 4)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

template <class Stored, class V, class C> OPS_INLINE V widened(const char* from, C count) {
  if constexpr (sizeof(Stored) > 1) return Memory<Stored, V>::load(from, count);
  else
    return lanes_as<V>(
        lanes_as<Vec<i32, kLanes<V>>>(load_bits<Vec<Stored, kLanes<V>>>(from, count)));
}

// T is the type of the sums, and Stored that of the right operand.
template <class T, class Stored> struct GemmLoops {
  static constexpr int kLanes = kVectorBytes / sizeof(T), kRows = Gemm::kBand;
#if defined(__AVX512F__) || defined(__aarch64__)
  static constexpr int kVectors = 4;  // 24 of 32 registers hold sums
#else
  static constexpr int kVectors = 2;  // 12 of 16
#endif
  static constexpr int kPanelVectors = kVectorBytes == 32 ? 2 : 4, kPanel = kPanelVectors * kLanes;
  using V = Vec<T, kLanes>;

  OPS_INLINE i64 vector_stride(const Product& p) {
    return kVectorBytes == kPackedBytes ? p.b_vector_stride : kLanes * sizeof(Stored);
  }

  // One register tile: Rows by Vectors sums, which may span several panels. The last vector
  // stores only `lanes`, and a lone one loads only those. One that Keeps writes what it reads of
  // `b` to `p.panel`, and prefetches a later tile's: the hardware follows only a few rows at once.
  template <int Rows, int Vectors, bool Keeps = false>
  static __attribute__((noinline)) void tile(const Product& p, const char* a, const char* b,
                                             char* c, int lanes) {
    const i64 a_stride = p.a_stride, b_stride = p.b_stride, panel_stride = p.b_panel_stride,
              step = vector_stride(p);
    const auto count = [=] {
      if constexpr (Vectors == 1) return lanes;
      else return Full{};
    }();
    char* kept = p.panel;
    V sums[Rows][Vectors];
    OPS_EACH (i, Rows)
      OPS_EACH (j, Vectors) sums[i][j] = V{};
    auto advance = [&](int k) __attribute__((always_inline)) {
      V right[Vectors];
      const char* row = b;
      b += b_stride;
      asm("" : "+r"(b));  // or each step's offsets are worked out first, and spill
      OPS_EACH (j, Vectors)
        right[j] = widened<Stored, V>(
            row + j / kPanelVectors * panel_stride + j % kPanelVectors * step, count);
      if constexpr (Keeps) {
        OPS_EACH (line, (Vectors * kLanes * sizeof(Stored) + 63) / 64)
          __builtin_prefetch(row + 3 * Vectors * sizeof(V) + 64 * line, 0, 2);
        OPS_EACH (j, Vectors) store_bits(kept + (k * Vectors + j) * sizeof(V), right[j], Full{});
      }
      OPS_EACH (i, Rows) {
        V left = load_bits<V>(a + i * a_stride + k * sizeof(T), One{});
        OPS_EACH (j, Vectors) accumulate(sums[i][j], left, right[j]);
      }
    };
    auto move = [&](int steps) __attribute__((always_inline)) {
      a += steps * sizeof(T);
      kept += steps * Vectors * sizeof(V);
    };
    // Where two threads share a core, the loop's own instructions cost a tenth.
    constexpr int kUnroll = Rows >= 4 && Vectors > 1 ? 4 : 1;
    const i64 burst = (p.ahead ? p.ahead->depth : p.depth) * sizeof(T);
    for (const char* const last = a + (p.depth & -kUnroll) * sizeof(T); a != last;) {
      if constexpr (!Keeps && kUnroll > 1) prefetch_burst(p.ahead);
      const char* end = last - a > burst ? a + burst : last;
      do {
        OPS_EACH (k, kUnroll) advance(k);
      } while (move(kUnroll), a != end);
    }
#pragma GCC unroll 1
    for (int rest = p.depth & (kUnroll - 1); rest > 0; rest--) {
      advance(0);
      move(1);
    }
    const i64 c_stride = p.c_stride;
    constexpr int kLast = Vectors - 1;
    const char* earlier = c;
    asm("" : "+r"(earlier));  // or every address is worked out first, to serve both loops
    if (p.add)
      OPS_EACH (i, Rows)
        OPS_EACH (j, kLast)
          sums[i][j] += load_bits<V>(earlier + i * c_stride + j * sizeof(V), Full{});
    OPS_EACH (i, Rows)
      OPS_EACH (j, kLast) store_bits(c + i * c_stride + j * sizeof(V), sums[i][j], Full{});
    c += kLast * sizeof(V);
    if (lanes < kLanes) {
      V rows[Rows];
      OPS_EACH (i, Rows) rows[i] = sums[i][kLast];
      return store_partial(p, c, rows, Rows, lanes);
    }
    if (p.add)
      OPS_EACH (i, Rows) sums[i][kLast] += load_bits<V>(c + i * c_stride, Full{});
    OPS_EACH (i, Rows) store_bits(c + i * c_stride, sums[i][kLast], Full{});
  }

  static __attribute__((noinline)) void store_partial(const Product& p, char* c, const V* sums,
                                                      int rows, int lanes) {
    for (const V* end = sums + rows; sums < end; c += p.c_stride, sums++)
      store_bits(c, p.add ? *sums + load_bits<V>(c, lanes) : *sums, lanes);
  }

  OPS_INLINE const char* column(const Product& p, u64 col) {
    return p.b + col / kPanel * p.b_panel_stride + col % kPanel / kLanes * vector_stride(p);
  }

  // Columns from `col` on, in tiles of Vectors and then in narrower ones.
  template <int Rows, int Vectors> OPS_INLINE void band(const Product& p, i64 row, i64 col) {
    for (; col + (Vectors > 1 ? Vectors * kLanes : 1) <= p.cols; col += Vectors * kLanes)
      tile<Rows, Vectors>(p, p.a + row * p.a_stride, column(p, col),
                          p.c + row * p.c_stride + col * sizeof(T),
                          live_count(p.cols - p.spare - col - (Vectors - 1) * kLanes, kLanes));
    constexpr int kNext = Vectors > kVectors ? kVectors : Vectors > 2 && Rows == kRows ? 2 : 1;
    if constexpr (Vectors > 1) band<Rows, kNext>(p, row, col);
  }

  // The last two bands share their rows, so that neither has too few sums in flight.
  OPS_INLINE i64 band_rows(i64 left) {
    return left <= kRows ? left : left < 2 * kRows - 1 ? (left + 1) / 2 : kRows;
  }

  // All of `b` stays in registers, such as a rotation of points. The bits are those of a tile.
  template <int Depth, int Lanes> OPS_INLINE void slim(const Product& p, int cols) {
    if constexpr (Lanes > 4)
      if (cols <= 4) return slim<Depth, 4>(p, cols);
    if constexpr (Depth > 2)
      if (p.depth < Depth) return slim<Depth - 1, Lanes>(p, cols);
    using S = Vec<T, Lanes>;
    S right[Depth];
    OPS_EACH (k, Depth) right[k] = widened<Stored, S>(p.b + k * p.b_stride, cols);
    const i64 a_stride = p.a_stride, c_stride = p.c_stride;
    // A whole vector may spill into the next rows, which are then written over.
    const i64 careful =
        c_stride == cols * i64(sizeof(T)) || cols == Lanes ? (Lanes - 1) / cols : p.rows;
    const char* a = p.a;
    char* c = p.c;
    for (i64 rest = p.rows; rest > 0; rest--, a += a_stride, c += c_stride) {
      S sum{};
      OPS_EACH (k, Depth) sum = fma(load_bits<S>(a + k * sizeof(T), One{}), right[k], sum);
      if (rest > careful) store_bits(c, sum, Full{});
      else store_bits(c, sum, cols);
    }
  }

  // A band of few rows takes wider tiles.
  static __attribute__((noinline)) void panels(const Product& p) {
    if (p.cols > 0 && p.cols <= kLanes && p.depth > 1 && p.depth <= Gemm::kSlim && !p.add)
      return slim<Gemm::kSlim, kLanes>(p, p.cols - p.spare);
    for (i64 row = 0, rows; row < p.rows; row += rows) {
      switch (rows = band_rows(p.rows - row)) {
        case 1:
          band<1, 8>(p, row, 0);
          break;
        case 2:
          band<2, 4>(p, row, 0);
          break;
        case 3:
          band<3, kVectors>(p, row, 0);
          break;
        case 4:
          band<4, kVectors>(p, row, 0);
          break;
        case 5:
          band<5, kVectors>(p, row, 0);
          break;
        default:
          band<kRows, kVectors>(p, row, 0);
      }
    }
  }

  // All of `a` stays in registers.
  static void one_row(const Product& p) {
    constexpr int D = Gemm::kRowDepth;
    V left[D];
    OPS_EACH (k, D) left[k] = load_bits<V>(p.a + k * sizeof(T), One{});
    const i64 stride = p.b_stride;
    const bool add = p.add;
    auto step = [&, b = p.b, c = p.c](i64 col, auto count) __attribute__((always_inline)) {
      V sum{};
      OPS_EACH (k, D)
        sum = fma(left[k], widened<Stored, V>(b + k * stride + col * sizeof(Stored), count), sum);
      store_bits(c + col * sizeof(T), add ? sum + load_bits<V>(c + col * sizeof(T), count) : sum,
                 count);
    };
    i64 col = 0;
    for (const i64 cols = p.cols; col + kLanes <= cols; col += kLanes) step(col, Full{});
    if (col < p.cols) step(col, int(p.cols - col));
  }

  // `b` is read once where it lies: the first band packs each panel, and the others use that.
  static void stored_panels(const Product& p) {
    if (p.rows == 1 && p.depth == Gemm::kRowDepth) return one_row(p);
    if (!p.panel) return panels(p);
    const i64 first = p.rows == kRows || p.rows >= kRows + 4 ? kRows : 4;
    Product rest = p;
    rest.a += first * p.a_stride;
    rest.rows -= first;
    rest.b = p.panel;
    rest.b_stride = kVectors * sizeof(V);
    rest.b_vector_stride = sizeof(V);
    rest.cols = kVectors * kLanes;
    i64 col = 0;
    for (; col + rest.cols <= p.cols; col += rest.cols) {
      (first == kRows
           ? tile<kRows, kVectors, true>
           : tile<4, kVectors, true>)(p, p.a, column(p, col), p.c + col * sizeof(T), kLanes);
      rest.c = p.c + first * p.c_stride + col * sizeof(T);
      if (rest.rows) GemmLoops<T, T>::panels(rest);
    }
    rest = p;
    rest.b = column(p, col);
    rest.c += col * sizeof(T);
    rest.cols -= col;
    if (rest.cols) panels(rest);
  }

  // Reads a few rows at a time, and so nearly in order. Lanes past the last column are zero.
  static void pack(const Product& p) {
    constexpr i64 kAtOnce = 8;
    const i64 depth = p.depth, cols = p.cols, stride = p.b_stride;
    for (i64 top = 0; top < depth; top += kAtOnce)
      for (i64 col = 0; col < cols; col += kPanel) {
        const char* from = p.b + top * stride + col * sizeof(Stored);
        V* to = (V*)p.c + (col * depth + top * kPanel) / kLanes;
        for (i64 k = live_count(depth - top, kAtOnce); k > 0;
             k--, from += stride, to += kPanelVectors) {
          OPS_EACH (line, (kPanel * sizeof(Stored) + 63) / 64)
            __builtin_prefetch(from + kAtOnce * stride + 64 * line);
          if (col + kPanel <= cols)
            OPS_EACH (j, kPanelVectors)
              to[j] = widened<Stored, V>(from + j * kLanes * sizeof(Stored), Full{});
          else
            for (int j = 0; j < kPanelVectors; j++)
              to[j] = widened<Stored, V>(from + j * kLanes * sizeof(Stored),
                                         live_count(cols - col - j * kLanes, kLanes));
        }
      }
  }

  template <int Rows, int Cols>
  static __attribute__((noinline)) void dot_tile(const Product& p, i64 row, i64 col) {
    const i64 a_stride = p.a_stride, b_stride = p.b_stride, depth = p.depth;
    const char *a = p.a + row * a_stride, *b = p.b + col * b_stride,
               *next = p.fetches ? b + Cols * b_stride : nullptr;
    V sums[Rows][Cols] = {};
    auto step = [&](i64 k, auto count) __attribute__((always_inline)) {
      V left[Rows];
      OPS_EACH (i, Rows) left[i] = load_bits<V>(a + i * a_stride + k * sizeof(T), count);
      if (Cols > 1 && next)
        fetch_lines<Cols * kLanes * sizeof(Stored)>(next + k * Cols * sizeof(Stored));
      OPS_EACH (j, Cols) {
        V right = widened<Stored, V>(b + j * b_stride + k * sizeof(Stored), count);
        OPS_EACH (i, Rows) accumulate(sums[i][j], left[i], right);
      }
    };
    i64 k = 0;
    for (const i64 whole = depth / kLanes * kLanes,
                   burst = p.ahead ? p.ahead->depth * kLanes : whole;
         k < whole;) {
      if constexpr (Rows > 1 && Cols > 1) prefetch_burst(p.ahead);
      const i64 end = whole - k > burst ? k + burst : whole;
      do step(k, Full{});
      while ((k += kLanes) < end);
    }
    if (k < depth) step(k, int(depth - k));
    OPS_EACH (i, Rows) {
      T totals[4], *c = (T*)(p.c + (row + i) * p.c_stride) + col;
      if constexpr (Cols == 4)
        store_folds<T>((char*)totals, OPS_FUNCTION(add), sums[i][0], sums[i][1], sums[i][2],
                       sums[i][3]);
      else store_folds<T>((char*)totals, OPS_FUNCTION(add), sums[i][0]);
      using Row = Vec<T, Cols>;
      store_bits((char*)c,
                 load_bits<Row>((char*)totals, Full{}) +
                     (p.add ? load_bits<Row>((char*)c, Full{}) : Row{}),
                 Full{});
    }
  }

  template <int Cols> OPS_INLINE void dot_band(const Product& p, i64 col) {
    i64 row = 0;
    for (; row + 3 <= p.rows && p.rows - row != 4; row += 3) dot_tile<3, Cols>(p, row, col);
    for (; row + 2 <= p.rows; row += 2) dot_tile<2, Cols>(p, row, col);
    if (row < p.rows) dot_tile<1, Cols>(p, row, col);
  }

  static void add_run(char* to, const char* from, i64 count) {
    for (i64 i = 0; i < count; i += kLanes) {
      const i64 at = i * sizeof(T);
      store_bits(to + at, load_bits<V>(to + at, Full{}) + load_bits<V>(from + at, Full{}), Full{});
    }
  }

  static void dots(const Product& p) {
    i64 col = 0;
    for (; col + 4 <= p.cols; col += 4) dot_band<4>(p, col);
    for (; col < p.cols; col++) dot_band<1>(p, col);
  }
};

template <class Stored, class T = f32>
static void widen_run(char* to, const char* from, i64 count) {
  using V = Vec<T, kVectorBytes / sizeof(T)>;
  i64 i = 0;
  for (; i + kLanes<V> <= count; i += kLanes<V>)
    store_bits(to + sizeof(T) * i, widened<Stored, V>(from + sizeof(Stored) * i, Full{}), Full{});
  if (int rest = count - i)
    store_bits(to + sizeof(T) * i, widened<Stored, V>(from + sizeof(Stored) * i, rest), rest);
}

template <class T, class Stored> constexpr Gemm make_gemm() {
  using Plain = GemmLoops<T, T>;
  using Direct = GemmLoops<T, Stored>;
  return {sizeof(T),
          sizeof(Stored),
          Plain::kLanes,
          Plain::kPanel,
          Plain::panels,
          Direct::stored_panels,
          Plain::dots,
          Direct::dots,
          Direct::pack,
          {widen_run<Half>, widen_run<BFloat>,
           sizeof(Stored) < sizeof(T) ? widen_run<Stored, T> : nullptr},
          Direct::panels,
          Plain::add_run};
}

}  // namespace opsmith
