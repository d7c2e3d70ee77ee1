// Memory that a call of a built library allocates for itself.
#pragma once
#include "abi.h"
#if !OPSMITH_BARE
#include "allocation.h"
#endif

namespace opsmith {

#if OPSMITH_BARE
struct Arena {
  char* reserve(i64) { return nullptr; }
};
#else
// A block from malloc, at a multiple of 64 bytes. One that is not large may be kept for the next
// call, since faulting in fresh pages takes longer than many kernels do.
class Arena {
 public:
  Arena() = default;
  explicit Arena(char** kept) : kept_(kept) {}
  ~Arena() {
    deallocate(kept_ && data_ && size() <= kKeptBytes
                   ? __atomic_exchange_n(kept_, data_, __ATOMIC_ACQ_REL)
                   : data_);
  }

  char* reserve(i64 bytes) {
    if (!data_ && kept_) data_ = __atomic_exchange_n(kept_, nullptr, __ATOMIC_ACQ_REL);
    if (!data_ || bytes > size()) {
      deallocate(data_);
      if (!(data_ = allocate_aligned(bytes, 64))) return nullptr;
      size() = bytes;
    }
    return data_ + 64;
  }

 private:
  // A model is called again and again with the same needs.
  static constexpr i64 kKeptBytes = OPSMITH_WEIGHTS ? 1 << 30 : 64 << 20;
  i64& size() { return *(i64*)data_; }
  char *data_ = nullptr, **kept_ = nullptr;
};
#endif

}  // namespace opsmith
