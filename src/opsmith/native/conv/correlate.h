// A convolution's backward pass for its weights, as a GEMM: the transposed cotangent times the
// image's im2col matrix. So M is the output channels, N the taps and input channels, and K the
// windows. Both are packed a block at a time, and the caller sums the split-K results.
#pragma once
#include "im2col.h"
#include "space.h"

namespace opsmith {

// Dimensions are the split-K ranges, the output channels, the spatial axes, last first, and the
// images. Operands are the image, the cotangent and the result, which are all dense.
class Correlate {
 public:
  static int run(const Gemm& gemm, const Geometry& geometry, Space& space, Host& host) {
    while (space.rank < Geometry::kAxes + 3) space.insert_unit(space.rank - 1);
    const i64 out_sizes[] = {space.shape[4], space.shape[3], space.shape[2]};
    Correlate self{gemm, space, {geometry, space.data[0], gemm.acc_size, out_sizes, nullptr}, host};
    const i64 n = self.im2col.gemm_k();
    const f64 cost = 0.5 * space.count(1, space.rank) * n / gemm.lanes;
    const int threads = host.threads_for(cost);
    self.memory = host.scratch(host, threads * self.scratch_bytes());
    if (!self.memory) return kNoMemory;
    const i64 tasks = ceil_div(n, kNC) * ceil_div(self.outputs(), kMC);
    return host.run(work, &self, space.shape[0] * geometry.groups * tasks, cost, threads);
  }

  static constexpr i64 kKC = 128, kMC = 192, kNC = 320;

  const Gemm& gemm;
  const Space& space;
  const Im2col im2col;
  Host& host;
  char* memory;

 private:
  i64 outputs() const { return space.shape[1] / im2col.whole.groups; }
  i64 scratch_bytes() const { return kKC * (kMC + kNC) * gemm.acc_size; }

  static int work(const void* self, i64 begin, i64 end, int thread) {
    for (i64 index = begin; index < end; index++)
      if (int status = ((const Correlate*)self)->run_task(index, thread)) return status;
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
