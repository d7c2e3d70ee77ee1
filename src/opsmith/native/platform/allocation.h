// Aligned memory from the heap. `deallocate` frees whatever these give.
#pragma once
#include <stdlib.h>
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "abi.h"

namespace opsmith {

#if defined(_WIN32)
// `_aligned_malloc` has a `free` of its own, and no `calloc` that leaves pages untouched. So each
// block follows a word that says where its memory starts.
inline void* aligned_within(void* start, size_t alignment) {
  if (!start) return nullptr;
  void** const block = (void**)(((size_t)start + alignment) & -alignment);
  block[-1] = start;
  return block;
}

inline void* allocate_at(size_t alignment, size_t bytes) {
  return aligned_within(malloc(bytes + alignment), alignment);
}
inline void* allocate_cleared(size_t bytes) { return aligned_within(calloc(1, bytes + 16), 16); }
inline void deallocate(void* block) { free(block ? ((void**)block)[-1] : nullptr); }
#else
inline void* allocate_at(size_t alignment, size_t bytes) {
  void* block;
  return posix_memalign(&block, alignment, bytes) ? nullptr : block;
}
inline void* allocate_cleared(size_t bytes) { return calloc(1, bytes); }
inline void deallocate(void* block) { free(block); }
#endif

inline void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  madvise((void*)((size_t)memory & -4096), bytes, MADV_HUGEPAGE);
#endif
}

// In huge pages if it is large. Null if there is no room. `header` bytes are added to its size.
inline char* allocate_aligned(i64 bytes, size_t header = 0, size_t alignment = 64) {
  constexpr i64 kHugePage = 2 << 20;
  if ((u64)bytes > ~size_t() / 2) return nullptr;
  if (bytes >= 2 * kHugePage) alignment = kHugePage;
  void* const memory = allocate_at(alignment, bytes + header);
  if (memory && alignment == kHugePage) ask_for_huge_pages(memory, bytes);
  return (char*)memory;
}

}  // namespace opsmith
