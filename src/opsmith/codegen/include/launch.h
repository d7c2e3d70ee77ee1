// The argument of a CUDA kernel: runtime/native/device.h fills it, and gpu_threads.h reads it.
#pragma once
#include "abi.h"

namespace opsmith {

// Threads go along the inner dimensions, which are the reduced ones, or an elementwise kernel's
// innermost. The outer ones follow them, from index kSideRank. Each side is innermost first.
constexpr int kSideRank = 6;
constexpr int kBlockThreads = 256;

// A size, and what turns a division of 31 bits by it into a multiplication.
struct Divisor {
  i64 size;
  u32 magic, shift;
};

struct Geometry {
  Divisor dims[2 * kSideRank];
  Divisor steps;          // of an elementwise kernel: how many threads share one row
  i64 length, rows;       // the inner and the outer positions
  i64 chunk;              // the inner positions that one block takes
  char* partials;         // one result of each fold for each row and chunk, in 8 bytes
  i32 inner_rank, outer_rank;
  i32 lane_bits;          // 2^this threads share a row
  i32 across;             // neighbouring threads take neighbouring rows
  i32 whole_vectors;      // each operand's rows are aligned, and contiguous or one repeated element
  i32 stage;              // the one to run, where a row has several chunks; otherwise -1
};

struct DeviceOperand {
  char* data;
  i64 strides[2 * kSideRank];  // in bytes
};

// A number from the host, in the type that it is computed in.
struct alignas(8) HostValue { char bytes[16]; };

template <int Operands, int Values> struct Launch {
  Geometry g;
  DeviceOperand operands[Operands];
  HostValue values[Values + 1];
};

}  // namespace opsmith
