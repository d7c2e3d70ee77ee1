// Runs a program's steps on a microcontroller: in plain loops, with no buffer and no thread.
#pragma once
#include "chain.h"
#include "im2col.h"
#include "program.h"

namespace opsmith {

// A position in a Space, and where each operand is there.
class Walk {
 public:
  explicit Walk(const Space& space) : space_(space) {
    __builtin_memcpy(data, space.data, sizeof data);
  }

  // Sizes fit in an int here. A dimension past the last has one position.
  int size(int d) const { return d < space_.rank ? space_.shape[d] : 1; }
  int stride(int d, int k) const { return d < space_.rank ? space_.strides[d][k] : 0; }

  __attribute__((noinline)) bool is_empty(int begin, int end = kMaxRank) const {
    while (begin < end && size(begin)) begin++;
    return begin < end;
  }

  // Steps like an odometer in dimensions [begin, end). Returns false when it wraps to the start.
  __attribute__((noinline)) bool next(int begin, int end = kMaxRank) {
    for (int d = begin; d < end; d++) {
      const int steps = index[d] + 1 < size(d) ? 1 : -index[d];
      index[d] += steps;
      for (int k = 0; k < space_.operands; k++) data[k] += steps * stride(d, k);
      if (steps > 0) return true;
    }
    return false;
  }

  char* data[kMaxOperands];
  int index[kMaxRank] = {};

 private:
  const Space& space_;
};

struct BareSteps {
  int map(Step& s) { return run(s.unit<OneLane>(0), s.space, 1); }
  int reduce(Step& s) { return run(s.unit<OneLane>(0), s.space, s.parameters[1]); }

  // Runs each pass over the first `folded` dimensions, for each position of the others.
  static int run(const OneLane& kernel, const Space& space, int folded) {
    Walk at(space);
    if (at.is_empty(folded)) return 0;
    const bool is_empty = at.is_empty(0, folded);
    u64 results[kMaxOperands];
    char* data[kMaxOperands];
    i64 strides[kMaxOperands];
    do {
      for (const OneLane::Pass* pass = kernel.passes; pass < kernel.passes + kernel.count; pass++) {
        Tile tile{!pass->sweeps || !folded ? 1 : is_empty ? 0 : at.size(0), 1, data, strides};
        do {
          for (int arg = 0; arg < pass->count; arg++) {
            const int k = pass->operands[arg];
            data[arg] = k < space.operands ? at.data[k] : (char*)(results + k);
            strides[arg] = k < space.operands ? at.stride(0, k) : 0;
          }
          if (int status = pass->loop(&tile)) return status;
          tile.first += tile.rows;
          tile.continues = true;
        } while (pass->sweeps && !is_empty && at.next(1, folded));
      }
    } while (at.next(folded));
    return 0;
  }

  // Dimension 0 is K. `add(at, acc)` adds one result's dot product to its accumulator.
  template <class Add> static int dot_products(const Step& s, Add add) {
    static const i64 kNoStrides[kMaxOperands] = {};
    Walk at(s.space);
    if (at.is_empty(1)) return 0;
    char* data[kMaxOperands];
    const Tile tile{.rows = 1, .cols = 1, .data = data, .row_strides = kNoStrides};
    do {
      u64 acc = 0;
      add(at, data[0] = (char*)&acc);
      for (int k = 2; k < s.space.operands; k++) data[k - 1] = at.data[k];
      if (int status = s.unit<OneLane>(0).passes->loop(&tile)) return status;
    } while (at.next(1));
    return 0;
  }

  int matmul(Step& s) {
    return dot_products(s, [&](const Walk& at, char* acc) {
      s.unit<Dot>(1).add(acc, at.data[0], at.stride(0, 0), at.data[1], at.stride(0, 1), at.size(0));
    });
  }

  // After K come the output channels, the spatial axes, last first, and the images.
  int convolution(Step& s) {
    const Geometry geometry = s.words<Geometry>(2);
    const Dot& dot = s.unit<Dot>(1);
    const char fill = s.parameters[2 + sizeof geometry / sizeof(i64)];  // of an image of bytes
    const int channels = geometry.channels, inputs = channels / int(geometry.groups),
              outputs = s.space.shape[1], each = outputs / int(geometry.groups),
              taps = geometry.taps(), images = s.space.rank - 1;
    return dot_products(s, [&](const Walk& at, char* acc) {
      for (int tap = 0; tap < taps; tap++) {
        int pixel = 0, pitch = 1, rest = tap, d = 2;
        for (; d < images; d++) {
          const Geometry::Axis& axis = geometry.axes[Geometry::kLast + 2 - d];
          const int size = axis.size, stride = axis.stride,
                    offset = rest % int(axis.taps) * int(axis.dilation) - int(axis.padding),
                    position = geometry.transposed ? (at.index[d] - offset) / stride
                                                   : at.index[d] * stride + offset;
          if (position < 0 || position >= size) break;
          if (geometry.transposed && position * stride + offset != at.index[d]) break;
          pixel += position * pitch;
          pitch *= size;
          rest /= int(axis.taps);
        }
        const bool pads = d < images;
        if (pads && !fill) continue;
        const int first =
            (pixel + at.index[images] * pitch) * channels + at.index[1] / each * inputs;
        dot.add(acc, pads ? &fill : at.data[0] + first * dot.left_size, pads ? 0 : dot.left_size,
                at.data[1] + (tap * inputs * outputs + at.index[1]) * dot.right_size,
                outputs * dot.right_size, inputs);
      }
    });
  }

  int chain(Step& s) { return run_chain(s.unit<Chain>(0), s.space); }

  // Its operands are those of take.h.
  int take(Step& s) {
    Walk at(s.space);
    if (at.is_empty(0)) return 0;
    const i64 length = s.parameters[1];
    do {
      const i64 given = *(const i64*)at.data[1],
                index = given < 0 ? given + length * s.parameters[3] : given;
      if (index < 0 || index >= length) return 1;
      __builtin_memcpy(at.data[2], at.data[0] + int(index) * int(s.parameters[2]), s.parameters[0]);
    } while (at.next(0));
    return 0;
  }

  int routine(Step& s) {
    Walk at(s.space);
    if (at.is_empty(0)) return 0;
    Line line{.count = at.size(0), .length = s.parameters[1], .stride = s.parameters[2]};
    do {
      for (int k = 0; k < s.space.operands; k++) {
        line.data[k] = at.data[k];
        line.strides[k] = at.stride(0, k);
      }
      if (int status = s.unit<Routine>(0).run(line)) return status;
    } while (at.next(1));
    return 0;
  }

  // The build refuses these.
  int attention(Step&) { return kUnknownStep; }
  int correlation(Step&) { return kUnknownStep; }
  int sparse(Step&) { return kUnknownStep; }
  int quantised(Step&) { return kUnknownStep; }
  int grouped(Step&) { return kUnknownStep; }
};

}  // namespace opsmith
