// Prefetches memory a little at a time, from inside an inner loop.
#pragma once
#include "vector.h"

namespace opsmith {

OPS_INLINE void prefetch_burst(Ahead* ahead) {
  if (!ahead) return;
  for (i64 rest = ahead->pace; rest > 0 && ahead->span->rows;) {
    Ahead::Span& span = *ahead->span;
    i64 at = ahead->at;
    const i64 end = at + rest < span.bytes ? at + rest : span.bytes;
    for (rest -= end - at; at < end; at += 64) __builtin_prefetch(span.row + at, 0, 2);
    ahead->at = at < span.bytes ? at : 0;
    if (at >= span.bytes) {
      span.row += span.step;
      ahead->span += --span.rows == 0;
    }
  }
}

}  // namespace opsmith
