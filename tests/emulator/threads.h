// Lets CUDA source run on the host. A block's threads are fibers, which take turns at barriers.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static

constexpr int kFibers = 768, kSharedBytes = 228 << 10;
static struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;
static int fiber, fiber_count;  // of the blocks that run together, as a cluster
static ucontext_t scheduler, fibers[kFibers];
static bool finished[kFibers], trapped;
alignas(1024) static char cluster_memory[2][kSharedBytes];
static char* shared_memory;

static void __syncthreads() { swapcontext(fibers + fiber, &scheduler); }
static void __syncwarp() { __syncthreads(); }
static int __syncthreads_or(int vote) {
  static int any;
  any |= vote;
  __syncthreads();
  const int found = any;
  __syncthreads();
  any = 0;
  __syncthreads();
  return found;
}
static void __trap() {
  trapped = finished[fiber] = true;
  __syncthreads();
}

// Two sets of slots take turns, so that one barrier is enough.
static unsigned char turns[kFibers];
template <class T> T __shfl_sync(unsigned, T x, int lane) {
  static T slots[2][kFibers];
  const int turn = turns[fiber] ^= 1;
  slots[turn][fiber] = x;
  __syncthreads();
  return slots[turn][fiber & ~31 | lane & 31];
}
template <class T> T __shfl_xor_sync(unsigned all, T x, int distance) {
  return __shfl_sync(all, x, threadIdx.x ^ distance);
}

static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
static float __fmul_rn(float a, float b) { return a * b; }
static double __dmul_rn(double a, double b) { return a * b; }
static float rough_reciprocal(float x) { return 1 / x; }
static float rough_exp2(float x) { return exp2f(x); }
static float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short float_to_half(float x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}
static unsigned short double_to_half(double x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}

// Returns whether a thread trapped or overran its shared memory. The last thread goes first, which
// shows up missing barriers.
template <class Launch, class... Other>
bool run_grid(void (*kernel)(Launch, Other...), unsigned blocks, int threads, unsigned shared,
              int cluster, void** arguments) {
  static char stacks[kFibers][64 << 10];
  static void (*entry)(Launch, Other...);
  static void** given;
  entry = kernel;
  given = arguments;
  trapped = blocks % cluster;
  // A persistent grid may have any size. With one cluster, a block has many tiles.
  gridDim.x = blocks = threads == 384 ? cluster : blocks;
  fiber_count = cluster * threads;
  memset(cluster_memory, 0xA5, cluster * kSharedBytes);
  for (int i = 0; i < fiber_count; i++) getcontext(fibers + i);
  for (unsigned first = 0; first < blocks; first += cluster) {
    for (int i = 0; i < fiber_count; i++) {
      fibers[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
      fibers[i].uc_link = &scheduler;
      finished[i] = turns[i] = false;
      auto run = [] { entry(*(Launch*)given[0], *(Other*)given[1]...), finished[fiber] = true; };
      makecontext(fibers + i, run, 0);
    }
    for (bool busy = true; busy;) {
      busy = false;
      for (fiber = fiber_count - 1; fiber >= 0; fiber--)
        if (!finished[fiber]) {
          busy = true;
          threadIdx.x = fiber % threads;
          blockIdx.x = first + fiber / threads;
          shared_memory = cluster_memory[fiber / threads];
          swapcontext(&scheduler, fibers + fiber);
        }
      if (trapped) return true;
    }
  }
  for (unsigned i = shared; i < kSharedBytes; i++) trapped |= cluster_memory[0][i] != char(0xA5);
  return trapped;
}
