// What a kernel's driver gets from whoever calls it: threads and working memory.
#pragma once
#include "abi.h"
#include "tables.h"

namespace opsmith {

constexpr int kMaxThreads = 256;

template <class T> constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T max(T a, T b) { return a < b ? b : a; }
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 aligned(i64 bytes) { return ceil_div(bytes, 64) * 64; }

// Unravels a flat index by one dimension: returns `index % base`, and keeps the quotient.
inline i64 next_digit(i64& index, i64 base) {
  const i64 quotient = index < base ? 0 : index / base, digit = index - quotient * base;
  index = quotient;
  return digit;
}

// Runs items [begin, end) and returns 0 or an error. `thread` is below the count asked for.
using Work = int (*)(const void* context, i64 begin, i64 end, int thread);

struct Host {
  int threads;
  int (*share)(Host&, Work, const void* context, i64 items, f64 cost, int threads);
  // Returns 64-byte aligned memory, which the next request may reuse, or null.
  char* (*scratch)(Host&, i64 bytes);

  // May set `stopped`, as on Ctrl-C. A long call's threads poll every few milliseconds at least.
  void (*poll)(Host&) = nullptr;
  f64 spent = 0;
  bool stopped = false;

  static constexpr f64 kLongCost = 1e7;
  bool is_stopped() {
    if (spent < kLongCost || !poll) return false;
    poll(*this);
    return __atomic_load_n(&stopped, __ATOMIC_RELAXED);
  }

  // Costs are in cycles, roughly. Handing work to a spinning thread takes about a microsecond.
  int threads_for(f64 cost) const { return cost < 10000 ? 1 : (int)min<f64>(threads, cost / 5000); }

  int run(Work work, const void* context, i64 items, f64 cost, int wanted) {
    wanted = (int)min<i64>(wanted, items);
    spent += cost;
    return wanted < 2 ? work(context, 0, items, 0)
                      : share(*this, work, context, items, cost, wanted);
  }
};

// Lays out buffers in scratch memory. `add` returns each one's offset.
struct ScratchLayout {
  i64 bytes = 0;

  i64 add(i64 size) {
    i64 offset = bytes;
    bytes += aligned(size);
    return offset;
  }
};

}  // namespace opsmith
