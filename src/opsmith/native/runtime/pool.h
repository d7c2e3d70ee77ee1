// A fork-join thread pool with work stealing. A job's items are split into a range for each thread,
// which it claims a chunk at a time. Idle workers spin for 100 us, and then sleep.
//
// The caller works too, and never waits for a worker that has not started, so a busy or sleeping
// pool costs a call almost nothing.
#pragma once
#include <fenv.h>

#include "cores.h"
#include "host.h"
#include "thread.h"

namespace opsmith {

// A thread's rounding mode and exception flags.
struct FloatState {
#if defined(__x86_64__)
  unsigned state = __builtin_ia32_stmxcsr();
  void restore() const {
    if (state != __builtin_ia32_stmxcsr()) __builtin_ia32_ldmxcsr(state);  // which is slow
  }
#else
  fenv_t state;
  FloatState() { fegetenv(&state); }
  void restore() const { fesetenv(&state); }
#endif
};

class Pool {
 public:
  int run(Host& host, Work work, const void* context, i64 items, f64 cost, int wanted) {
    if (__atomic_exchange_n(&busy_, true, __ATOMIC_ACQUIRE)) return work(context, 0, items, 0);

    // Each thread starts on the same range in every call, which keeps its cache warm.
    i64 chunks = (i64)max(1.0, min(cost / wanted / kCostPerChunk, 16.0));
    job_ = {.work = work,
            .context = context,
            .chunk = ceil_div(items, chunks * wanted),
            .threads = wanted,
            .error = 0,
            .float_state = FloatState()};
    for (int i = 0; i < wanted; i++) {
      ranges_[i].next = items * i / wanted;
      ranges_[i].end = items * (i + 1) / wanted;
    }
    __atomic_store_n(&state_, ++epoch_ << 32 | kOpen, __ATOMIC_SEQ_CST);
    cores_.avoid_this_one(threads_, started_);
    const bool asleep = started_ < wanted - 1 || __atomic_load_n(&sleepers_, __ATOMIC_SEQ_CST);
    // Waking takes longer than a small job, so it pays only when more jobs are likely to follow.
    if (asleep && (cost >= kCostWorthWaking || nanoseconds() - last_solo_ < kSpinNanoseconds))
      wake(wanted);

    run_and_steal(0);
    if (asleep) last_solo_ = nanoseconds();
    u64 state = __atomic_and_fetch(&state_, ~kOpen, __ATOMIC_ACQ_REL);
    for (int spins = 1; state & kActiveMask; spins++) {
      relax(spins);
      if (spins % 1024 == 0) host.is_stopped();
      state = __atomic_load_n(&state_, __ATOMIC_ACQUIRE);
    }
    int error = job_.error;
    __atomic_store_n(&busy_, false, __ATOMIC_RELEASE);
    return error;
  }

 private:
  static constexpr f64 kCostPerChunk = 12000, kCostWorthWaking = 100000;
  static constexpr i64 kSpinNanoseconds = 100000;
  static constexpr u64 kOpen = 1ull << 31, kActiveMask = kOpen - 1;

  struct Job {
    Work work;
    const void* context;
    i64 chunk;
    int threads, error;
    FloatState float_state;
  };
  struct alignas(64) Range {
    i64 next, end;
  };
  struct Worker {
    Pool* pool;
    int thread;
  };

  // Yielding matters when the thread that is waited for shares this core.
  static void relax(int spins) {
    if (spins % 256 == 0) yield_core();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void wake(int wanted) {
    if (started_ < wanted - 1) start(wanted - 1);
    mutex_.lock();
    __atomic_store_n(&sleepers_, 0, __ATOMIC_SEQ_CST);
    wakeup_.wake_all();
    mutex_.unlock();
  }

  void start(int workers) {
    cores_.forget();
    [[maybe_unused]] const SignalsBlocked blocked;  // they belong to the program's own threads
    for (; started_ < workers; started_++) {
      if (!threads_[started_].start(worker_main, &(workers_[started_] = {this, started_ + 1})))
        break;
      threads_[started_].detach();
    }
    cores_.avoid_this_one(threads_, started_);
  }

  static void* worker_main(void* argument) {
    const Worker& worker = *(Worker*)argument;
    for (u64 seen = 0;;) seen = worker.pool->run_next_job(seen, worker.thread);
    return nullptr;
  }

  u64 run_next_job(u64 seen, int thread) {
    u64 state;
    i64 deadline = 0;
    for (int spins = 1; (state = __atomic_load_n(&state_, __ATOMIC_ACQUIRE)) >> 32 == seen;
         spins++) {
      relax(spins);
      if (spins % 64) continue;
      if (!deadline) deadline = nanoseconds() + kSpinNanoseconds;
      if (nanoseconds() < deadline) continue;
      mutex_.lock();
      __atomic_store_n(&sleepers_, 1, __ATOMIC_SEQ_CST);
      if (__atomic_load_n(&state_, __ATOMIC_SEQ_CST) >> 32 == seen) wakeup_.wait(mutex_);
      mutex_.unlock();
      deadline = 0;
    }
    while (state & kOpen) {
      if (!__atomic_compare_exchange_n(&state_, &state, state + 1, true, __ATOMIC_ACQUIRE,
                                       __ATOMIC_RELAXED))
        continue;
      if (thread < job_.threads) {
        job_.float_state.restore();
        run_and_steal(thread);
      }
      __atomic_sub_fetch(&state_, 1, __ATOMIC_RELEASE);
      break;
    }
    return state >> 32;
  }

  // Finishes the thread's own range, then steals chunks from the others.
  void run_and_steal(int thread) {
    for (int i = 0; i < job_.threads; i++) {
      Range& range = ranges_[(thread + i) % job_.threads];
      while (__atomic_load_n(&range.next, __ATOMIC_RELAXED) < range.end) {
        i64 begin = __atomic_fetch_add(&range.next, job_.chunk, __ATOMIC_RELAXED);
        if (begin >= range.end) break;
        int error = job_.work(job_.context, begin, min(begin + job_.chunk, range.end), thread);
        if (error) __atomic_store_n(&job_.error, error, __ATOMIC_RELAXED);
      }
    }
  }

  alignas(64) u64 state_ = 0;  // the job's epoch << 32, kOpen, and the count of workers in it
  Job job_{};
  alignas(64) bool busy_ = false;
  u64 epoch_ = 0;
  i64 last_solo_ = 0;  // the end of the last job that found the workers asleep
  int started_ = 0, sleepers_ = 0;
  WorkerCores cores_;
  Mutex mutex_;
  Condition wakeup_;
  Range ranges_[kMaxThreads]{};
  Worker workers_[kMaxThreads]{};
  SystemThread threads_[kMaxThreads]{};
};

inline Pool pool;

inline int share_in_pool(Host& host, Work work, const void* context, i64 items, f64 cost,
                         int threads) {
  static Once once;
  // A forked child has none of the parent's threads.
  once.run([] { in_forked_child([] { pool = Pool(); }); });
  return pool.run(host, work, context, items, cost, threads);
}

}  // namespace opsmith
