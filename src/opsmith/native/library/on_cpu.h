// Runs one call of a built library on the CPU, with its threads and its memory.
#pragma once
#include "block.h"
#include "cpu_steps.h"
#include "flow.h"
#include "report.h"
#if OPSMITH_THREADS
#include "pool.h"
#endif

namespace opsmith {

inline char *kept_temporaries, *kept_scratch;

inline bool (*interrupt)();  // as `set_interrupt` left it

struct LibraryFlow : HeapFlow {
  bool is_stopped() const {
    const auto asked = __atomic_load_n(&interrupt, __ATOMIC_RELAXED);
    return asked && asked();
  }
};

#if OPSMITH_WEIGHTS && OPSMITH_THREADS
inline void (*step_watcher)(int64_t, int64_t, const int64_t*, int);  // as `watch_steps` left it

struct LibrarySteps : CpuSteps {};

__attribute__((noinline)) inline int run_unwatched(CpuSteps& steps, Step& step) {
  return run_step(steps, step);
}

inline int run_step(LibrarySteps& steps, Step& step) {
  const auto watcher = __atomic_load_n(&step_watcher, __ATOMIC_RELAXED);
  if (!watcher || steps.dry) return run_unwatched(steps, step);
  int64_t loops[kMaxRank];  // a driver may change them
  const int rank = step.space.rank;
  for (int d = 0; d < rank; d++) loops[d] = step.space.shape[d];
  const i64 start = nanoseconds();
  const int status = run_unwatched(steps, step);
  watcher(step.place, nanoseconds() - start, loops, rank);
  return status;
}
#else
using LibrarySteps = CpuSteps;
#endif

// on_cuda.h has the same public members.
class Backend : Host {
 public:
  static constexpr bool kCopiesOutputs = true;

  Backend(const char*, const API(context) * context)
      : Host{1, share_out, give_scratch}, context_(context ? *context : API(context){}) {
    threads = context_.threads > 0 ? min(context_.threads, kMaxThreads) : usual_threads();
  }

  // What is wrong with where a tensor lies, or null.
  const char* admit(const DLTensor& tensor, bool) {
    const int type = device_type(tensor);
    return type == kDLCPU || type == kDLCUDAHost ? nullptr : "is not in host memory";
  }

  Host& host() { return *this; }

  const void* const* table(const void* const* entries, int) { return entries; }

  int map(const void* kernel, Space& space) {
    return Map::run(*(const Kernel*)kernel, space, *this);
  }

  int execute(const Run& run) {
    char* memory = temporaries(run.workspace_bytes);
    LibrarySteps steps{*this};
    if (!memory) return kNoMemory;
    if constexpr (!kHasControl) return run.execute(steps, memory);
    Heap heap;
    return run.execute(steps, memory, LibraryFlow{{{}, heap}});
  }

  // The workspace that a program needs. Its kernels only say how much scratch memory they would
  // take.
  i64 measure(const Run& run) {
    i64 scratch = 0;
    most_ = &scratch;
    LibrarySteps steps{*this, true};
    run.execute(steps, nullptr, HostFlow{true});
    most_ = nullptr;
    return run.workspace_bytes + scratch;
  }

 private:
  // Null if there is no room.
  char* temporaries(i64 bytes) {
    if (!context_.workspace) return bytes ? temporaries_.reserve(bytes) : (char*)this;
    i64 padding = -(u64)context_.workspace % 64;
    spare_bytes_ = (i64)min<u64>(context_.workspace_bytes, ~0ull >> 1) - padding - bytes;
    if (spare_bytes_ < 0) return bytes ? nullptr : (char*)this;
    spare_ = (char*)context_.workspace + padding + bytes;
    return spare_ - bytes;
  }

  static int usual_threads() {
#if OPSMITH_THREADS
    static int known;
    int count = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!count) __atomic_store_n(&known, count = default_threads(), __ATOMIC_RELAXED);
    return count;
#else
    return 1;
#endif
  }

  static char* give_scratch(Host& host, i64 bytes) {
    Backend& self = (Backend&)host;
    if (self.most_) {
      *self.most_ = max(*self.most_, bytes);
      return nullptr;
    }
    return self.spare_ && bytes <= self.spare_bytes_ ? self.spare_ : self.scratch_.reserve(bytes);
  }

  static int share_out(Host& host, Work work, const void* context, i64 items, f64 cost,
                       int threads) {
    const API(context) & own = ((Backend&)host).context_;
    if (!own.parallel_for) {
#if OPSMITH_THREADS
      return share_in_pool(host, work, context, items, cost, threads);
#else
      return work(context, 0, items, 0);
#endif
    }
    struct Job {
      Work work;
      const void* context;
      i64 items, claim, next;
      int error;
    };
    Job job{work, context, items, ceil_div(items, 4 * threads), 0, 0};
    auto task = [](void* argument, int thread) {
      Job& job = *(Job*)argument;
      for (i64 begin;
           (begin = __atomic_fetch_add(&job.next, job.claim, __ATOMIC_RELAXED)) < job.items;)
        if (int error = job.work(job.context, begin, min(begin + job.claim, job.items), thread))
          __atomic_store_n(&job.error, error, __ATOMIC_RELAXED);
    };
    own.parallel_for(own.pool, task, &job, threads);
    return job.error;
  }

  API(context) context_;
  Arena temporaries_{&kept_temporaries}, scratch_{&kept_scratch};
  char* spare_ = nullptr;
  i64 spare_bytes_ = 0, *most_ = nullptr;
};

}  // namespace opsmith

#if OPSMITH_WEIGHTS && OPSMITH_THREADS
void API(watch_steps)(void (*watcher)(int64_t, int64_t, const int64_t*, int)) {
  __atomic_store_n(&opsmith::step_watcher, watcher, __ATOMIC_RELAXED);
}
#endif

#if OPSMITH_LOOPS
void API(set_interrupt)(bool (*interrupt)(void)) {
  __atomic_store_n(&opsmith::interrupt, interrupt, __ATOMIC_RELAXED);
}
#endif
