// Implicit im2col: sees a dense, channels-last image as the A of a GEMM, without building it whole.
#pragma once
#include "copy.h"
#include "host.h"

namespace opsmith {

// ir/convolution.py writes these words. An axis that is not used has size 1.
struct Geometry {
  static constexpr int kAxes = kConvolutionAxes, kLast = kAxes - 1;
  i64 channels, groups, transposed;
  struct Axis {
    i64 size, taps, stride, dilation, padding;
  } axes[kAxes];

  i64 taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
};

// A matrix with a row for each window, and a column for each tap and channel of one group. A
// transposed convolution is split into phases: output positions that are equal modulo the stride
// use the same taps, so each phase is a plain convolution.
struct Im2col {
  static constexpr int kAxes = Geometry::kAxes, kLast = Geometry::kLast;

  static constexpr i64 kOverrun = 32;  // `pack` rounds a shorter copy up to this, given room

  struct Axis : Geometry::Axis {
    i64 windows, first_tap, tap_step;
  };

  // A window: its image, and its index along each axis.
  struct Window {
    const char* image;
    i64 index[kAxes];
  };

  Im2col(const Geometry& geometry, const char* image, i64 size, const i64* out_sizes,
         const i64* phase)
      : whole(geometry), data(image), size(size), inputs(geometry.channels / geometry.groups) {
    pitches[kLast + 1] = geometry.channels * size;
    for (int d = kLast; d >= 0; d--) {
      const Geometry::Axis& given = geometry.axes[d];
      pitches[d] = pitches[d + 1] * given.size;
      axes[d] = geometry.transposed ? phase_of(given, out_sizes[d], phase[d])
                                    : Axis{given, out_sizes[d], 0, 1};
      is_pointwise &= axes[d].taps == 1 && axes[d].stride == 1 && axes[d].padding == 0 &&
                      axes[d].windows == given.size;
      skips_taps |= axes[d].taps != given.taps;
    }
  }

  i64 windows() const { return axes[0].windows * axes[1].windows * axes[2].windows; }
  i64 gemm_k() const { return axes[0].taps * axes[1].taps * axes[2].taps * inputs; }

  Window window(i64 row) const {
    Window found;
    for (int d = kLast; d >= 0; row /= axes[d--].windows) found.index[d] = row % axes[d].windows;
    found.image = data + row * pitches[0];
    return found;
  }

  void advance(Window& window, i64 count) const {
    window.index[kLast] += count;
    for (int d = kLast; d >= 0 && window.index[d] == axes[d].windows; d--) {
      window.index[d] = 0;
      if (d) window.index[d - 1]++;
      else window.image += pitches[0];
    }
  }

  i64 position(int d, i64 window, i64 tap) const {
    return window * axes[d].stride - axes[d].padding + tap * axes[d].dilation;
  }
  bool is_inside(int d, i64 position) const { return (u64)position < (u64)axes[d].size; }

  // The pixels of a line that this many adjacent windows reach over.
  i64 span(i64 windows) const {
    const Axis& last = axes[kLast];
    return (windows - 1) * last.stride +
           max<i64>(last.taps - 1, 0) * max(last.dilation, -last.dilation) + 1;
  }

  // Copies one group's channels of `count` pixels, with zeros for padding. The first is at `from`,
  // which is `position` along its line, and `sign` is the way that they go.
  void copy_line(char* to, const char* from, i64 position, i64 sign, i64 count) const {
    const i64 inward = sign > 0 ? position : axes[kLast].size - 1 - position;
    const i64 begin = min(max<i64>(-inward, 0), count),
              end = max(begin, min(axes[kLast].size - inward, count));
    const i64 pixel = inputs * size, step = sign * pitches[kAxes];
    __builtin_memset(to, 0, begin * pixel);
    __builtin_memset(to + end * pixel, 0, (count - end) * pixel);
    const bool is_dense = step == pixel;
    copy_grid(size, {to + begin * pixel, size, pixel}, {(char*)from + begin * step, size, step},
              is_dense ? 1 : end - begin, is_dense ? (end - begin) * inputs : inputs);
  }

  void split_tap(i64 tap, i64* each) const {
    for (int d = kLast; d >= 0; tap /= axes[d--].taps) each[d] = tap % axes[d].taps;
  }

