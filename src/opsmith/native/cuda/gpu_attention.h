// Attention of half types on Hopper, after FlashAttention-3. cuda/hopper_source.py writes its
// `Head`.
//
// The grid is persistent. One producer thread copies a tile of 128 queries, and then blocks of 128
// keys and of their values through a ring. Each of two consumer warpgroups has 64 of the queries.
//
//   for each tile of queries
//     for each block of keys, from the last, which alone may need a mask
//       start  scores = Q K'              for this block
//       start  result += weights V        for the block before it
//       weights = softmax's next step, while that runs
//
// The consumers start their products by turns, so that one's softmax overlaps the other's products.
#pragma once
#include "gpu_ring.h"

namespace opsmith {

template <class Head> class HopperAttention {
 public:
  OPS_MEMBER explicit HopperAttention(const AttentionArgs& args) : p(args) {}

  OPS_MEMBER void run() const {
    if (threadIdx.x == 0) {
      queries.init(8);
      blocks.init(8);
      OPS_UNROLLED (consumer, 2) barrier_init(turn(consumer), 4);
    }
    specialise_warps([&] { produce(); }, [&](int consumer, int warp) { consume(consumer, warp); });
  }

 private:
  using T = typename Head::Element;
  static constexpr int kSide = kAttentionTile, kWidth = Head::kWidth;
  static constexpr int kBoxBytes = kSide * kLineBytes, kTileBytes = kWidth / kBoxSide * kBoxBytes;
  static constexpr int kStages = (Head::kSharedBytes - 2048) / kTileBytes - 2;

  OPS_MEMBER u32 turn(int consumer) const { return blocks.barriers_end() + 8 * consumer; }

  // Visits this block's tiles. A causal one's work grows with its place, so an early one and a
  // late one may count as one item.
  template <class Visit> OPS_MEMBER void each_tile(Visit visit) const {
    const u32 each = p.pairs ? (p.down + 1) / 2 : p.down;
    for (u32 item = blockIdx.x; item < p.items; item += gridDim.x) {
      const u32 batch = item / each, early = item % each, late = p.down - 1 - early;
      const i32 place[] = {i32(batch % p.counts[0]), i32(batch / p.counts[0] % p.counts[1]),
                           i32(batch / p.counts[0] / p.counts[1])};
      _Pragma("unroll 1") for (int second = 0; second <= (p.pairs && early != late); second++) {
        const i32 tile = second ? early : late, last = (p.keys - 1) / kSide;
        visit(tile * kSide, Head::kIsCausal ? minimum(tile, last) : last, place);
      }
    }
  }

  OPS_MEMBER void produce() const {
    auto copy = [&](const auto& ring, auto& at, int operand, i32 first, const i32* place) {
      const u32 done = ring.acquire(at);
      const i32* moves = p.is_batched[operand];
      OPS_UNROLLED (box, kWidth / kBoxSide)
        copy_box(
            ring.stage(at) + box * kBoxBytes, p.maps[operand], done,
            {box * kBoxSide, first, place[0] * moves[0], place[1] * moves[1], place[2] * moves[2]});
      at.next();
    };
    Cursor<2> query;
    Cursor<kStages> block;
    each_tile([&](i32 top, i32 last, const i32* place) {
      copy(queries, query, 0, top, place);
      for (i32 k = last; k >= -1; k--) {
        if (k >= 0) copy(blocks, block, 1, k * kSide, place);
        if (k < last) copy(blocks, block, 2, (k + 1) * kSide, place);
      }
    });
  }

  // The online softmax of a thread's two rows. Element i of an accumulator is in row i / 2 % 2.
  struct Softmax {
    f32 peak[2] = {f32(-kInf), f32(-kInf)}, total[2] = {}, rescale[2];

    // Turns scores into weights. `rescale` is then what all earlier weights must shrink by.
    OPS_MEMBER void step(f32 (&scores)[kSide / 2]) {
      OPS_UNROLLED (r, 2) {
        f32 higher = peak[r];
        OPS_UNROLLED (j, kSide / 4) higher = fmaxf(higher, scores[j / 2 * 4 + 2 * r + j % 2]);
        OPS_UNROLLED (bit, 2) higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 1 << bit));
        const f32 shift = higher == f32(-kInf) ? 0 : higher;
        rescale[r] = rough_exp2((peak[r] - shift) * Head::kScale);
        peak[r] = higher;
        total[r] *= rescale[r];
        OPS_UNROLLED (j, kSide / 4) {
          f32& x = scores[j / 2 * 4 + 2 * r + j % 2];
          total[r] += x = rough_exp2((x - shift) * Head::kScale);
        }
      }
    }
  };

  OPS_MEMBER void consume(int consumer, int warp) const {
    const int lane = threadIdx.x % 32;
    Cursor<2> query;
    Cursor<kStages> block;
    int parity = !consumer;
    f32 scores[kSide / 2], result[kWidth / 2];
    u32 weights[kSide / 4];

    // Each starts a product with the ring's next block, and gives that block's place.
    auto start = [&](auto multiply) {
      const Cursor<kStages> own = block;
      blocks.await(own);
      wgmma_begin();
      multiply(blocks.stage(own));
      wgmma_commit();
      block.next();
      return own;
    };
    auto start_scores = [&] {
      return start([&](u32 keys) {
        const u32 own = queries.stage(query) + consumer * kBoxSide * kLineBytes;
        OPS_UNROLLED (part, kWidth / 16)
          Head::multiply(scores, descriptor<true>(own + part / 4 * kBoxBytes, part % 4),
                         descriptor<true>(keys + part / 4 * kBoxBytes, part % 4), part);
      });
    };
    auto start_result = [&] {
      return start([&](u32 values) {
        OPS_UNROLLED (part, kSide / 16)
          Head::multiply(result, weights + 4 * part, descriptor<false, kBoxBytes>(values, part), 1);
      });
    };
    auto narrow_weights = [&] {
      OPS_UNROLLED (i, kSide / 4) weights[i] = narrow_pair(T{}, scores[2 * i], scores[2 * i + 1]);
      pin(weights);
    };

    each_tile([&](i32 top, i32 last, const i32* place) {
      const i32 row = top + consumer * kBoxSide + 16 * warp + lane / 4;
      Softmax softmax;
      queries.await(query);
      const auto first = start_scores();
      wgmma_wait<0>(), pin(scores);
      blocks.release(first);
      OPS_UNROLLED (r, 2) {
        const i32 end = Head::kIsCausal ? minimum(p.keys, row + 8 * r + 1) : p.keys;
        OPS_UNROLLED (j, kSide / 4)
          if (j / 2 * 8 + j % 2 >= end - last * kSide - lane % 4 * 2)
            scores[j / 2 * 4 + 2 * r + j % 2] = f32(-kInf);
      }
      softmax.step(scores);
      narrow_weights();
      OPS_UNROLLED (i, kWidth / 2) result[i] = 0;
      pin(result);

      _Pragma("unroll 1") for (i32 k = 0; k < last; k++, parity ^= 1) {
        barrier_wait(turn(consumer), parity);
        const auto keys = start_scores(), values = start_result();
        if (lane == 0) barrier_arrive(turn(!consumer), 0);
        wgmma_wait<1>(), pin(scores);
        blocks.release(keys);
        softmax.step(scores);
        pin(scores), wgmma_wait<0>(), pin(result);
        blocks.release(values);
        OPS_UNROLLED (i, kWidth / 2) result[i] *= softmax.rescale[i / 2 % 2];
        pin(result);
        narrow_weights();
      }
      queries.release(query);
      query.next();
      const auto values = start_result();
      wgmma_wait<0>(), pin(result);
      blocks.release(values);
      store(result, softmax, row, place);
    });
  }

  OPS_MEMBER void store(const f32* result, const Softmax& softmax, i32 row,
                        const i32* place) const {
    const int col = threadIdx.x % 4 * 2;
    char* start = p.out + sizeof(T) * col;
    OPS_UNROLLED (d, 3) start += place[d] * p.out_strides[d + 1];
    OPS_UNROLLED (r, 2) {
      f32 total = softmax.total[r];
      OPS_UNROLLED (bit, 2) total += __shfl_xor_sync(~0u, total, 1 << bit);
      const f32 factor = total == 0 ? 0 : rough_reciprocal(total);  // a query may see no key
      u32* const to = (u32*)(start + (row + 8 * r) * p.out_strides[0]);
      OPS_UNROLLED (j, kWidth / 8)
        if (row + 8 * r < p.queries && 8 * j + col < p.width)
          to[4 * j] =
              narrow_pair(T{}, result[4 * j + 2 * r] * factor, result[4 * j + 2 * r + 1] * factor);
    }
  }

  const AttentionArgs& p;
  const u32 base = aligned_shared_start();
  const Ring<2, kTileBytes> queries{base, base + (2 + kStages) * kTileBytes};
  const Ring<kStages, kTileBytes> blocks{base + 2 * kTileBytes, queries.barriers_end()};
};

}  // namespace opsmith
