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
#define __launch_bounds__(n)
#define __shared__ static

constexpr int kFibers = 512;
static struct {
  unsigned x;
} threadIdx, blockIdx;
static ucontext_t scheduler, fibers[kFibers];
static bool finished[kFibers], trapped;
alignas(16) static char shared_memory[228 << 10];

static void __syncthreads() { swapcontext(fibers + threadIdx.x, &scheduler); }
static void __trap() {
  trapped = finished[threadIdx.x] = true;
  __syncthreads();
}

// Two sets of slots take turns, so that one barrier is enough.
static unsigned char turns[kFibers];
template <class T> T __shfl_sync(unsigned, T x, int lane) {
  static T slots[2][kFibers];
  const int turn = turns[threadIdx.x] ^= 1;
  slots[turn][threadIdx.x] = x;
  __syncthreads();
  return slots[turn][threadIdx.x & ~31 | lane & 31];
}
template <class T> T __shfl_xor_sync(unsigned all, T x, int distance) {
  return __shfl_sync(all, x, threadIdx.x ^ distance);
}

static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
static float __fmul_rn(float a, float b) { return a * b; }
static double __dmul_rn(double a, double b) { return a * b; }
static float rough_reciprocal(float x) { return 1 / x; }
static float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short float_to_half(float x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}
static unsigned short double_to_half(double x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}

// Returns whether a thread trapped or overran its shared memory. The last thread goes first, which
// shows up missing barriers.
template <class Launch>
bool run_grid(void (*kernel)(Launch), unsigned blocks, int threads, unsigned shared,
              void* argument) {
  static char stacks[kFibers][64 << 10];
  static void (*entry)(Launch);
  static Launch launch;
  entry = kernel;
  launch = *(Launch*)argument;
  trapped = false;
  memset(shared_memory, 0xA5, sizeof shared_memory);
  for (int i = 0; i < threads; i++) getcontext(fibers + i);
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (int i = 0; i < threads; i++) {
      fibers[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
      fibers[i].uc_link = &scheduler;
      finished[i] = turns[i] = false;
      makecontext(fibers + i, [] { entry(launch), finished[threadIdx.x] = true; }, 0);
    }
    for (bool busy = true; busy;) {
      busy = false;
      for (int i = threads - 1; i >= 0; i--)
        if (!finished[i]) {
          busy = true;
          threadIdx.x = i;
          swapcontext(&scheduler, fibers + i);
        }
      if (trapped) return true;
    }
  }
  for (unsigned i = shared; i < sizeof shared_memory; i++)
    trapped |= shared_memory[i] != char(0xA5);
  return trapped;
}
