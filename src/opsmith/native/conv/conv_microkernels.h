// Microkernels for direct convolution, and Winograd's transforms. Images have their channels last.
//
//   Depthwise: lanes are channels            Planar: lanes are windows, over planes.h's copy
//     for each 7 windows                       for each 3 or 4 vectors of windows
//       for each vector of channels              for each 4 output channels
//         for each tap                             for each tap and input channel
//           acc[window] += pixel * weight            acc[output][vector] += pixels * weight
#pragma once
#include "gemm.h"

namespace opsmith {

// T is the type of the accumulators and of the weights, and Stored is the image's.
template <class T, class Stored> struct Depthwise {
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  using V = Vec<T, kLanes>;

  static constexpr int kWindows = DepthwiseArgs::kWindows;

  // A row of Taps slides over the pixels, Stride at a time. With one tap, any stride will do.
  template <int Taps, int Stride, class Count>
  OPS_INLINE void microkernel(const DepthwiseArgs& r, i64 first, i64 channel, Count count) {
    const i64 at = channel * sizeof(T), step = Taps > 1 ? 1 : r.stride,
              pitch = step * r.pixel_stride;
    const char *image = r.image + first * r.stride * r.pixel_stride + channel * sizeof(Stored),
               *weights =
                   r.weights + (u64)at / kPackedBytes * r.panel_stride + (u64)at % kPackedBytes;
    V acc[kWindows] = {};
    for (const DepthwiseArgs::Tap *tap = r.taps, *end = tap + r.tap_count; tap != end; tap++) {
      V row[Taps];
      OPS_EACH (k, Taps) row[k] = load_bits<V>(weights + tap->weight + k * kPackedBytes, count);
      const char* pixel = image + tap->image;
      u64 position = tap->position + first * r.stride;
      OPS_EACH (j, (kWindows - 1) * Stride + Taps) {
        if (Taps == 1 && first + j >= r.windows) break;
        if (__builtin_expect(position < u64(r.width), true)) {
          const V x = widened<Stored, V>(pixel, count);
          OPS_EACH (k, Taps)
            if (j >= k && (j - k) % Stride == 0 && (j - k) / Stride < kWindows)
              accumulate(acc[(j - k) / Stride], x, row[k]);
        }
        pixel += pitch, position += step;
        asm("" : "+r"(pixel), "+r"(position));  // or GCC precomputes them all, and spills them
      }
    }
    char* to = r.acc + first * r.acc_stride + at;
    OPS_EACH (i, kWindows) {
      if (first + i < r.windows) store_bits(to, acc[i], Full{});
      to += r.acc_stride;
      asm("" : "+r"(to));
    }
  }

  template <int Taps, int Stride> static void sweep(const DepthwiseArgs& given) {
    const DepthwiseArgs r = given;  // a local copy cannot alias the stores
    for (i64 first = 0; first < r.windows; first += kWindows) {
      i64 channel = 0;
      for (; channel + kLanes <= r.channels; channel += kLanes) {
        prefetch_burst(r.prefetch);
        microkernel<Taps, Stride>(r, first, channel, Full{});
      }
      if (channel < r.channels)
        microkernel<Taps, Stride>(r, first, channel, int(r.channels - channel));
    }
  }

  static void run(const DepthwiseArgs& r) {
    if (r.row_taps == 3) return r.stride == 1 ? sweep<3, 1>(r) : sweep<3, 2>(r);
    if (r.row_taps == 5) return sweep<5, 1>(r);
    return r.row_taps == 7 ? sweep<7, 1>(r) : sweep<1, 1>(r);
  }
};

// A line's last vector overruns into the next line's results, which are stored after it.
template <class T> struct Planar {
  static constexpr int kLanes = kVectorBytes / sizeof(T), kVectors = kVectorBytes == 64 ? 4 : 3;
  static constexpr i64 kAccumulateK = 256;  // as in strips.h
  using V = Vec<T, kLanes>;

  template <int Outputs>
  static __attribute__((noinline)) void microkernel(const PlanarArgs& r, i64 output,
                                                    const i64* from, const i64* to) {
    const char *pixels[kVectors], *weights = r.weights + output * sizeof(T);
    OPS_EACH (j, kVectors) pixels[j] = r.image + from[j];
    V totals[Outputs][kVectors];
    for (i64 k = 0, kc = r.k; k < kc; k += kAccumulateK) {
      V acc[Outputs][kVectors] = {};
      for (const i64 *tap = r.taps + k, *end = tap + live_count(kc - k, kAccumulateK); tap != end;
           tap++, weights += kPackedBytes) {
        V inputs[kVectors];
        OPS_EACH (j, kVectors) inputs[j] = load_bits<V>(pixels[j] + *tap, Full{});
        OPS_EACH (i, Outputs) {
          const V weight = load_bits<V>(weights + i * sizeof(T), One{});
          OPS_EACH (j, kVectors) accumulate(acc[i][j], inputs[j], weight);
        }
      }
      OPS_EACH (i, Outputs)
        OPS_EACH (j, kVectors) totals[i][j] = k ? totals[i][j] + acc[i][j] : acc[i][j];
    }
    char* row = r.acc + output * r.acc_stride;
    for (int i = 0; i < Outputs; i++, row += r.acc_stride)
      OPS_EACH (j, kVectors) store_bits(row + to[j], totals[i][j], Full{});
  }

  static void run(const PlanarArgs& r) {
    for (i64 line = 0, window = 0; line < r.lines;) {
      i64 from[kVectors], to[kVectors];
      for (int j = 0; j < kVectors; j++) {
        const bool repeats = line == r.lines;
        from[j] = repeats ? from[j - 1] : line * r.line_stride + window * sizeof(T);
        to[j] = repeats ? to[j - 1] : (line * r.windows + window) * sizeof(T);
        if (!repeats && (window += kLanes) >= r.windows) line++, window = 0;
      }
      i64 output = 0;
      for (; output + 4 <= r.outputs; output += 4) microkernel<4>(r, output, from, to);
      if (r.outputs & 2) microkernel<2>(r, output, from, to);
      if (r.outputs & 1) microkernel<1>(r, r.outputs - 1, from, to);
    }
  }
};

template <class T, class Stored> constexpr DirectConv make_direct_conv() {
  DirectConv direct{.depthwise = Depthwise<T, Stored>::run, .image_size = sizeof(Stored)};
  if constexpr (sizeof(T) == sizeof(Stored)) direct.planar = Planar<T>::run;
  return direct;
}

// The interpolation points are 0, +-kA, +-kB and infinity, which lose less accuracy than the usual
// 1 and 2. passes/pack.py has the filter transform to match.
struct WinogradTransforms {
  static constexpr int kLanes = kVectorBytes / 4, kIn = Winograd::kIn, kOut = Winograd::kOut;
  static constexpr f32 kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
  using V = Vec<f32, kLanes>;

