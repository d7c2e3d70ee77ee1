// Stands in for native/cuda/gpu_hopper.h, as the PTX manual describes those instructions. Copies
// and multiplications finish at once.
#include "threads.h"

struct Barrier {
  int bytes;
  short pending;
  unsigned char arrivals, parity;

  void settle(int arrived, int expected) {
    pending -= arrived;
    bytes += expected;
    if (pending == 0 && bytes == 0) pending = arrivals, parity ^= 1;
  }
};

static unsigned shared_address(const void* pointer) { return (const char*)pointer - shared_memory; }
static Barrier& barrier_at(unsigned address) { return *(Barrier*)(shared_memory + address); }

static void barrier_init(unsigned barrier, int arrivals) {
  barrier_at(barrier) = {0, short(arrivals), (unsigned char)arrivals, 0};
}
static void barrier_expect(unsigned barrier, int bytes) { barrier_at(barrier).settle(1, bytes); }
static void barrier_arrive(unsigned barrier, int block) {
  ((Barrier*)(cluster_memory[block] + barrier))->settle(1, 0);
}
static void barrier_wait(unsigned barrier, int parity) {
  while (barrier_at(barrier).parity == parity) __syncthreads();
}
static void cluster_sync() { __syncthreads(); }

// The 128-byte swizzle permutes a line's pieces of 16 bytes, by the line's place among eight.
static unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

template <int Blocks = 1, class Map, int Rank>
void copy_box(unsigned to, const Map& map, unsigned barrier, const int (&at)[Rank]) {
  const auto *shape = map.words + 2, *strides = map.words + 7;  // as driver.c writes them
  const int size = strides[0], lines = map.words[1];
  trapped |= to % 1024 != 0;
  for (int block = 0; block < Blocks; block++) {
    char* memory = Blocks == 1 ? shared_memory : cluster_memory[block];
    for (int line = 0; line < lines; line++)
      for (int i = 0; i < 128 / size; i++) {
        bool is_inside = true;
        uint64_t from = map.words[0];
        for (int d = 0; d < Rank; d++) {
          const uint64_t index = at[d] + (d == 0 ? i : d == 1 ? line : 0);
          is_inside &= index < shape[d];
          from += index * strides[d];
        }
        memcpy(memory + swizzled(to + 128 * line + size * i), is_inside ? (char*)from : "\0\0\0",
               size);
      }
    ((Barrier*)(memory + barrier))->settle(0, -128 * lines);
  }
}

template <int Count> void shrink_registers() {}
template <int Count> void grow_registers() {}

static void mma_16x8x8(double* d, const double* a, const double* b) {
  static double slots[2][kFibers][6];
  const int turn = turns[fiber] ^= 1, lane = fiber % 32;
  memcpy(slots[turn][fiber], a, 4 * sizeof *a);
  memcpy(slots[turn][fiber] + 4, b, 2 * sizeof *b);
  __syncthreads();
  const auto* warp = slots[turn] + fiber - lane;
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++)
      d[i] += warp[lane / 4 * 4 + k % 4][k / 4 * 2 + i / 2] *
              warp[(lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4];
}

template <class Registers> void pin(Registers&) {}
static void wgmma_begin() {}
static void wgmma_commit() {}
template <int Pending> void wgmma_wait() {}

// The element of a factor at one place of M or N, and one of K.
template <bool IsTransposed> uint16_t element(uint64_t descriptor, int side, int k) {
  auto field = [&](int shift) { return unsigned(descriptor >> shift & 0x3fff) * 16; };
  const unsigned leading = field(16), stride = field(32);
  const unsigned offset = IsTransposed
                              ? side / 64 * leading + side % 64 * 2 + k / 8 * stride + k % 8 * 128
                              : side / 8 * stride + side % 8 * 128 + k * 2;
  return *(const uint16_t*)(shared_memory + swizzled(field(0) + offset));
}

// `left` gives A's element at one of a warp's rows.
template <class T, bool TransposesB, int Count, class Left>
__attribute__((optimize("O2"), flatten)) void multiply_add(float (&d)[Count], Left left, uint64_t b,
                                                           bool adds) {
  const int lane = threadIdx.x % 32;
  trapped |= b >> 62 != 1;
  for (int i = 0; i < Count; i++) {
    const int row = lane / 4 + i / 2 % 2 * 8, col = i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (!adds) d[i] = 0;
    for (int k = 0; k < 16; k++)
      d[i] += widen(T{left(row, k)}) * widen(T{element<TransposesB>(b, col, k)});
  }
}

template <class T, bool TransposesA, bool TransposesB, int Count>
void wgmma(float (&d)[Count], uint64_t a, uint64_t b, bool adds) {
  auto left = [&](int row, int k) {
    return element<TransposesA>(a, threadIdx.x / 32 % 4 * 16 + row, k);
  };
  multiply_add<T, TransposesB>(d, left, b, adds);
}

template <class T, bool TransposesB, int Count>
void wgmma(float (&d)[Count], const unsigned* a, uint64_t b, bool adds) {
  static uint16_t slots[2][kFibers][8];
  const int turn = turns[fiber] ^= 1;
  memcpy(slots[turn][fiber], a, 16);
  __syncthreads();
  const auto* warp = slots[turn] + fiber / 32 * 32;
  auto left = [&](int row, int k) {
    return warp[row % 8 * 4 + k % 8 / 2][k / 8 * 4 + row / 8 * 2 + k % 2];
  };
  multiply_add<T, TransposesB>(d, left, b, adds);
}
