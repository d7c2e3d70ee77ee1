// Threads, locks, each thread's own pointers, and the clock.
#pragma once
#include "abi.h"
#include "symbols.h"
#include "win32.h"
#if !defined(_WIN32)
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#endif

namespace opsmith {

// As glibc gives a thread. Other systems give from 128 kB to 1 MB, unless they are asked.
constexpr size_t kThreadStack = 8 << 20;

#if defined(_WIN32)
struct Mutex {
  SRWLOCK handle = SRWLOCK_INIT;
  void lock() { AcquireSRWLockExclusive(&handle); }
  void unlock() { ReleaseSRWLockExclusive(&handle); }
};

struct Condition {
  CONDITION_VARIABLE handle = CONDITION_VARIABLE_INIT;
  void wait(Mutex& held) { SleepConditionVariableSRW(&handle, &held.handle, INFINITE, 0); }
  void wake_all() { WakeAllConditionVariable(&handle); }
};

struct Once {
  INIT_ONCE handle = INIT_ONCE_STATIC_INIT;
  void run(void (*first)()) {
    const auto call = [](INIT_ONCE*, void* first, void**) { return ((void (*)())first)(), TRUE; };
    InitOnceExecuteOnce(&handle, call, (void*)first, nullptr);
  }
};

struct ThreadSlot {
  DWORD key;
  bool create(void (*destroy)(void*)) {
    keep_this_code_loaded();
    return (key = FlsAlloc(destroy)) != FLS_OUT_OF_INDEXES;
  }
  void* get() const { return FlsGetValue(key); }
  bool set(const void* value) const { return FlsSetValue(key, (void*)value); }
};

struct SystemThread {
  HANDLE handle;
  bool start(void* (*main)(void*), void* argument) {
    keep_this_code_loaded();
    return handle = CreateThread(nullptr, kThreadStack, (LPTHREAD_START_ROUTINE)(void*)main,
                                 argument, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr);
  }
  void detach() { CloseHandle(handle); }
  void join() { WaitForSingleObject(handle, INFINITE), detach(); }
};

struct SignalsBlocked {};
inline void in_forked_child(void (*)()) {}
inline void yield_core() { SwitchToThread(); }

inline i64 nanoseconds() {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return ticks.QuadPart / rate.QuadPart * 1000000000 +
         ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}
#else
struct Mutex {
  pthread_mutex_t handle = PTHREAD_MUTEX_INITIALIZER;
  void lock() { pthread_mutex_lock(&handle); }
  void unlock() { pthread_mutex_unlock(&handle); }
};

struct Condition {
  pthread_cond_t handle = PTHREAD_COND_INITIALIZER;
  void wait(Mutex& held) { pthread_cond_wait(&handle, &held.handle); }
  void wake_all() { pthread_cond_broadcast(&handle); }
};

struct Once {
  pthread_once_t handle = PTHREAD_ONCE_INIT;
  void run(void (*first)()) { pthread_once(&handle, first); }
};

// A pointer for each thread. A `thread_local` would make a library depend on the dynamic linker.
struct ThreadSlot {
  pthread_key_t key;
  // `destroy` may be null. It gets a thread's pointer when the thread ends.
  bool create(void (*destroy)(void*)) { return !pthread_key_create(&key, destroy); }
  void* get() const { return pthread_getspecific(key); }
  bool set(const void* value) const { return !pthread_setspecific(key, value); }
};

struct SystemThread {
  pthread_t handle;
  bool start(void* (*main)(void*), void* argument) {
#if defined(__GLIBC__)
    return !pthread_create(&handle, nullptr, main, argument);
#else
    keep_this_code_loaded();
    pthread_attr_t options;
    pthread_attr_init(&options);
    pthread_attr_setstacksize(&options, kThreadStack);
    const bool has_started = !pthread_create(&handle, &options, main, argument);
    pthread_attr_destroy(&options);
    return has_started;
#endif
  }
  void detach() { pthread_detach(handle); }
  void join() { pthread_join(handle, nullptr); }
};

// Threads that start while this lives never get a signal.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

inline void in_forked_child(void (*run)()) { pthread_atfork(nullptr, nullptr, run); }
inline void yield_core() { sched_yield(); }

inline i64 nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}
#endif

}  // namespace opsmith
