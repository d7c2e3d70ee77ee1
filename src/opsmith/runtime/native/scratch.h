// Working memory for the length of one kernel.
#pragma once
#include "pool.h"

namespace opsmith {

constexpr int kNoMemory = -1;

constexpr i64 aligned(i64 bytes) { return ceil_div(bytes, 64) * 64; }

// Returns 64-byte aligned memory, which the next request may reuse, or null.
using Scratch = char* (*)(i64 bytes);

// Lays out the parts of a block of scratch memory.
struct Parts {
  i64 bytes = 0;

  i64 add(i64 size) {
    i64 offset = bytes;
    bytes += aligned(size);
    return offset;
  }
};

}  // namespace opsmith
