// A planar (channels-first), padded copy of a patch of the image, so that lanes can run along a
// line of windows. That suits a convolution with too few output channels to fill a vector, or whose
// result is channels-first.
//
// The layout is [tap in depth][x modulo the stride][channel][y][x / stride]. So a tap's pixels are
// adjacent from window to window, and padding is stored as zeros.
#pragma once
#include "im2col.h"
#include "copy.h"

namespace opsmith {

struct Planes {
  static constexpr i64 kWindows = 1024, kWidest = 256, kFits = 96 << 10, kMostBytes = 512 << 10;

  // Sizes a patch, or returns false if the planes would hold much that no window reads.
  bool plan(const Im2col& x, i64 count, i64 lanes) {
    const auto& [d, h, w] = x.axes;
    if (x.whole.transposed || w.windows < 8 || max(h.stride, w.stride) > 4 ||
        max(extent(h), extent(w)) > kWindows)
      return false;
    channels = count;
    phases = min(w.stride, extent(w) + 1);
    const i64 tiles = ceil_div(w.windows, h.windows > 1 ? kWidest : kWindows);
    const i64 room = ceil_div(ceil_div(w.windows, tiles), lanes) * lanes;
    width = min(room, w.windows);
    pitch = (room + extent(w) / w.stride) * x.size;
    for (lines = min(h.windows, kWindows / width);; lines--) {
      plane = ((lines - 1) * h.stride + extent(h) + 1) * pitch | 64;
      bytes = d.taps * phases * channels * plane;
      if (bytes <= kFits || lines <= 2) return bytes <= kMostBytes;
    }
  }

  // The indirection table: for each k, the offset of the first window's pixel.
  void list_taps(const Im2col& x, i64* taps) const {
    const auto& [d, h, w] = x.axes;
    for (i64 k = 0, depth = x.gemm_k(); k < depth; k += x.inputs) {
      i64 tap[Im2col::kAxes];
      x.split_tap(k / x.inputs, tap);
      const i64 shift = tap[2] * w.dilation;
      const i64 first = (tap[0] * phases + shift % w.stride) * channels * plane +
                        tap[1] * h.dilation * pitch + shift / w.stride * x.size;
      for (i64 channel = 0; channel < x.inputs; channel++)
        taps[k + channel] = first + channel * plane;
    }
  }

  // Copies what `count` lines of windows from `at` read, in the channels from `channel` on.
  void fill(const Im2col& x, char* to, const Im2col::Window& at, i64 count, i64 channel) const {
    const auto& [d, h, w] = x.axes;
    const i64 top = x.position(1, at.index[1], 0), size = x.size, step = w.stride * x.pitches[3];
    const i64 bottom = min(h.size, x.position(1, at.index[1] + count - 1, h.taps - 1) + 1);
    __builtin_memset(to, 0, bytes);
    for (i64 set = 0; set < d.taps * phases; set++, to += channels * plane) {
      const i64 z = x.position(0, at.index[0], set / phases),
                left = x.position(2, at.index[2], 0) + set % phases;
      const i64 first = left < 0 ? ceil_div(-left, w.stride) : 0,
                end = min(pitch / size, ceil_div(w.size - left, w.stride));
      for (i64 y = max<i64>(top, 0); y < bottom && first < end && x.is_inside(0, z); y++) {
        const char* line = at.image + z * x.pitches[1] + y * x.pitches[2] + channel * size;
        copy_grid(size, {to + (y - top) * pitch + first * size, size, plane},
                  {(char*)line + left * x.pitches[3] + first * step, step, size}, channels,
                  end - first);
      }
    }
  }

  i64 lines, width;  // of a patch, in windows
  i64 channels, phases;
  i64 pitch, plane, bytes;  // of a line, of a plane, and of all

 private:
  static i64 extent(const Im2col::Axis& axis) { return (axis.taps - 1) * axis.dilation; }
};

}  // namespace opsmith
