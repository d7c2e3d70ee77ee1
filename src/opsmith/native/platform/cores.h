// How many threads to run by default.
#pragma once
#include <stdlib.h>

#include "host.h"
#include "system_facts.h"
#include "thread.h"
#if defined(__linux__)
#include "linux_cores.h"
#endif

namespace opsmith {

#if defined(_WIN32)
// The physical cores that this process may use, in its group of up to 64 processors.
inline int usable_cores(int limit) {
  SYSTEM_LOGICAL_PROCESSOR_INFORMATION parts[1024];  // cores, caches and packages
  DWORD bytes = sizeof parts;
  DWORD_PTR usable, all;
  if (!GetLogicalProcessorInformation(parts, &bytes)) return 1;
  if (!GetProcessAffinityMask(GetCurrentProcess(), &usable, &all) || !usable) usable = ~0ull;
  int cores = 0;
  for (const auto* part = parts; part < parts + bytes / sizeof *parts; part++)
    cores += part->Relationship == RelationProcessorCore && part->ProcessorMask & usable;
  return min(cores, limit);
}
#elif defined(__APPLE__)
// The performance cores alone. An efficiency core would hold up each job that it took part in.
inline int usable_cores(int limit) {
  const i64 fastest = system_number("hw.perflevel0.physicalcpu");
  return min<i64>(fastest ? fastest : system_number("hw.physicalcpu"), limit);
}
#endif

#if !defined(__linux__)
inline void unbind_this_thread() {}

// The system's own scheduler places the workers.
struct WorkerCores {
  void forget() {}
  void avoid_this_one(const SystemThread*, int) {}
};
#endif

// A count that the environment gives, or else `otherwise`.
__attribute__((cold, noinline)) inline int count_in(const char* variable, int otherwise) {
  const char* text = getenv(variable);
  const f64 count = text ? atof(text) : 0;  // a recent glibc renames `atoi`, as it does `fscanf`
  return count >= 1 ? min<f64>(count, kMaxThreads) : otherwise;
}

__attribute__((cold)) inline int default_threads() {
  if (const int chosen = count_in("OPSMITH_NUM_THREADS", 0)) return chosen;
  // Dask and other launchers set this, so that their workers do not crowd the cores.
  return max(1, usable_cores(count_in("OMP_NUM_THREADS", kMaxThreads)));
}

}  // namespace opsmith
