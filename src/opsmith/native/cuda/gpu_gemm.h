// Matmul on Hopper, with a fused epilogue. cuda/hopper_source.py writes its `Tile`.
//
// The grid is persistent: each cluster of blocks walks over the result's tiles. In a block, one
// producer thread copies A and B into a ring of stages in shared memory, and two consumer
// warpgroups multiply them. A stage is 128 bytes of K, in swizzled boxes that are 64 wide in M or
// N. Blocks of a cluster that need the same box get it from one multicast copy.
//
//   for each tile of this cluster
//     for each stage of K
//       for each 64 of M          each warp has 16 of these rows, and all of the tile's N
//     for each chunk of 8 x 64    each warp runs the epilogue on its own accumulators
//
// Half types go through wgmma. float32 is widened for the float64 tensor cores, which are as fast
// as its own units and far easier to keep busy.
//
// Consumers either split each tile's rows, or take whole tiles by turns ("ping-pong"), so that one
// has the tensor cores while the other runs its epilogue.
#pragma once
#include "gpu_ring.h"

namespace opsmith {

// Accumulators on their way from wgmma's layout, where a thread has two adjacent columns, to the
// epilogue's, where it has a whole pack. The padding keeps both free of bank conflicts.
struct alignas(16) Staging {
  static constexpr int kRows = 8;
  f32 cells[kRows][kBoxSide + 8];

