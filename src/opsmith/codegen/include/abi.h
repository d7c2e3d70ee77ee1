// The contract between generated kernels and the runtime that drives them.
#pragma once

namespace opsmith {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = __INT64_TYPE__;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = __UINT64_TYPE__;
using f32 = float;
using f64 = double;

constexpr int kMaxRank = 64;
constexpr int kMaxOperands = 64;

// What a loop works on: `rows` runs of `cols` adjacent elements, at any alignment.
// The runtime copies an operand of another layout through a buffer.
struct Tile {
  i64 rows, cols;
  char* const* data;       // for each operand, inputs first
  const i64* row_strides;  // in bytes
  bool stream;             // outputs are aligned and too large to cache: store past the cache
};

// Returns 0, or the number (from 1) of the check that failed.
using Loop = int (*)(const Tile*);

enum Access : u8 {
  kElement,  // one value for each element of the tile
  kRow,      // one value for each row
  kScalar,   // one value for the whole call
};

struct Slot {
  u8 size;  // of an element, in bytes
  Access access;
};

struct Kernel {
  Loop loop;
  const Slot* slots;
  int inputs, outputs;
  int lanes;
  int cost;  // vector instructions for `lanes` elements, roughly
};

}  // namespace opsmith
