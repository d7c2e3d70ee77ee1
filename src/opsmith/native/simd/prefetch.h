// Software prefetch in short bursts, from inside a microkernel.
#pragma once
#include "vector.h"

namespace opsmith {

OPS_INLINE void prefetch_burst(PrefetchQueue* queue) {
  if (!queue) return;
  for (i64 rest = queue->burst_bytes; rest > 0 && queue->region->rows;) {
    PrefetchQueue::Region& region = *queue->region;
    i64 at = queue->offset;
    const i64 end = at + rest < region.bytes ? at + rest : region.bytes;
    for (rest -= end - at; at < end; at += 64) __builtin_prefetch(region.row + at, 0, 2);
    queue->offset = at < region.bytes ? at : 0;
    if (at >= region.bytes) {
      region.row += region.step;
      queue->region += --region.rows == 0;
    }
  }
}

}  // namespace opsmith
