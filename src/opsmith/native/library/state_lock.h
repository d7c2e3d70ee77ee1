// Keeps a second call out of a state that one is using. It never waits, and so needs no threads.
#pragma once
#include "arrays.h"
#include "config.h"

namespace opsmith {

// The lock is a word in the state's last 16 bytes, which no buffer uses. It is taken while it holds
// the complement of its own address, so a `memcpy` of a state that is in use gives one that is
// free.
class StateLock {
 public:
  ~StateLock() {
    if (word_) __atomic_store_n(word_, 0, __ATOMIC_RELEASE);
  }

  // False if another call has it. An array that is not a state is left for the program to refuse.
  bool take(const Array& state) {
    if (state.shape[0] != OPSMITH_STATE || state.strides[0] != 1) return true;
    const size_t address = ((size_t)state.data + OPSMITH_STATE - 8) / 8 * 8;
    if (__atomic_exchange_n((size_t*)address, ~address, __ATOMIC_ACQUIRE) == ~address) return false;
    word_ = (size_t*)address;
    return true;
  }

 private:
  size_t* word_ = nullptr;
};

}  // namespace opsmith
