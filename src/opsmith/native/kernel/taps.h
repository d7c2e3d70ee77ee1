// The inner loops of convolution that are not matmul's.
#pragma once
#include "gemm.h"

namespace opsmith {

// Lanes run along the channels.
template <class T> struct DepthwiseLoops {
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  using V = Vec<T, kLanes>;

  template <int Windows, class Count>
  OPS_INLINE void tile(const TapRun& r, i64 first, i64 channel, Count count) {
    const i64 at = channel * sizeof(T), stride = r.image_stride;
    const char *image = r.image + first * stride + at,
               *weights =
                   r.weights + (u64)at / kPackedBytes * r.column_stride + (u64)at % kPackedBytes;
    V sums[Windows] = {};
    for (const TapRun::Tap *tap = r.taps, *end = tap + r.tap_count; tap != end; tap++) {
      const V weight = load_bits<V>(weights + tap->weight, Full{});
      const char* pixel = image + tap->image;
      OPS_EACH (i, Windows) sums[i] = fma(load_bits<V>(pixel + i * stride, count), weight, sums[i]);
    }
    OPS_EACH (i, Windows) store_bits(r.sums + (first + i) * r.acc_stride + at, sums[i], Full{});
  }

  // The last tile of a run overlaps the one before it.
  template <int Windows> OPS_INLINE void tiles(const TapRun& r) {
    r.prefetch->burst_bytes *= Windows;
    for (i64 next = 0; next < r.windows; next += Windows) {
      const i64 first = next < r.windows - Windows ? next : r.windows - Windows;
      i64 channel = 0;
      for (; channel + kLanes <= r.channels; channel += kLanes) {
        prefetch_burst(r.prefetch);
        tile<Windows>(r, first, channel, Full{});
      }
      if (channel < r.channels) tile<Windows>(r, first, channel, int(r.channels - channel));
    }
    r.prefetch->burst_bytes /= Windows;
  }

  static void run(const TapRun& given) {
    const TapRun r = given;  // no store can change a copy
    if (r.windows % 8 == 0 || r.windows > 20) tiles<8>(r);
    else if (r.windows >= 4) tiles<4>(r);
    else tiles<1>(r);
  }
};

// Lanes run along the windows. A line's last vector spills into the next line's sums, which are
// stored after it.
template <class T> struct PlaneLoops {
  static constexpr int kLanes = kVectorBytes / sizeof(T), kVectors = kVectorBytes == 64 ? 4 : 3;
  static constexpr i64 kAccumulateK = 256;  // as in a matmul
  using V = Vec<T, kLanes>;

  template <int Outputs>
  static __attribute__((noinline)) void tile(const PlaneRun& r, i64 output, const i64* from,
                                             const i64* to) {
    const char *pixels[kVectors], *weights = r.weights + output * sizeof(T);
    OPS_EACH (j, kVectors) pixels[j] = r.image + from[j];
    V totals[Outputs][kVectors];
    for (i64 k = 0, depth = r.depth; k < depth; k += kAccumulateK) {
      V sums[Outputs][kVectors] = {};
      for (const i64 *tap = r.taps + k, *end = tap + live_count(depth - k, kAccumulateK);
           tap != end; tap++, weights += kPackedBytes) {
        V own[kVectors];
        OPS_EACH (j, kVectors) own[j] = load_bits<V>(pixels[j] + *tap, Full{});
        OPS_EACH (i, Outputs) {
          const V weight = load_bits<V>(weights + i * sizeof(T), One{});
          OPS_EACH (j, kVectors) accumulate(sums[i][j], own[j], weight);
        }
      }
      OPS_EACH (i, Outputs)
        OPS_EACH (j, kVectors) totals[i][j] = k ? totals[i][j] + sums[i][j] : sums[i][j];
    }
    char* row = r.sums + output * r.acc_stride;
    for (int i = 0; i < Outputs; i++, row += r.acc_stride)
      OPS_EACH (j, kVectors) store_bits(row + to[j], totals[i][j], Full{});
  }

  static void run(const PlaneRun& r) {
    for (i64 line = 0, window = 0; line < r.lines;) {
      i64 from[kVectors], to[kVectors];
      for (int j = 0; j < kVectors; j++) {
        const bool repeats = line == r.lines;
        from[j] = repeats ? from[j - 1] : line * r.line_stride + window * sizeof(T);
        to[j] = repeats ? to[j - 1] : (line * r.windows + window) * sizeof(T);
        if (!repeats && (window += kLanes) >= r.windows) line++, window = 0;
      }
      i64 output = 0;
      for (; output + 4 <= r.outputs; output += 4) tile<4>(r, output, from, to);
      if (r.outputs & 2) tile<2>(r, output, from, to);
      if (r.outputs & 1) tile<1>(r, r.outputs - 1, from, to);
    }
  }
};

// It interpolates at 0, at kA and kB of either sign, and at infinity. These lose less than 1 and 2.
// passes/pack.py turns the weights to match.
struct WinogradLoops {
  static constexpr int kLanes = kVectorBytes / 4, kIn = Winograd::kIn, kOut = Winograd::kOut;
  static constexpr f32 kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
  using V = Vec<f32, kLanes>;