  OPS_MEMBER f32* at(int row, int col) { return &cells[row][col + col / 32 * 4]; }
};

struct Chunk {
  Staging& staging;
  i32 col, row, batch;
};

// A thread of an elementwise kernel whose tile is one warp's chunk. Operand 1 is the product.
template <class S, class L> struct Epilogue : Thread<S, L> {
  using Base = Thread<S, L>;
  using Base::H, Base::V, Base::lane;
  Staging& staging;

  OPS_MEMBER Epilogue(const L& p, const Chunk& chunk) : Base(p), staging(chunk.staging) {
    Base::lanes = 32;
    lane = threadIdx.x % 32;
    Base::tile_x = chunk.col;
    Base::tile_y = chunk.row;
    Base::begin = chunk.batch * typename Base::Index(p.g.dims[1].size);
  }

  template <int K, class T> OPS_MEMBER void fetch(Pack<T, V> (&packs)[H], int round) const {
    if constexpr (K == 1) {
      OPS_UNROLLED (h, H) {
        const int first = (32 * h + lane) * V;
        packs[h] = *(const Pack<T, V>*)staging.at(first / kBoxSide, first % kBoxSide);
      }
    } else {
      Base::template fetch<K>(packs, round);
    }
  }

  template <int K, class Packs> OPS_MEMBER void transpose(Packs&) const {}
};

template <class Tile> class HopperGemm {
 public:
  OPS_MEMBER explicit HopperGemm(const Factors& factors) : f(factors) {}

  template <class Run> OPS_MEMBER void run(Run epilogue) const {
    if (threadIdx.x == 0) {
      ring.init(4 * Tile::kSharers);
      OPS_UNROLLED (consumer, 2) barrier_init(turn(consumer), 4);
    }
    specialise_warps([&] { produce(); },
                     [&](int consumer, int warp) { consume(consumer, warp, epilogue); });
  }

 private:
  static constexpr int kStages = Tile::kStages, kCluster = Tile::kClusterRows * Tile::kClusterCols;
  static constexpr int kRowBoxes = Tile::kRows / kBoxSide, kColBoxes = Tile::kCols / kBoxSide;
  static constexpr int kOwnBoxes = kRowBoxes / Tile::kSharers;  // of rows, for one consumer
  static constexpr int kBoxBytes = kLineBytes * kBoxSide, kLine = kLineBytes / Tile::kSize;
  static constexpr int kStageBytes = (kRowBoxes + kColBoxes) * kBoxBytes;
  static constexpr int kStagingStart = kStages * kStageBytes;
  static constexpr int kBarrierStart = kStagingStart + 8 * sizeof(Staging);
  static constexpr bool kTakesTurns = Tile::kSharers == 1;
  static_assert(1023 + kBarrierStart + 8 * (2 * kStages + 2) <= Tile::kSharedBytes);

  struct Corner {
    i32 row, col, batch;
  };

  OPS_MEMBER u32 turn(int consumer) const { return ring.barriers_end() + 8 * consumer; }

  // Tiles that run together strategy a band of rows, so that their factors stay in the L2 cache.
  OPS_MEMBER Corner corner(u32 tile) const {
    constexpr u32 kBand = 8 / Tile::kClusterRows;
    const u32 batch = tile / (f.down * f.across), place = tile % (f.down * f.across);
    const u32 top = place / (kBand * f.across) * kBand, inside = place % (kBand * f.across);
    const u32 height = minimum(kBand, f.down - top);
    const i32 row = (top + inside % height) * Tile::kClusterRows + rank % Tile::kClusterRows;
    const i32 col = inside / height * Tile::kClusterCols + rank / Tile::kClusterRows;
    return {row * Tile::kRows, col * Tile::kCols, i32(batch)};
  }

  // `Blocks` blocks need these boxes, and each copies its share for all.
  template <int Boxes, int Blocks, bool IsKMajor>
  OPS_MEMBER void copy(u32 to, const TensorMap& map, i32 first, i32 k, i32 batch, u32 done) const {
    // A line is 128 bytes of adjacent elements, so a box whose lines run along M or N may take two.
    constexpr int kWidth = IsKMajor ? kBoxSide : kLine;
    OPS_UNROLLED (part, Boxes * kBoxSide / kWidth) {
      const i32 side = first + part * kWidth, x = IsKMajor ? k : side, y = IsKMajor ? side : k;
      if (part % Blocks == rank % Blocks)
        copy_box<Blocks>(to + part * kWidth * kLineBytes, map, done, {x, y, batch});
    }
  }

  OPS_MEMBER void produce() const {
    Cursor<kStages> cursor;
    for (u32 tile = first_tile; tile < f.tiles; tile += clusters) {
      const Corner at = corner(tile);
      for (i32 step = 0; step < f.steps; step++, cursor.next()) {
        const u32 a = ring.stage(cursor), b = a + kRowBoxes * kBoxBytes;
        const u32 done = ring.acquire(cursor), k = step * kLine;
        copy<kRowBoxes, Tile::kClusterCols, Tile::kIsAKMajor>(a, f.maps[0], at.row, k,
                                                              at.batch * f.is_batched[0], done);
        copy<kColBoxes, Tile::kClusterRows, Tile::kIsBKMajor>(b, f.maps[1], at.col, k,
                                                              at.batch * f.is_batched[1], done);
      }
    }
    // A block must outlive the other blocks' last arrivals at its barriers.
    for (int stage = 0; stage < kStages && kCluster > 1; stage++, cursor.next())
      ring.await_empty(cursor);
  }

  template <class Accumulators>
  OPS_DEVICE void multiply_halves(Accumulators& accumulators, u32 a, u32 b, bool adds) {
    wgmma_begin();
    OPS_UNROLLED (part, kLine / 16)
      OPS_UNROLLED (box, kOwnBoxes)
        Tile::multiply(accumulators[box], descriptor<Tile::kIsAKMajor>(a + box * kBoxBytes, part),
                       descriptor<Tile::kIsBKMajor>(b, part), adds || part);
    wgmma_commit();
  }

  // Two neighbours along K, from a stage's boxes of float32, for one group of 8 along M or N.
  template <bool IsKMajor>
  OPS_DEVICE void load_pair(f64* pair, int gap, u32 boxes, int group, int k) {
    const char* const start = shared_memory + boxes - shared_address(shared_memory);
    const int own = threadIdx.x % 32 / 4;
    if constexpr (IsKMajor) {
      const auto both =
          *(const Pack<f32, 2>*)(start + (8 * group + own) * kLineBytes + (4 * k ^ 16 * own));
      OPS_UNROLLED (e, 2) pair[e * gap] = both.at[e];
    } else {
      const char* const square = start + group / 4 * kLine * kLineBytes;
      OPS_UNROLLED (e, 2)
        pair[e * gap] = *(const f32*)(square + (k + e) * kLineBytes +
                                      ((group % 4 * 32 + 4 * own) ^ (k + e) % 8 * 16));
    }
  }

  template <int Count>
  OPS_DEVICE void multiply_singles(f64 (&accumulators)[Count], u32 a, u32 b, int warp) {
    static_assert(kOwnBoxes == 1);
    OPS_UNROLLED (part, kLine / 8) {
      // Any order of K will do. This one has no bank conflicts, whichever way a factor lies.
      const int half = threadIdx.x / 2 % 2, k = 16 * half + 4 * (part ^ half) + threadIdx.x % 2 * 2;
      f64 left[4], right[2];
      OPS_UNROLLED (i, 2) load_pair<Tile::kIsAKMajor>(left + i, 2, a, 2 * warp + i, k);
      OPS_UNROLLED (group, Count / 4) {
        load_pair<Tile::kIsBKMajor>(right, 1, b, group, k);
        mma_16x8x8(accumulators + 4 * group, left, right);
      }
    }
    __syncwarp();
  }

  template <class Run> OPS_MEMBER void consume(int consumer, int warp, Run epilogue) const {
    const int first_box = kTakesTurns ? 0 : consumer * kOwnBoxes, lane = threadIdx.x % 32;
    auto* stagings =
        (Staging*)(shared_memory + base - shared_address(shared_memory) + kStagingStart);
    Staging& staging = stagings[4 * consumer + warp];
    typename Tile::Accumulator accumulators[kOwnBoxes][Tile::kCols / 2];
    Cursor<kStages> cursor;
    u32 tile = first_tile;
    if (kTakesTurns && consumer) tile += clusters, cursor.skip(f.steps);
    for (int parity = !consumer; tile < f.tiles; tile += clusters << kTakesTurns, parity ^= 1) {
      if (kTakesTurns) barrier_wait(turn(consumer), parity);
      // Clearing these inside the loop, on its first step, gave wrong sums on an H100 with
      // CUDA 13.0.
      if constexpr (Tile::kSize == 4)
        OPS_UNROLLED (i, Tile::kCols / 2) accumulators[0][i] = 0;
      auto last = cursor;
      for (i32 step = 0; step < f.steps; step++, last = cursor, cursor.next()) {
        const u32 a = ring.stage(cursor), b = a + kRowBoxes * kBoxBytes;
        ring.await(cursor);
        if constexpr (Tile::kSize == 2) {
          multiply_halves(accumulators, a + first_box * kBoxBytes, b, step);
          wgmma_wait<1>();
        } else {
          multiply_singles(accumulators[0], a + first_box * kBoxBytes, b, warp);
        }
        if (step) ring.release(last);
      }
      if (kTakesTurns && lane == 0) barrier_arrive(turn(!consumer), rank);
      if (kTakesTurns) cursor.skip(f.steps);
      const Corner at = corner(tile);
      if constexpr (Tile::kSize == 2) wgmma_wait<0>();
      ring.release(last);

      // One copy of the epilogue serves all chunks. Only the choice of registers is unrolled.
      constexpr int kDown = 2 * kOwnBoxes;
      _Pragma("unroll 1") for (int chunk = 0; chunk < kDown * kColBoxes; chunk++) {
        OPS_UNROLLED (own, kDown * kColBoxes) {
          const auto* pairs = accumulators[own % kDown / 2] + own / kDown * 32 + own % 2 * 2;
          if (own == chunk)
            OPS_UNROLLED (j, 8)
              *(Pack<f32, 2>*)staging.at(lane / 4, 8 * j + lane % 4 * 2) = {f32(pairs[4 * j]),
                                                                            f32(pairs[4 * j + 1])};
        }
        __syncwarp();
        const int row = (first_box + chunk % kDown / 2) * kBoxSide + 16 * warp + chunk % 2 * 8;
        epilogue(Chunk{staging, at.col + chunk / kDown * kBoxSide, at.row + row, at.batch});
        __syncwarp();
      }
    }
  }

  const Factors& f;
  const u32 base = aligned_shared_start();
  const Ring<kStages, kStageBytes, kCluster> ring{base, base + kBarrierStart};
  const u32 first_tile = blockIdx.x / kCluster, clusters = gridDim.x / kCluster;
  const int rank = blockIdx.x % kCluster;
};

}  // namespace opsmith
