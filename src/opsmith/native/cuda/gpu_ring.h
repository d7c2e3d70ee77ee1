// What Hopper's matmul and attention share: a producer thread that fills a ring of stages in shared
// memory, and two consumer warpgroups that read them with wgmma.
#pragma once
#include "gpu_hopper.h"

namespace opsmith {

// The swizzle repeats every 1,024 bytes.
OPS_DEVICE u32 aligned_shared_start() {
  return (shared_address(shared_memory) + 1023) / 1024 * 1024;
}

// A place in a ring.
template <int Stages> struct Cursor {
  int stage = 0, parity = 0;

  OPS_MEMBER void next() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }
  OPS_MEMBER void skip(u32 count) {
    parity ^= (count += stage) / Stages & 1;
    stage = count % Stages;
  }
};

// Each stage has a barrier that says it is full, and one that says it is empty in all `Blocks`
// blocks of the cluster.
template <int Stages, int Bytes, int Blocks = 1> struct Ring {
  using At = Cursor<Stages>;
  u32 start, barriers;

  OPS_MEMBER u32 stage(At at) const { return start + at.stage * Bytes; }
  OPS_MEMBER u32 full(int stage) const { return barriers + 8 * stage; }
  OPS_MEMBER u32 empty(int stage) const { return full(Stages + stage); }
  OPS_MEMBER u32 barriers_end() const { return full(2 * Stages); }

  // This many of a block's warps read each stage.
  OPS_MEMBER void init(int warps) const {
    OPS_UNROLLED (k, Stages) barrier_init(full(k), 1), barrier_init(empty(k), warps * Blocks);
  }

  OPS_MEMBER void await_empty(At at) const { barrier_wait(empty(at.stage), at.parity ^ 1); }
  // For the producer. It gives the barrier that the stage's copies report to.
  OPS_MEMBER u32 acquire(At at) const {
    await_empty(at);
    barrier_expect(full(at.stage), Bytes);
    return full(at.stage);
  }

  OPS_MEMBER void await(At at) const { barrier_wait(full(at.stage), at.parity); }
  OPS_MEMBER void release(At at) const {
    if (threadIdx.x % 32 < Blocks) barrier_arrive(empty(at.stage), threadIdx.x % 32);
  }
};

// Once the barriers are set up. `consume` gets the consumer's number, and its warp's.
template <class Produce, class Consume>
OPS_DEVICE void specialise_warps(Produce produce, Consume consume) {
  cluster_sync();
  await_earlier_kernels();
  // The shuffle tells the compiler that a warp's threads agree.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<40>();
    if (threadIdx.x == 0) produce();
  } else {
    grow_registers<232>();
    consume(warp / 4 - 1, warp % 4);
  }
}

// wgmma's matrix descriptor for one 16 of K. Its fields count 16 bytes: the start, the step from
// box to box, and that between groups of 8 lines. The top bits select the 128-byte swizzle.
template <bool IsKMajor, int BoxBytes = kBoxSide * kLineBytes>
OPS_DEVICE u64 descriptor(u32 boxes, int part) {
  constexpr u64 kFixed = u64(1) << 62 | u64(1024 / 16) << 32 | (IsKMajor ? 1 : BoxBytes / 16) << 16;
  return kFixed + (boxes % (1 << 18) / 16 + part * (IsKMajor ? 2 : kLineBytes));
}

}  // namespace opsmith
