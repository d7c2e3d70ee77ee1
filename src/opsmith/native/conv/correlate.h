// A convolution's backward pass for its weights, as a GEMM: the transposed cotangent times the
// image's im2col matrix. So M is the output channels, N the taps and input channels, and K the
// windows. Both are packed a block at a time, and the caller sums the split-K results.
//
// A depthwise one would have an M of 1. It runs as a depthwise convolution instead, whose weights
// are the cotangent, and whose windows are the taps along the last axis.
#pragma once
#include "im2col.h"
#include "space.h"

namespace opsmith {

// Dimensions are the split-K ranges, the output channels, the spatial axes, last first, and the
// images. Operands are the image, the cotangent and the result, which are all dense.
class Correlate {
 public:
  static int run(const Gemm& gemm, const DirectConv* direct, const Geometry& geometry, Space& space,
                 Host& host) {
    while (space.rank < Geometry::kAxes + 3) space.insert_unit(space.rank - 1);
    const i64 out_sizes[] = {space.shape[4], space.shape[3], space.shape[2]};
    Correlate self{
        gemm, direct, space, {geometry, space.data[0], gemm.acc_size, out_sizes, nullptr}, host};
    const i64 n = self.im2col.gemm_k();
    const f64 cost = 0.5 * space.count(1, space.rank) * n / gemm.lanes;
    const int threads = host.threads_for(cost);
    self.memory = host.scratch(host, threads * self.scratch_bytes());
    if (!self.memory) return kNoMemory;
    if (self.is_depthwise())
      return host.run(work, &self, space.shape[0] * ceil_div(geometry.groups, self.channels()),
                      cost, threads);
    const i64 tasks = ceil_div(n, kNC) * ceil_div(self.outputs(), kMC);
    return host.run(work, &self, space.shape[0] * geometry.groups * tasks, cost, threads);
  }

  static constexpr i64 kKC = 128, kMC = 192, kNC = 320;

  const Gemm& gemm;
  const DirectConv* direct;
  const Space& space;
  const Im2col im2col;
  Host& host;
  char* memory;

 private:
  i64 outputs() const { return space.shape[1] / im2col.whole.groups; }
  bool is_depthwise() const { return direct && im2col.inputs == 1 && outputs() == 1; }
  i64 channels() const { return 4 * gemm.lanes; }  // of a depthwise task
  i64 scratch_bytes() const {
    if (!is_depthwise()) return kKC * (kMC + kNC) * gemm.acc_size;
    const i64 rows = im2col.gemm_k() + im2col.axes[Im2col::kLast].taps;
    return aligned(rows * channels() * gemm.acc_size + kKC * sizeof(DepthwiseArgs::Tap));
  }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const Correlate& self = *(const Correlate*)context;
    for (i64 index = begin; index < end; index++)
      if (int status = self.is_depthwise() ? self.run_depthwise(index, thread)
                                           : self.run_task(index, thread))
        return status;
    return 0;
  }

  int run_depthwise(i64 index, int thread) const {
    constexpr int kLast = Im2col::kLast;
    const Im2col::Axis& last = im2col.axes[kLast];
    const i64 size = gemm.acc_size, all = space.count(2, space.rank), groups = space.shape[1];
    const i64 channel = next_digit(index, ceil_div(groups, channels())) * channels(), split = index;
    const i64 cols = min(channels(), groups - channel), pitch = channels() * size,
              n = im2col.gemm_k();
    char *const sums = memory + thread * scratch_bytes(), *const acc = sums + n * pitch;
    auto* const taps = (DepthwiseArgs::Tap*)(acc + last.taps * pitch);
    __builtin_memset(sums, 0, (n + last.taps) * pitch);
    const i64 end = all * (split + 1) / space.shape[0];
    for (i64 window = all * split / space.shape[0], run; window < end; window += run) {
      if (host.is_stopped()) return kStopped;
      const Im2col::Window at = im2col.window(window);
      run = min(min(end - window, kKC), last.windows - at.index[kLast]);
      const i64 first = im2col.position(kLast, at.index[kLast], 0);
      for (i64 i = 0; i < run; i++)
        taps[i] = {i * last.stride * groups * size, i * groups * size, first + i * last.stride};
      // The line's other taps are the call's windows.
      im2col.each_tap(at, last.taps, [&](i64 offset, i64, i64 tap) {
        direct->depthwise({.taps = taps,
                           .tap_count = run,
                           .row_taps = 1,
                           .windows = last.taps,
                           .channels = cols,
                           .stride = last.dilation,
                           .width = last.size,
                           .image = at.image + offset + channel * size,
                           .weights = space.data[1] + (window * groups + channel) * size,
                           .acc = acc,
                           .pixel_stride = groups * size,
                           .panel_stride = kPackedBytes,
                           .acc_stride = pitch});
        gemm.add(sums + tap * pitch, acc, last.taps * channels());
      });
    }
    char* const result = space.data[2] + (split * groups + channel) * n * size;
    copy_grid(size, {result, size, n * size}, {sums, pitch, size}, cols, n);
    return 0;
  }

  int run_task(i64 index, int thread) const {
    const i64 n = im2col.gemm_k(), size = gemm.acc_size, all = space.count(2, space.rank);
    const i64 col = next_digit(index, ceil_div(n, kNC)) * kNC,
              row = next_digit(index, ceil_div(outputs(), kMC)) * kMC;
    const i64 group = next_digit(index, im2col.whole.groups), split = index,
              output = group * outputs() + row;
    const i64 first = all * split / space.shape[0], end = all * (split + 1) / space.shape[0];
    const i64 cols = min(kNC, n - col), pitch = aligned(cols * size);
    char *a = memory + thread * scratch_bytes(), *b = a + kKC * kMC * size;
    GemmArgs p{.a = a,
               .b = b,
               .c = space.data[2] + ((split * space.shape[1] + output) * n + col) * size,
               .a_stride = kKC * size,
               .b_stride = pitch,
               .b_panel_stride = gemm.nr * size,
               .b_vector_stride = gemm.lanes * size,
               .c_stride = n * size,
               .m = min(kMC, outputs() - row),
               .n = cols};
    for (i64 window = first; window == first || window < end; window += kKC, p.accumulate = true) {
      if (host.is_stopped()) return kStopped;
      if ((p.k = min(kKC, end - window))) {
        const Grid cotangent{space.data[1], size, space.shape[1] * size};
        copy_grid(size, {a, size, p.a_stride}, cotangent.from(window, output).transposed(), p.m,
                  p.k);
        im2col.pack(b, pitch, group, window, p.k, col, cols);
      }
      gemm.multiply(p);
    }
    return 0;
  }
};

}  // namespace opsmith
