// Checks a model's weights against the library, and points the tables at them.
#pragma once
#include "report.h"
#if OPSMITH_THREADS
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace opsmith {

extern const char kWeightsHeader[65];
extern const void** const
    kWeightPlaces[];  // each holds an offset until there are weights; the last is null
inline const void* weights;

inline bool has_weights() { return __atomic_load_n(&weights, __ATOMIC_ACQUIRE); }

static Status adopt_weights(const char* name, const void* data, u64 bytes) {
  const char* problem = !data || bytes < 64 || memcmp(data, kWeightsHeader, 8)
                            ? "is not a whole weights file"
                        : memcmp(data, kWeightsHeader, 64) ? "holds the weights of another build"
                        : bytes != OPSMITH_WEIGHTS         ? "is truncated or too long"
                        : (size_t)data % 64                ? "is not at a multiple of 64 bytes"
                                                           : nullptr;
  if (problem) return Message(UPPER(BAD_WEIGHTS), name).add("%s", problem);
#if OPSMITH_THREADS
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&mutex);
#endif
  if (!has_weights()) {
    for (auto* place = kWeightPlaces; *place; place++)
      **place = (const char*)data + (size_t)**place;
    __atomic_store_n(&weights, data, __ATOMIC_RELEASE);
  }
#if OPSMITH_THREADS
  pthread_mutex_unlock(&mutex);
#endif
  return UPPER(OK);
}

}  // namespace opsmith

API(status) API(use_weights)(const void* data, size_t bytes) {
  return opsmith::adopt_weights("the buffer", data, bytes);
}

#if OPSMITH_THREADS
API(status) API(load_weights)(const char* path) {
  using namespace opsmith;
  if (!path) return Message(UPPER(BAD_ARGUMENT), "the path").add("is null");
  struct stat about;
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  void* data = file < 0 || fstat(file, &about) ? MAP_FAILED
               : about.st_size ? mmap(nullptr, about.st_size, PROT_READ, MAP_PRIVATE, file, 0)
                               : nullptr;
  const int error = errno;
  if (file >= 0) close(file);
  if (data == MAP_FAILED) return Message(UPPER(BAD_WEIGHTS), path).add("%s", strerror(error));
  const Status status = adopt_weights(path, data, about.st_size);
  if (data && __atomic_load_n(&weights, __ATOMIC_ACQUIRE) != data) munmap(data, about.st_size);
  return status;
}
#endif
