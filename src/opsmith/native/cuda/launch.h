// The argument of a CUDA kernel: cuda/schedules.h fills it, and gpu_threads.h reads it.
#pragma once
#include "abi.h"

namespace opsmith {

// A pack is the elements that one vectorised load or store moves, and a team is the threads that
// share a row: a part of a warp, a warp, or several.
//
// The inner dimensions are the reduced ones, or all of an elementwise kernel's. A row is one
// position of the outer ones, which follow from index kSideRank. Each side is innermost first.
constexpr int kSideRank = 6;
constexpr int kBlockThreads = 256, kMostThreads = 512;
constexpr int kTileSide = 64, kBoxSide = kTileSide;
constexpr int kLineBytes = 128;  // of a box that TMA copies, which is what its swizzle permutes
constexpr int kSingleSteps = 4;  // of a flat kernel whose packs are single elements
constexpr int kAligned = 8;      // in a Triton operand's byte, which products.h explains
constexpr int kMergeBits = 2;    // a scatter's sort merges 2^this runs at a time

// How threads share the work.
enum Strategy : u8 {
  kFlat,      // elementwise, in the order of the result's memory
  kTiled,     // elementwise, in squares, for operands that lie the other way
  kResident,  // a team of threads holds a row in registers
  kStreamed,  // a team goes along a row in rounds, and keeps what fits in shared memory
  kAcross,    // the same, but neighbouring threads and elements belong to neighbouring rows
  kTritonMatmul,
  kTritonAttention,
  kHopper,  // Hopper's matmul, whose epilogue is tiled
  kHopperAttention,
  kScatter,
};

// How the elements of one of an operand's packs lie in memory.
enum Mode : u8 {
  kStrided,
  kVector,      // side by side and aligned
  kDense,       // so, and a position is its own offset
  kBroadcast,   // they are one element
  kTransposed,  // in a tile, the packs are whole along the second dimension
};

// A variant is the bytes that a kernel's code is specialised for. Code is compiled for the first
// few of them, at least kGeneralBytes, and reads the rest when it runs.
enum VariantByte {
  kStrategy,
  kWidth,  // elements in a pack
  kSteps,  // packs that a thread takes in a round
  kWide,   // indices have 64 bits
  kGeneralBytes,
  kLaneBits = 4,  // 2^this threads are a team
  kTeamBits,      // and 2^this teams a block; for kHopper, the index of its tile
  kInnerRank,
  kOuterRank,
  kRagged,  // a row is not a whole number of packs
  kModes,   // one for each operand
};

static_assert(kLaneBits == kGeneralBytes);

// A size, and what turns a division of 31 bits by it into a multiplication.
struct Divisor {
  i64 size;
  u32 magic, shift;
};

struct LaunchGeometry {
  Divisor dims[2 * kSideRank];
  Divisor blocks[2];  // in one chunk of all rows, or the tiles along each of the two dimensions
  i64 length, rows;   // the inner and the outer positions
  i64 chunks;         // the blocks that share a row
  char* partials;     // through which they combine their results
  i32* status;        // for the number of a check that fails; null if nobody can wait for it
  i32 first_check;
  i32 rounds, cached_rounds;
  i32 stage;  // the one to run, where each takes a launch; otherwise -1
  u8 variant[kModes + kMaxOperands];
};

struct DeviceOperand {
  char* data;
  i64 strides[2 * kSideRank];  // in bytes
};

// A number from the host, in the type that it is computed in.
struct alignas(8) HostValue {
  char bytes[16];
};

// The driver's description of a tensor and of the boxes that TMA copies from it.
struct alignas(64) TensorMap {
  u64 words[16];
};

// The second argument of Hopper's matmul.
struct Factors {
  TensorMap maps[2];
  i32 is_batched[2];
  i32 steps;                // stages along K
  u32 down, across, tiles;  // of clusters' tiles: along M, along N, and in the whole batch
};

constexpr int kAttentionTile = 128;  // queries, and keys

// The argument of Hopper's attention. Its batch has three dimensions.
struct AttentionArgs {
  TensorMap maps[3];  // of the queries, the keys and the values
  i32 is_batched[3][3];
  i32 queries, keys, width;
  u32 counts[3];
  u32 down, items;  // tiles of one matrix of queries, and what all blocks share out
  bool pairs;       // an item is two tiles
  char* out;
  i64 out_strides[4];  // of the queries, and then of the batch
};

template <int Operands, int Values> struct Launch {
  static constexpr int kOperands = Operands;
  LaunchGeometry g;
  DeviceOperand operands[Operands];
  HostValue values[Values + 1];
};

}  // namespace opsmith
