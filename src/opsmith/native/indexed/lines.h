// Runs a routine over each line of a space.
#pragma once
#include "space.h"

namespace opsmith {

class Lines {
 public:
  static int run(const Routine& routine, Space& space, i64 length, i64 stride, Host& host) {
    const f64 cost = f64(routine.cost) * space.count(0, space.rank);
    if (cost == 0) return 0;
    const bool whole = routine.order == Routine::kWholeLines;
    space.merge(whole, space.rank);
    while (space.rank < 2) space.insert_unit(space.rank);
    // A short line whose elements go to different outputs can swap with a longer dimension.
    if (!whole && space.shape[0] < 8 && space.shape[1] > 8 && space.strides[0][space.operands - 1])
      space.swap(0, 1);
    Lines self{routine, space, host, length, stride, whole ? space.shape[0] : kPiece};
    const i64 items = self.pieces() * space.count(1, space.rank);
    // Lines that must come in order can still be shared out by an outer dimension of the result.
    const int last = space.rank - 1;
    if (routine.order == Routine::kInOrder)
      self.grain = space.strides[last][space.operands - 1] ? items / space.shape[last] : items;
    const int threads = min<i64>(host.threads_for(cost), items / self.grain);
    self.scratch_bytes = aligned(routine.scratch * space.shape[0]);
    if (routine.scratch && !(self.scratch = host.scratch(host, threads * self.scratch_bytes)))
      return kNoMemory;
    return host.run(work, &self, items / self.grain, cost, threads);
  }

  const Routine& routine;
  const Space& space;
  Host& host;
  i64 length, stride, piece;
  char* scratch = nullptr;
  i64 scratch_bytes = 0;  // for each thread
  i64 grain = 1;          // pieces of lines in one item of work

 private:
  static constexpr i64 kPiece = 4096;

  i64 pieces() const { return ceil_div(space.shape[0], piece); }

  static int work(const void* context, i64 begin, i64 end, int thread) {
    const Lines& self = *(const Lines*)context;
    const Space& space = self.space;
    Line line{.length = self.length,
              .stride = self.stride,
              .scratch = self.scratch + thread * self.scratch_bytes};
    const i64 pieces = self.pieces();
    begin *= self.grain, end *= self.grain;
    i64 index[kMaxRank] = {begin % pieces * self.piece};
    for (i64 d = 1, rest = begin / pieces; d < space.rank; rest /= space.shape[d++])
      index[d] = rest % space.shape[d];
    for (; begin < end; begin++) {
      if ((begin % 64 == 0 || self.routine.scratch) && self.host.is_stopped()) return kStopped;
      line.count = min(self.piece, space.shape[0] - index[0]);
      for (int k = 0; k < space.operands; k++) {
        line.data[k] = space.data[k];
        line.strides[k] = space.strides[0][k];
        for (int d = 0; d < space.rank; d++) line.data[k] += index[d] * space.strides[d][k];
      }
      if (int status = self.routine.run(line)) return status;
      for (int d = 0; d < space.rank && (index[d] += d ? 1 : self.piece) >= space.shape[d]; d++)
        index[d] = 0;
    }
    return 0;
  }
};

}  // namespace opsmith
