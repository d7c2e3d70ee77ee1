// What a program's branches, loops and run-time sizes need of a CPU: see `Run::control`.
#pragma once
#include "host.h"
#if !OPSMITH_BARE
#include "allocation.h"
#endif

namespace opsmith {

// For data in the host's memory. As it stands it suits a microcontroller, whose plans allocate
// nothing and whose calls nobody interrupts.
struct HostFlow {
  static constexpr bool kRunsControl = true, kRunsProcedures = false;
  bool dry = false;  // the steps only measure their scratch memory, so there are no data to read

  int read(const char* address, int bytes, i64& value) const {
    if (bytes == 1) value = *address != 0;
    else __builtin_memcpy(&value, address, sizeof value);
    return 0;
  }

  char* allocate(i64, i64) const { return nullptr; }
  bool is_stopped() const { return false; }
};

#if !OPSMITH_BARE
// Numbered blocks from malloc, each of which grows to the most that is asked of it.
class Heap {
 public:
  Heap() = default;
  Heap(const Heap&) = delete;
  ~Heap() { clear(); }

  // At a multiple of 64 bytes, or null. What the block held may be lost.
  char* reserve(i64 slot, i64 bytes) {
    if (slot >= count_) {
      auto* more = (Slot*)realloc(slots_, (slot + 1) * sizeof(Slot));
      if (!more) return nullptr;
      for (slots_ = more; count_ <= slot; count_++) slots_[count_] = {};
    }
    Slot& own = slots_[slot];
    if (own.data && bytes <= own.bytes) return own.data;
    deallocate(own.data);
    // A size that grows on each trip of a loop would otherwise allocate on each.
    own.bytes = max(max<i64>(bytes, 64), own.bytes + own.bytes / 2);
    if (!(own.data = allocate_aligned(own.bytes))) own = {};
    return own.data;
  }

  i64 bytes() const {
    i64 total = 0;
    for (i64 k = 0; k < count_; k++) total += slots_[k].bytes;
    return total;
  }

  void clear() {
    while (count_) deallocate(slots_[--count_].data);
    free(slots_);
    slots_ = nullptr;
  }

  void swap(Heap& other) {
    Slot* slots = slots_;
    const i64 count = count_;
    slots_ = other.slots_, count_ = other.count_;
    other.slots_ = slots, other.count_ = count;
  }

 private:
  struct Slot {
    char* data;
    i64 bytes;
  };
  Slot* slots_ = nullptr;
  i64 count_ = 0;
};

struct HeapFlow : HostFlow {
  Heap& heap;

  char* allocate(i64 slot, i64 bytes) const { return heap.reserve(slot, bytes); }
};
#endif

}  // namespace opsmith
