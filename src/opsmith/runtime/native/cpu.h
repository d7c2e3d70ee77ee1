// Which of the generated instruction sets this processor runs.
#pragma once

namespace opsmith {

// An index into the architecture's targets, narrowest first: on x86-64, baseline, AVX2, AVX-512.
inline int cpu_level() {
#if defined(__x86_64__)
#define OPS_HAS __builtin_cpu_supports
  __builtin_cpu_init();
  if (!(OPS_HAS("avx2") && OPS_HAS("fma") && OPS_HAS("bmi2"))) return 0;  // F16C came before all three
  return OPS_HAS("avx512f") && OPS_HAS("avx512bw") && OPS_HAS("avx512dq") && OPS_HAS("avx512vl") ? 2 : 1;
#undef OPS_HAS
#else
  return 0;
#endif
}

}  // namespace opsmith
