// The threads and memory of one call of a built library.
#pragma once
#include "host.h"
#include "report.h"
#if OPSMITH_THREADS
#include <unistd.h>

#include "pool.h"
#endif

namespace opsmith {

// A block from malloc, at a multiple of 64 bytes. One that is not large may be kept for the next
// call, since faulting in fresh pages takes longer than many kernels do.
class Block {
 public:
  explicit Block(char** kept = nullptr) : kept_(kept) {}
  ~Block() { free(kept_ && data_ && size() <= kKeptBytes ? __atomic_exchange_n(kept_, data_, __ATOMIC_ACQ_REL) : data_); }

  char* reserve(i64 bytes) {
    if (!data_ && kept_) data_ = __atomic_exchange_n(kept_, nullptr, __ATOMIC_ACQ_REL);
    if (!data_ || bytes > size()) {
      free(data_);
      if ((u64)bytes > ~size_t() / 2 || posix_memalign((void**)&data_, 64, bytes + 64)) return data_ = nullptr;
      size() = bytes;
    }
    return data_ + 64;
  }

 private:
  static constexpr i64 kKeptBytes = 64 << 20;
  i64& size() { return *(i64*)data_; }
  char *data_ = nullptr, **kept_;
};

inline char *kept_temporaries, *kept_scratch;

class Resources : public Host {
 public:
  explicit Resources(const API(context)* context) : Host{1, share_out, give_scratch}, context_(context ? *context : API(context){}) {
    threads = context_.threads > 0 ? min(context_.threads, kMaxThreads) : default_threads();
  }

  // Null if there is no room.
  char* temporaries(i64 bytes) {
    if (!context_.workspace) return bytes ? temporaries_.reserve(bytes) : (char*)this;
    i64 padding = -(u64)context_.workspace % 64;
    spare_bytes_ = (i64)min<u64>(context_.workspace_bytes, ~0ull >> 1) - padding - bytes;
    if (spare_bytes_ < 0) return bytes ? nullptr : (char*)this;
    spare_ = (char*)context_.workspace + padding + bytes;
    return spare_ - bytes;
  }

  // From now on, kernels only say how much scratch memory they would take.
  void measure_into(i64* most) { most_ = most; }

 private:
  static int default_threads() {
#if OPSMITH_THREADS
    static int known;
    int count = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (count) return count;
    const char* chosen = getenv("OPSMITH_NUM_THREADS");
    cpu_set_t cores;
    if (!chosen || (count = atoi(chosen)) < 1) count = sched_getaffinity(0, sizeof cores, &cores) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&cores);
    __atomic_store_n(&known, count = max(1, min(count, kMaxThreads)), __ATOMIC_RELAXED);
    return count;
#else
    return 1;
#endif
  }

  static char* give_scratch(Host& host, i64 bytes) {
    Resources& self = (Resources&)host;
    if (self.most_) return *self.most_ = max(*self.most_, bytes), nullptr;
    return self.spare_ && bytes <= self.spare_bytes_ ? self.spare_ : self.scratch_.reserve(bytes);
  }

  static int share_out(Host& host, Work work, const void* context, i64 items, f64 cost, int threads) {
    const API(context)& own = ((Resources&)host).context_;
    if (!own.parallel_for) {
#if OPSMITH_THREADS
      return share_in_pool(host, work, context, items, cost, threads);
#else
      return work(context, 0, items, 0);
#endif
    }
    struct Job { Work work; const void* context; i64 items, claim, next; int error; };
    Job job{work, context, items, ceil_div(items, 4 * threads), 0, 0};
    auto task = [](void* argument, int thread) {
      Job& job = *(Job*)argument;
      for (i64 begin; (begin = __atomic_fetch_add(&job.next, job.claim, __ATOMIC_RELAXED)) < job.items;)
        if (int error = job.work(job.context, begin, min(begin + job.claim, job.items), thread)) __atomic_store_n(&job.error, error, __ATOMIC_RELAXED);
    };
    own.parallel_for(own.pool, task, &job, threads);
    return job.error;
  }

  API(context) context_;
  Block temporaries_{&kept_temporaries}, scratch_{&kept_scratch};
  char* spare_ = nullptr;
  i64 spare_bytes_ = 0, *most_ = nullptr;
};

}  // namespace opsmith
