// Runs the gradient of a convolution's weights: a matmul whose depth is the windows.
#pragma once
#include "patches.h"
#include "space.h"

namespace opsmith {

// Dimensions are the parts, the outputs, the places, last first, and the images. Operands are the
// image, the cotangent and the result, which are all dense.
class Correlate {
 public:
  static int run(const Gemm& gemm, const Geometry& geometry, Space& space, Host& host) {
    while (space.rank < Geometry::kAxes + 3) space.insert_unit(space.rank - 1);
    const i64 places[] = {space.shape[4], space.shape[3], space.shape[2]};
    Correlate self{gemm, space, {geometry, space.data[0], gemm.acc_size, places, nullptr}, host};
    const i64 depth = self.patches.depth();
    const f64 cost = 0.5 * space.count(1, space.rank) * depth / gemm.lanes;
    const int threads = host.threads_for(cost);
    self.memory = host.scratch(host, threads * self.own_bytes());
    if (!self.memory) return kNoMemory;
    const i64 blocks = ceil_div(depth, kCols) * ceil_div(self.outputs(), kRows);
    return host.run(work, &self, space.shape[0] * geometry.groups * blocks, cost, threads);
  }

  static constexpr i64 kWindows = 128, kRows = 192, kCols = 320;  // of a block

  const Gemm& gemm;
  const Space& space;
  const Patches patches;
  Host& host;
  char* memory;

 private:
  i64 outputs() const { return space.shape[1] / patches.whole.groups; }
  i64 own_bytes() const { return kWindows * (kRows + kCols) * gemm.acc_size; }

  static int work(const void* self, i64 begin, i64 end, int thread) {
    for (i64 block = begin; block < end; block++)
      if (int status = ((const Correlate*)self)->run_block(block, thread)) return status;
    return 0;
  }

  int run_block(i64 index, int thread) const {
    const i64 depth = patches.depth(), size = gemm.acc_size, all = space.count(2, space.rank);
    const i64 col = next_digit(index, ceil_div(depth, kCols)) * kCols,
              row = next_digit(index, ceil_div(outputs(), kRows)) * kRows;
    const i64 group = next_digit(index, patches.whole.groups), part = index,
              output = group * outputs() + row;
    const i64 first = all * part / space.shape[0], end = all * (part + 1) / space.shape[0];
    const i64 cols = min(kCols, depth - col), pitch = aligned(cols * size);
    char *left = memory + thread * own_bytes(), *right = left + kWindows * kRows * size;
    GemmArgs p{left,
               right,
               space.data[2] + ((part * space.shape[1] + output) * depth + col) * size,
               kWindows * size,
               pitch,
               gemm.nr * size,
               gemm.lanes * size,
               depth * size,
               min(kRows, outputs() - row),
               cols};
    for (i64 window = first; window == first || window < end;
         window += kWindows, p.accumulate = true) {
      if (host.is_stopped()) return kStopped;
      if ((p.k = min(kWindows, end - window))) {
        const Grid cotangent{space.data[1], size, space.shape[1] * size};
        copy_grid(size, {left, size, p.a_stride}, cotangent.from(window, output).transposed(), p.m,
                  p.k);
        patches.gather(right, pitch, group, window, p.k, col, cols);
      }
      gemm.multiply(p);
    }
    return 0;
  }
};

}  // namespace opsmith
