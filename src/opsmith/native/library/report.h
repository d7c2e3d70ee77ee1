// Each thread's last error, and the words that messages are made of.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"
#include "config.h"
#include "dtypes.h"
#if OPSMITH_THREADS
#include <pthread.h>
#endif

namespace opsmith {

using Status = API(status);

inline const char* dtype_name(int index) {
  return index < kDTypeCount ? kDTypes[index].name : "an unsupported dtype";
}

// Writes this thread's error, and converts to the status that goes with it.
class Message {
 public:
  static constexpr size_t kBytes = 2048;

  // A `thread_local` would make the library depend on the dynamic linker.
  static char* of_this_thread() {
#if OPSMITH_THREADS
    static pthread_key_t key;
    static bool has_key;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, [] { has_key = pthread_key_create(&key, free) == 0; });
    if (has_key && !pthread_getspecific(key)) pthread_setspecific(key, calloc(kBytes, 1));
    return has_key ? (char*)pthread_getspecific(key) : nullptr;
#else
    static char text[kBytes];
    return text;
#endif
  }

  Message(Status status, const char* name) : status_(status), text_(of_this_thread()) {
    add("%s: ", name);
  }

  operator Status() const { return status_; }

  __attribute__((format(printf, 2, 3), noinline)) Message& add(const char* format, ...) {
    if (!text_) return *this;
    va_list values;
    va_start(values, format);
    vsnprintf(text_ + length_, kBytes - length_, format, values);
    va_end(values);
    length_ = strlen(text_);
    return *this;
  }

  __attribute__((noinline)) Message& shape(int rank, const i64* sizes) {
    add("[");
    for (int d = 0; d < rank; d++) add(d ? ", %lld" : "%lld", (long long)sizes[d]);
    return add("]");
  }

 private:
  Status status_;
  char* text_;
  size_t length_ = 0;
};

}  // namespace opsmith
