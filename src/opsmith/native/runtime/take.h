// Gathers slices of an array by index.
#pragma once
#include "space.h"

namespace opsmith {

class Take {
 public:
  // Operands are the source, int64 indices and the result. The source's stride is 0 along the
  // dimensions of the indices; its indexed axis has `length` slices, `stride` bytes apart.
  // Returns 1 for an index out of range.
  static int run(Space& space, int size, i64 length, i64 stride, Host& host) {
    i64 count = space.count(0, space.rank);
    if (count == 0) return 0;
    space.merge(0, space.rank);
    if (space.rank == 0 || space.strides[0][kIndices] != 0) space.insert_unit(0);
    while (space.rank < 2) space.insert_unit(space.rank);
    Take self{space, size, length, stride, host};
    i64 runs = space.count(1, space.rank);
    f64 cost = 4.0 * runs + count * size / 16.0;
    return host.run(work, &self, runs, cost, host.threads_for(cost));
  }

  const Space& space;
  int size;
  i64 length, stride;
  Host& host;

 private:
  enum Operand { kSource, kIndices, kResult };

  template <int Size> int copy_runs(char* const* at, i64 count) const {
    const i64* steps = space.strides[1];
    for (i64 i = 0; i < count; i++) {
      i64 index;
      __builtin_memcpy(&index, at[kIndices] + i * steps[kIndices], sizeof index);
      if (index < -length || index >= length) return 1;
      char *to = at[kResult] + i * steps[kResult],
           *from = at[kSource] + i * steps[kSource] + (index < 0 ? index + length : index) * stride;
      if constexpr (Size > 0) __builtin_memcpy(to, from, Size);
      else
        copy_grid(size, {to, space.strides[0][kResult], 0}, {from, space.strides[0][kSource], 0}, 1,
                  space.shape[0]);
    }
    return 0;
  }

  static int work(const void* context, i64 begin, i64 end, int) {
    const Take& self = *(const Take*)context;
    const Space& space = self.space;
    for (i64 count; begin < end; begin += count) {
      char* at[] = {space.data[kSource], space.data[kIndices], space.data[kResult]};
      for (i64 d = 1, rest = begin; d < space.rank; rest /= space.shape[d++])
        for (int k = 0; k < 3; k++) at[k] += rest % space.shape[d] * space.strides[d][k];
      if (self.host.is_stopped()) return kStopped;
      count = min(min(end - begin, space.shape[1] - begin % space.shape[1]),
                  1 + (1 << 20) / space.shape[0]);
      int single = space.shape[0] == 1 ? self.size : 0;
      if (single == 4    ? self.copy_runs<4>(at, count)
          : single == 8  ? self.copy_runs<8>(at, count)
          : single == 16 ? self.copy_runs<16>(at, count)
                         : self.copy_runs<0>(at, count))
        return 1;
    }
    return 0;
  }
};

}  // namespace opsmith
