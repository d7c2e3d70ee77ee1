/* Preloaded, this shows a process the /proc and /sys that lie under $MACHINE, and lets it use the
 * processors whose bits are in $PROCESSORS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE* redirected(const char* name, const char* path, const char* mode) {
  FILE* (*real)(const char*, const char*) = dlsym(RTLD_NEXT, name);
  char moved[8192];
  snprintf(moved, sizeof moved, "%s%s", getenv("MACHINE"), path);
  return real(strncmp(path, "/proc/", 6) && strncmp(path, "/sys/", 5) ? path : moved, mode);
}

FILE* fopen(const char* path, const char* mode) { return redirected("fopen", path, mode); }
FILE* fopen64(const char* path, const char* mode) { return redirected("fopen64", path, mode); }

int sched_getaffinity(pid_t thread, size_t bytes, cpu_set_t* set) {
  const char* bits = getenv("PROCESSORS");
  memset(set, 0, bytes);
  for (int cpu = 0; bits[cpu]; cpu++)
    if (bits[cpu] == '1') CPU_SET(cpu, set);
  return 0;
}
