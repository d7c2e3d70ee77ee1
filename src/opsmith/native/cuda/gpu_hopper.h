// Hopper's asynchronous instructions: mbarriers, the tensor memory accelerator (TMA), and the
// tensor cores'. An address is an offset in the block's shared memory.
#pragma once
#include "gpu_threads.h"

#if defined(__CUDACC__)
namespace opsmith {

OPS_DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

OPS_DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Arrives, and keeps the phase open until copies have delivered this many bytes.
OPS_DEVICE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// At the barrier that has this address in one of the cluster's blocks.
OPS_DEVICE void barrier_arrive(u32 barrier, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(block));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Until the phase of this parity has ended. A new barrier counts as just past an odd one.
OPS_DEVICE void barrier_wait(u32 barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
      "@!ended bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// For all threads of the cluster. It also publishes new barriers to the copy engine.
OPS_DEVICE void cluster_sync() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
      :
      :
      : "memory");
}

// Copies one box to the same address in each of the cluster's first `Blocks` blocks, or with 1 to
// this block alone. What lies outside the tensor arrives as zeros.
template <int Blocks = 1, int Rank>
OPS_DEVICE void copy_box(u32 to, const TensorMap& map, u32 barrier, const i32 (&at)[Rank]) {
#define OPS_COPY(rank) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPS_BOX "r"(to), "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2])
  if constexpr (Rank == 5)
    asm volatile(OPS_COPY("5d") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::OPS_BOX, "r"(at[3]),
                 "r"(at[4])
                 : "memory");
  else if constexpr (Blocks == 1)
    asm volatile(OPS_COPY("3d") " [%0], [%1, {%3, %4, %5}], [%2];" ::OPS_BOX : "memory");
  else
    asm volatile(OPS_COPY("3d") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::OPS_BOX,
                 "h"(u16((1 << Blocks) - 1))
                 : "memory");
}

// A warpgroup gives up registers, or takes those that others gave up.
template <int Count> OPS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count> OPS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// d += a b, in the fragments of one warp.
OPS_DEVICE void mma_16x8x8(f64* d, const f64* a, const f64* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

// The compiler does not know when wgmma uses its registers. No work on these moves past this point.
template <class T, int Count> OPS_DEVICE void pin(T (&registers)[Count]) {
  OPS_UNROLLED (i, Count) {
    if constexpr (kIsFloat<T>) asm volatile("" : "+f"(registers[i])::"memory");
    else asm volatile("" : "+r"(registers[i])::"memory");
  }
}

OPS_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OPS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> OPS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

}  // namespace opsmith
#endif
