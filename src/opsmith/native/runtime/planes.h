// Copies part of a convolution's image so that a vector's lanes can run along a line of windows.
// That suits a convolution with too few outputs to fill them, or whose result lies that way.
//
// There is a plane for each channel, each tap in depth and each remainder of a place by the stride.
// So a tap's pixels are adjacent from window to window, and padding is stored as zeros.
#pragma once
#include "patches.h"
#include "copy.h"

namespace opsmith {

struct Planes {
  static constexpr i64 kWindows = 1024, kWidest = 256, kFits = 96 << 10, kMostBytes = 512 << 10;

  // Sizes a part, or returns false if the planes would hold much that no window reads.
  bool plan(const Patches& x, i64 count, i64 lanes) {
    const auto& [deep, down, along] = x.axes;
    if (x.whole.transposed || along.windows < 8 || max(down.stride, along.stride) > 4 ||
        max(reach(down), reach(along)) > kWindows)
      return false;
    channels = count;
    phases = min(along.stride, reach(along) + 1);
    const i64 across = ceil_div(along.windows, down.windows > 1 ? kWidest : kWindows);
    const i64 room = ceil_div(ceil_div(along.windows, across), lanes) * lanes;
    width = min(room, along.windows);
    pitch = (room + reach(along) / along.stride) * x.size;
    for (lines = min(down.windows, kWindows / width);; lines--) {
      plane = ((lines - 1) * down.stride + reach(down) + 1) * pitch | 64;
      bytes = deep.taps * phases * channels * plane;
      if (bytes <= kFits || lines <= 2) return bytes <= kMostBytes;
    }
  }

  // Where the first window finds each row of the weights' pixel.
  void list_taps(const Patches& x, i64* taps) const {
    const auto& [deep, down, along] = x.axes;
    for (i64 k = 0, depth = x.depth(); k < depth; k += x.inputs) {
      i64 tap[Patches::kAxes];
      x.split_tap(k / x.inputs, tap);
      const i64 shift = tap[2] * along.dilation;
      const i64 first = (tap[0] * phases + shift % along.stride) * channels * plane +
                        tap[1] * down.dilation * pitch + shift / along.stride * x.size;
      for (i64 channel = 0; channel < x.inputs; channel++)
        taps[k + channel] = first + channel * plane;
    }
  }

  // For `count` lines of windows from `at`, and the channels from `channel` on.
  void fill(const Patches& x, char* to, const Patches::Window& at, i64 count, i64 channel) const {
    const auto& [deep, down, along] = x.axes;
    const i64 top = x.place(1, at.index[1], 0), size = x.size, step = along.stride * x.pitches[3];
    const i64 bottom = min(down.size, x.place(1, at.index[1] + count - 1, down.taps - 1) + 1);
    __builtin_memset(to, 0, bytes);
    for (i64 set = 0; set < deep.taps * phases; set++, to += channels * plane) {
      const i64 z = x.place(0, at.index[0], set / phases),
                left = x.place(2, at.index[2], 0) + set % phases;
      const i64 first = left < 0 ? ceil_div(-left, along.stride) : 0,
                end = min(pitch / size, ceil_div(along.size - left, along.stride));
      for (i64 y = max<i64>(top, 0); y < bottom && first < end && x.is_inside(0, z); y++) {
        const char* line = at.image + z * x.pitches[1] + y * x.pitches[2] + channel * size;
        copy_grid(size, {to + (y - top) * pitch + first * size, size, plane},
                  {(char*)line + left * x.pitches[3] + first * step, step, size}, channels,
                  end - first);
      }
    }
  }

  i64 lines, width;  // of a part, in windows
  i64 channels, phases;
  i64 pitch, plane, bytes;  // of a line, of a plane, and of all

 private:
  static i64 reach(const Patches::Axis& axis) { return (axis.taps - 1) * axis.dilation; }
};

}  // namespace opsmith
