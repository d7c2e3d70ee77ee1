// Which of the generated instruction sets this processor runs.
#pragma once
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace opsmith {

// An index into the architecture's targets, narrowest first: on x86-64, baseline, AVX2, AVX-512.
// The compiler's own test would add 4 kB to every built library.
inline int cpu_level() {
#if defined(__x86_64__)
  static int known;  // the level plus one
  if (int level = __atomic_load_n(&known, __ATOMIC_RELAXED)) return level - 1;
  auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d, saved = 0, level = 0;  // `saved` has the registers that the system switches
  if (__get_cpuid(1, &a, &b, &c, &d) && has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
    asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (has(saved, 6) && __get_cpuid_count(7, 0, &a, &b, &c, &d) && has(b, bit_AVX2 | bit_BMI2))
    level = has(saved, 0xe6) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)
                ? 2
                : 1;
  __atomic_store_n(&known, level + 1, __ATOMIC_RELAXED);
  return level;
#else
  return 0;
#endif
}

}  // namespace opsmith
