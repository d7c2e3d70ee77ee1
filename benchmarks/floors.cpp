// The two things that bound a kernel, each with nothing else in the loop.
#include <immintrin.h>
#include <omp.h>

#if defined(__AVX512F__)
constexpr long kBytes = 64;
#define STREAM _mm512_stream_ps
#else
constexpr long kBytes = 32;
#define STREAM _mm256_stream_ps
#endif
typedef float V __attribute__((vector_size(kBytes)));
typedef int Bits __attribute__((vector_size(kBytes)));
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; i++)

enum Store { kNone, kCached, kStreamed };

template <int Reads, Store How> static int pass(const Bits* from, Bits* to, long count, long begin, long end) {
  Bits seen[4] = {};
  for (long at = begin; at < end; at += 4) {
    EACH(i, 4) {
      Bits v = How == kNone ? seen[i] : Bits{};
      EACH(k, Reads) v |= from[k * count + at + i];
      if (How == kNone) seen[i] = v;
      if (How == kCached) to[at + i] = v;
      if (How == kStreamed) STREAM((float*)(to + at + i), (V)v);
    }
  }
  return (seen[0] | seen[1] | seen[2] | seen[3])[0];
}

template <Store How> static int pass(int reads, const Bits* from, Bits* to, long count, long begin, long end) {
  const decltype(&pass<0, How>) loops[] = {pass<0, How>, pass<1, How>, pass<2, How>, pass<3, How>, pass<4, How>};
  return loops[reads](from, to, count, begin, end);
}

// Reads up to four runs of `bytes`, and writes one unless `store` is kNone.
extern "C" int move(const Bits* from, Bits* to, long bytes, int reads, Store store, int threads) {
  const long count = bytes / kBytes / 4 * 4;
  auto share = [=](int i) {
    long begin = count / 4 * i / threads * 4, end = count / 4 * (i + 1) / threads * 4;
    if (store == kNone) return pass<kNone>(reads, from, to, count, begin, end);
    return store == kCached ? pass<kCached>(reads, from, to, count, begin, end) : pass<kStreamed>(reads, from, to, count, begin, end);
  };
  if (threads == 1) return share(0);
  int result = 0;
#pragma omp parallel num_threads(threads) reduction(| : result)
  result |= share(omp_get_thread_num());
  return result;
}

// Does multiply-adds over `bytes` of lanes in all.
extern "C" int multiply_add(long bytes, int threads) {
  int result = 0;
#pragma omp parallel num_threads(threads) reduction(| : result)
  {
    V sums[12], a = V{} + 1.0f / bytes, b = a + a;
    EACH(i, 12) sums[i] = a * float(i);
    for (long step = bytes / (12 * kBytes * threads); step > 0; step--) EACH(i, 12) sums[i] = sums[i] * a + b;
    EACH(i, 12) a += sums[i];
    result |= a[0] < 0;
  }
  return result;
}