  // A tap's flat index in the weights, of which a phase uses only some.
  i64 weight_tap(const i64* each) const {
    i64 tap = 0;
    for (int d = 0; d < kAxes; d++)
      tap = tap * whole.axes[d].taps + axes[d].first_tap + each[d] * axes[d].tap_step;
    return tap;
  }

  i64 weight_row(i64 k) const {
    i64 tap[kAxes];
    split_tap(k / inputs, tap);
    return weight_tap(tap) * inputs + k % inputs;
  }

  // Visits each tap of a window whose line is in the image, with its byte offset there, its
  // position along the line, and its `weight_tap`. Along the line it goes `step` taps at a time.
  template <class Visit> void each_tap(const Window& at, i64 step, Visit visit) const {
    i64 tap[kAxes], found[kAxes];
    auto is_in = [&](int d) { return is_inside(d, found[d] = position(d, at.index[d], tap[d])); };
    for (tap[0] = 0; tap[0] < axes[0].taps; tap[0]++)
      for (tap[1] = 0; tap[1] < axes[1].taps && is_in(0); tap[1]++)
        for (tap[2] = 0; tap[2] < axes[2].taps && is_in(1); tap[2] += step) {
          found[2] = position(2, at.index[2], tap[2]);
          visit(found[0] * pitches[1] + found[1] * pitches[2] + found[2] * pitches[3], found[2],
                weight_tap(tap));
        }
  }

  // Copies `rows` by `count` of the matrix, from `row` and `k` on. Padding gives bytes of `fill`.
  void pack(char* to, i64 pitch, i64 group, i64 row, i64 rows, i64 k, i64 count) const {
    const Axis& last = axes[kLast];
    const bool taps_adjacent = last.dilation == 1 && whole.groups == 1;  // and so copied as one run
    const Window first = window(row);
    const char* const row_end = to + pitch;
    for (const i64 end = k + count; k < end;) {
      i64 tap[kAxes];
      split_tap(k / inputs, tap);
      const i64 channel = k % inputs,
                length =
                    min(end - k, (taps_adjacent ? last.taps - tap[kLast] : 1) * inputs - channel),
                bytes = length * size, step = last.stride * pitches[kAxes];
      const bool overruns = bytes <= kOverrun && to + kOverrun <= row_end;
      Window at = first;
      for (i64 done = 0, run; done < rows; done += run, advance(at, run)) {
        run = min(rows - done, last.windows - at.index[kLast]);
        const i64 z = position(0, at.index[0], tap[0]), y = position(1, at.index[1], tap[1]);
        const i64 limit = is_inside(0, z) && is_inside(1, y) ? pitches[kLast] : 0;
        const char* line = at.image + (limit ? z * pitches[1] + y * pitches[2] : 0);
        i64 x = position(kLast, at.index[kLast], tap[kLast]) * pitches[kAxes] +
                (group * inputs + channel) * size;
        for (char *out = to + done * pitch, *stop = out + run * pitch; out != stop;
             out += pitch, x += step) {
          if (overruns && x >= 0 && x + kOverrun <= limit) {
            __builtin_memcpy(out, line + x, kOverrun);
            continue;
          }
          const i64 low = max<i64>(-x, 0), high = min(limit - x, bytes);
          if (high - low < bytes) __builtin_memset(out, fill, bytes);
          // Not memcpy: a built library links it unversioned, and so gets glibc's old, slow one.
          if (low < high) __builtin_memmove(out + low, line + x + low, high - low);
        }
      }
      to += bytes;
      k += length;
    }
  }

  const Geometry& whole;
  const char* data;
  const i64 size, inputs;
  i64 pitches[kAxes + 1];  // of an image, and then of a step along each axis
  Axis axes[kAxes];
  bool is_pointwise = true;  // a 1x1 convolution, whose image is the matrix already
  bool skips_taps = false;
  int fill = 0;

 private:
  static Axis phase_of(const Geometry::Axis& given, i64 out_sizes, i64 phase) {
    const auto [size, taps, stride, dilation, padding] = given;
    i64 first = 0, step = 1;
    while (first < taps && (phase + padding - first * dilation) % stride) first++;
    while (step * dilation % stride) step++;
    return {{size, ceil_div(taps - first, step), 1, -step * dilation / stride,
             (first * dilation - phase - padding) / stride},
            ceil_div(out_sizes - phase, stride),
            first,
            step};
  }
};

}  // namespace opsmith