  OPS_INLINE V add_scaled(V x, f32 factor, V y) { return fma(splat<V>(factor), y, x); }

  template <class Read, class Write> OPS_INLINE void input_1d(Read read, Write write) {
    const V d0 = read(0), d1 = read(1), d2 = read(2), d3 = read(3), d4 = read(4), d5 = read(5);
    const V even_a = add_scaled(d4, -kBB, d2), odd_a = add_scaled(d3, -kBB, d1);
    const V even_b = add_scaled(d4, -kAA, d2), odd_b = add_scaled(d3, -kAA, d1);
    write(0, add_scaled(even_a, -kAA, add_scaled(d2, -kBB, d0)));
    write(1, add_scaled(even_a, kA, odd_a));
    write(2, add_scaled(even_a, -kA, odd_a));
    write(3, add_scaled(even_b, kB, odd_b));
    write(4, add_scaled(even_b, -kB, odd_b));
    write(5, add_scaled(add_scaled(d5, -kBB, d3), -kAA, odd_a));
  }

  template <class Read, class Write> OPS_INLINE void output_1d(Read read, Write write) {
    const V m1 = read(1), m2 = read(2), m3 = read(3), m4 = read(4);
    const V even_a = m1 + m2, odd_a = m1 - m2, even_b = m3 + m4, odd_b = m3 - m4;
    write(0, read(0) + even_a + even_b);
    write(1, add_scaled(odd_a * kA, kB, odd_b));
    write(2, add_scaled(even_a * kAA, kBB, even_b));
    write(3, add_scaled(add_scaled(read(5), kAA * kA, odd_a), kBB * kB, odd_b));
  }

  // The channels are a multiple of every instruction set's lanes.
  static void transform_input(const char* const* pixels, char* to, i64 stride, i64 channels) {
    for (i64 at = 0; at < channels * 4; at += sizeof(V)) {
      V columns[kIn][kIn];
      for (int x = 0; x < kIn; x++)
        input_1d([&](int y) { return load_bits<V>(pixels[y * kIn + x] + at, Full{}); },
                 [&](int y, V value) { columns[y][x] = value; });
      for (int y = 0; y < kIn; y++)
        input_1d([&](int x) { return columns[y][x]; },
                 [&](int x, V value) { *(V*)(to + (y * kIn + x) * stride + at) = value; });
    }
  }

  static void transform_output(const char* from, i64 stride, char* to, i64 to_stride,
                               i64 channels) {
    for (i64 at = 0; at < channels * 4; at += sizeof(V)) {
      V columns[kOut][kIn];
      for (int x = 0; x < kIn; x++)
        output_1d([&](int y) { return *(const V*)(from + (y * kIn + x) * stride + at); },
                  [&](int y, V value) { columns[y][x] = value; });
      for (int y = 0; y < kOut; y++)
        output_1d([&](int x) { return columns[y][x]; },
                  [&](int x, V value) { *(V*)(to + (y * kOut + x) * to_stride + at) = value; });
    }
  }
};

}  // namespace opsmith
