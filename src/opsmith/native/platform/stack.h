// How far a recursion may take this thread's stack. Kernels include this, so it includes no system
// header.
#pragma once
#include "abi.h"

#if defined(__APPLE__)
struct _opaque_pthread_t;
extern "C" {
_opaque_pthread_t* pthread_self();
void* pthread_get_stackaddr_np(_opaque_pthread_t*);
__SIZE_TYPE__ pthread_get_stacksize_np(_opaque_pthread_t*);
}
#endif

namespace opsmith {

// The lowest address for a frame, which leaves room for the deepest call to run its kernels.
static inline __attribute__((always_inline)) i64 lowest_frame() {
  [[maybe_unused]] constexpr i64 kRoom = 320 << 10;
#if defined(_WIN32)
  i64 end;
  asm volatile("movq %%gs:0x1478, %0" : "=r"(end));  // what GetCurrentThreadStackLimits reads
  return end + kRoom;
#elif defined(__APPLE__)
  _opaque_pthread_t* const self = pthread_self();
  return (i64)pthread_get_stackaddr_np(self) - (i64)pthread_get_stacksize_np(self) + kRoom;
#else
  return (i64)__builtin_frame_address(0) - (4 << 20);  // a thread has 8 MB by default
#endif
}

}  // namespace opsmith
