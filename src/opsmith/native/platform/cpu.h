// Which of the generated instruction sets this processor runs.
#pragma once
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include "system_facts.h"
#if defined(__linux__)
#include <sys/auxv.h>
#endif
#endif

#include "abi.h"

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

// Whether loops that walk memory in order should prefetch it. On AMD's cores that costs a tenth.
inline bool prefetch_pays() {
#if defined(__x86_64__)
  static unsigned known;
  unsigned maker = __atomic_load_n(&known, __ATOMIC_RELAXED), a, c, d;
  if (!maker && __get_cpuid(0, &a, &maker, &c, &d))
    __atomic_store_n(&known, maker, __ATOMIC_RELAXED);
  return maker != signature_AMD_ebx;
#else
  return true;
#endif
}

// The bytes of a core's L2 cache, or 0 or less if nothing says.
__attribute__((cold)) inline long find_l2_cache_bytes() {
#if defined(__x86_64__)
  // Leaf 4 lists Intel's caches. Leaf 0x80000006 is right on AMD's cores, which have no such list,
  // but says 256 kB on Intel's servers that have 1 MB.
  unsigned a, b, c, d;
  for (int index = 0; index < 8 && __get_cpuid_count(4, index, &a, &b, &c, &d) && a & 31; index++)
    if ((a >> 5 & 7) == 2)  // the level; then ways, partitions, a line's bytes and sets
      return ((b >> 22) + 1) * ((b >> 12 & 1023) + 1) * ((b & 4095) + 1) * (c + 1);
  if (__get_cpuid(0x80000006, &a, &b, &c, &d)) return c >> 16 << 10;
#elif defined(__APPLE__)
  if (const long sharing = system_number("hw.perflevel0.cpusperl2"))
    return system_number("hw.perflevel0.l2cachesize") / sharing;
#elif defined(__aarch64__)
  // Only the kernel may read Arm's cache registers. The cores of a cluster may share this cache.
  for (int index = 0; index < 8; index++) {
    auto read = [&](const char* name) {
      return read_numbers("/sys/devices/system/cpu/cpu0/cache/index%d/%s", index, name);
    };
    if (read("level").first != 2) continue;
    const Numbers cores = read("shared_cpu_list");
    return read("size").first * 1024 /
           (cores.second > cores.first ? cores.second - cores.first + 1 : 1);
  }
#endif
  return 0;
}

// L2's bytes, and at least 256 kB. It may choose block sizes, but never the order of a sum.
inline int l2_cache_bytes() {
  static int known;
  int found = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (found) return found;
  found = find_l2_cache_bytes();
  if (found < 256 << 10) found = 256 << 10;
  __atomic_store_n(&known, found, __ATOMIC_RELAXED);
  return found;
}

// A bit for each Feature.
inline int cpu_features() {
  static int known = -1;
  int found = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (found >= 0) return found;
  found = 0;
#if defined(__x86_64__)
  unsigned a, b, c, d;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    found = c >> 11 & 1 ? kVnni512 : 0;
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d))
      found |= (a >> 4 & 1 ? kVnni256 : 0) | (a >> 5 & 1 ? kBFloat512 : 0);
  }
#elif defined(__APPLE__)
  found = (system_number("hw.optional.arm.FEAT_DotProd") ? kDotProd : 0) |
          (system_number("hw.optional.arm.FEAT_BF16") ? kArmBFloat : 0);
#elif defined(__aarch64__)
  found = (getauxval(AT_HWCAP) >> 20 & 1 ? kDotProd : 0) |
          (getauxval(AT_HWCAP2) >> 14 & 1 ? kArmBFloat : 0);
#endif
  __atomic_store_n(&known, found, __ATOMIC_RELAXED);
  return found;
}

}  // namespace opsmith