  OPS_INLINE V plus(V x, f32 factor, V y) { return fma(splat<V>(factor), y, x); }

  template <class Read, class Write> OPS_INLINE void spread_line(Read read, Write write) {
    const V d0 = read(0), d1 = read(1), d2 = read(2), d3 = read(3), d4 = read(4), d5 = read(5);
    const V even_a = plus(d4, -kBB, d2), odd_a = plus(d3, -kBB, d1);
    const V even_b = plus(d4, -kAA, d2), odd_b = plus(d3, -kAA, d1);
    write(0, plus(even_a, -kAA, plus(d2, -kBB, d0)));
    write(1, plus(even_a, kA, odd_a));
    write(2, plus(even_a, -kA, odd_a));
    write(3, plus(even_b, kB, odd_b));
    write(4, plus(even_b, -kB, odd_b));
    write(5, plus(plus(d5, -kBB, d3), -kAA, odd_a));
  }

  template <class Read, class Write> OPS_INLINE void join_line(Read read, Write write) {
    const V m1 = read(1), m2 = read(2), m3 = read(3), m4 = read(4);
    const V even_a = m1 + m2, odd_a = m1 - m2, even_b = m3 + m4, odd_b = m3 - m4;
    write(0, read(0) + even_a + even_b);
    write(1, plus(odd_a * kA, kB, odd_b));
    write(2, plus(even_a * kAA, kBB, even_b));
    write(3, plus(plus(read(5), kAA * kA, odd_a), kBB * kB, odd_b));
  }

  // The channels are a multiple of every instruction set's lanes.
  static void spread(const char* const* pixels, char* to, i64 stride, i64 channels) {
    for (i64 at = 0; at < channels * 4; at += sizeof(V)) {
      V held[kIn][kIn];
      for (int x = 0; x < kIn; x++)
        spread_line([&](int y) { return load_bits<V>(pixels[y * kIn + x] + at, Full{}); },
                    [&](int y, V value) { held[y][x] = value; });
      for (int y = 0; y < kIn; y++)
        spread_line([&](int x) { return held[y][x]; },
                    [&](int x, V value) { *(V*)(to + (y * kIn + x) * stride + at) = value; });
    }
  }

  static void join(const char* from, i64 stride, char* to, i64 to_stride, i64 channels) {
    for (i64 at = 0; at < channels * 4; at += sizeof(V)) {
      V held[kOut][kIn];
      for (int x = 0; x < kIn; x++)
        join_line([&](int y) { return *(const V*)(from + (y * kIn + x) * stride + at); },
                  [&](int y, V value) { held[y][x] = value; });
      for (int y = 0; y < kOut; y++)
        join_line([&](int x) { return held[y][x]; },
                  [&](int x, V value) { *(V*)(to + (y * kOut + x) * to_stride + at) = value; });
    }
  }
};

}  // namespace opsmith
