// Which processors this process may use on Linux, under its affinity, OpenMP and its cgroup.
#pragma once
#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host.h"
#include "system_facts.h"
#include "thread.h"

namespace opsmith {

// A weak reference, so that no program has to link libdl for it.
static void* find_symbol(void* library, const char* name) __attribute__((weakref("dlsym")));

// The OpenMP runtime that was loaded first, or else the default scope. Wheels bundle private
// copies, which only a handle of their own can reach.
inline void* openmp_library() {
  const char* path = nullptr;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* path) {
        const char* name = object->dlpi_name;
        if (!strstr(name, "/libgomp") && !strstr(name, "/libiomp") && !strstr(name, "/libomp"))
          return 0;
        *(const char**)path = name;
        return 1;
      },
      &path);
  // By name, as a reference to it makes a static link with glibc warn.
  const auto open = (decltype(&dlopen))find_symbol(RTLD_DEFAULT, "dlopen");
  return path && open ? open(path, RTLD_LAZY | RTLD_NOLOAD) : RTLD_DEFAULT;
}

// When asked to bind its threads, OpenMP confines the main thread to one core as it loads, and new
// threads inherit that. Its places then hold all that the process was given.
__attribute__((cold, noinline)) inline void add_openmp_places(cpu_set_t& usable) {
  // A query starts LLVM's runtime, so it is made only where it matters.
  if (!find_symbol || !(getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") ||
                        getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY")))
    return;
  void* const openmp = openmp_library();
  const auto places = (int (*)())find_symbol(openmp, "omp_get_num_places");
  const auto list = (void (*)(int, int*))find_symbol(openmp, "omp_get_place_proc_ids");
  for (int place = places && list ? places() : 0; place-- > 0;) {
    int processors[8193];  // Linux has at most 8192
    memset(processors, -1, sizeof processors);
    list(place, processors);
    for (const int* at = processors; *at >= 0; at++) CPU_SET(*at, &usable);
  }
}

inline void usable_processors(cpu_set_t& usable) {
  if (sched_getaffinity(0, sizeof usable, &usable)) {  // as with over 1,024 processors
    CPU_ZERO(&usable);
    for (long cpu = sysconf(_SC_NPROCESSORS_ONLN); cpu-- > 0;) CPU_SET(cpu, &usable);
  }
  add_openmp_places(usable);
}

// Hardware threads of one core share its vector units, so a second one adds nothing.
inline int physical_cores(const cpu_set_t& processors) {
  cpu_set_t cores{};  // each by its first hardware thread
  for (long cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &processors)) continue;
    const long first =
        read_numbers("/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list", cpu).first;
    CPU_SET(first < 0 ? cpu : first, &cores);
  }
  return CPU_COUNT(&cores);
}

// Finds this process's cgroup for the `cpu` controller. Linux lists version 1's hierarchies first,
// and version 2's, which names no controller, has all that those lack.
inline bool find_cgroup(char (&path)[1024]) {
  FILE* file = fopen("/proc/self/cgroup", "re");
  if (!file) return false;
  bool found = false;
  for (char names[256]; !found && scan_file(file, "%*d%255[^/]%1023[^\n]", names, path) == 2;)
    found = names[1] == ':' || strstr(names, "cpu:") || strstr(names, "cpu,");
  fclose(file);
  return found;
}

// Cuts `threads` down to the whole processors' worth of time that the cgroup and each of its
// ancestors allow. Linux suspends all of a cgroup's threads once they have spent its quota.
inline long within_quota(long threads) {
  char group[1024], root[1024], mount[1024], type[8];
  FILE* mounts = find_cgroup(group) ? fopen("/proc/self/mountinfo", "re") : nullptr;
  if (!mounts) return threads;
  while (scan_file(mounts, "%*s%*s%*s%1023s%1023s%*[^-]-%7s%*[^\n]", root, mount, type) == 3) {
    // A container's mount may show only the part of the hierarchy that is under `root`.
    const size_t hidden = root[1] ? strlen(root) : 0;
    if (!strstr(type, "cgroup") || strstr(group, root) != group) continue;
    const char* path = group + hidden;
    for (int end = strlen(path); end >= 0; end--) {
      if (path[end] && path[end] != '/') continue;
      auto read = [&](const char* name) {
        return read_numbers("%s%.*s/cpu.%s", mount, end, path, name);
      };
      Numbers limit = read("max");
      if (limit.first < 0) limit = {read("cfs_quota_us").first, read("cfs_period_us").first};
      if (limit.first > 0 && limit.second > 0) threads = min(threads, limit.first / limit.second);
    }
  }
  fclose(mounts);
  return threads;
}

inline int usable_cores(int limit) {
  cpu_set_t usable;
  usable_processors(usable);
  return within_quota(min(physical_cores(usable), limit));
}

inline void unbind_this_thread() {
  cpu_set_t usable;
  usable_processors(usable);
  sched_setaffinity(0, sizeof usable, &usable);
}

// Linux likes to wake a thread on the core of its waker, and may leave it there for long.
class WorkerCores {
 public:
  void forget() { free_core_ = -1; }

  // This also frees new workers from the binding that OpenMP may have given the caller.
  void avoid_this_one(const SystemThread* workers, int count) {
    cpu_set_t others;
    int core = sched_getcpu();
    if (core == free_core_) return;
    free_core_ = core;
    if (core < 0 || sched_getaffinity(0, sizeof others, &others)) return;
    if (!CPU_EQUAL(&others, &callers_)) add_openmp_places(usable_ = callers_ = others);
    others = usable_;
    if (CPU_COUNT(&others) < 2) return;
    CPU_CLR(core, &others);
    for (int i = 0; i < count; i++)
      pthread_setaffinity_np(workers[i].handle, sizeof others, &others);
  }

 private:
  int free_core_ = 0;
  cpu_set_t callers_{}, usable_{};  // the last caller's processors, and those for the workers
};

}  // namespace opsmith
