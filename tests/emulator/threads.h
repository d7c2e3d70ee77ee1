// Lets CUDA source run on the host. A block's threads are fibers, which take turns at barriers.
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(n)
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockIdx;
static ucontext_t scheduler, fibers[256];
static bool finished[256], trapped;

static void __syncthreads() { swapcontext(fibers + threadIdx.x, &scheduler); }
static void __trap() { trapped = finished[threadIdx.x] = true, __syncthreads(); }

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
  static T slots[256];
  slots[threadIdx.x] = x;
  __syncthreads();
  x = slots[threadIdx.x & ~31 | (threadIdx.x ^ distance) & 31];
  __syncthreads();
  return x;
}

static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
static float __fmul_rn(float a, float b) { return a * b; }
static double __dmul_rn(double a, double b) { return a * b; }
static float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short float_to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
static unsigned short double_to_half(double x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
static unsigned short float_to_bfloat(float x) {
  unsigned word = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

// Returns whether a thread trapped. The last thread goes first, which shows up missing barriers.
template <class Launch> bool run_grid(void (*kernel)(Launch), unsigned blocks, unsigned chunks, void* argument) {
  static char stacks[256][64 << 10];
  static void (*entry)(Launch);
  static Launch launch;
  entry = kernel, launch = *(Launch*)argument, trapped = false;
  for (blockIdx.y = 0; blockIdx.y < chunks; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
      for (int i = 0; i < 256; i++) {
        getcontext(fibers + i);
        fibers[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
        fibers[i].uc_link = &scheduler;
        finished[i] = false;
        makecontext(fibers + i, [] { entry(launch), finished[threadIdx.x] = true; }, 0);
      }
      for (bool busy = true; busy;) {
        busy = false;
        for (int i = 255; i >= 0; i--)
          if (!finished[i]) busy = true, threadIdx.x = i, swapcontext(&scheduler, fibers + i);
        if (trapped) return true;
      }
    }
  return false;
}
