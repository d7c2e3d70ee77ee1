// Each thread's last error, and the words that messages are made of.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#if OPSMITH_THREADS
#include <pthread.h>
#endif

namespace opsmith {

using Status = API(status);

// In the order of `dtypes.ALL`.
constexpr struct { char name[11]; uint8_t code, bits; } kDTypes[] = {
    {"bool", kDLBool, 8},      {"int8", kDLInt, 8},         {"int16", kDLInt, 16},       {"int32", kDLInt, 32},
    {"int64", kDLInt, 64},     {"uint8", kDLUInt, 8},       {"uint16", kDLUInt, 16},     {"uint32", kDLUInt, 32},
    {"uint64", kDLUInt, 64},   {"float16", kDLFloat, 16},   {"bfloat16", kDLBfloat, 16}, {"float32", kDLFloat, 32},
    {"float64", kDLFloat, 64}, {"complex64", kDLComplex, 64}, {"complex128", kDLComplex, 128},
};
constexpr int kDTypeCount = 15, kInt64 = 4, kFloat64 = 12;

// kDTypeCount for one that no kernel takes.
inline int dtype_index(DLDataType dtype) {
  int index = 0;
  while (index < kDTypeCount && (kDTypes[index].code != dtype.code || kDTypes[index].bits != dtype.bits || dtype.lanes != 1)) index++;
  return index;
}

inline const char* dtype_name(int index) { return index < kDTypeCount ? kDTypes[index].name : "an unsupported dtype"; }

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

  explicit Message(const char* name) : text_(of_this_thread()) { add("%s: ", name); }

  __attribute__((format(printf, 2, 3), noinline)) Message& add(const char* format, ...) {
    if (!text_) return *this;
    va_list values;
    va_start(values, format);
    vsnprintf(text_ + length_, kBytes - length_, format, values);
    va_end(values);
    length_ = strlen(text_);
    return *this;
  }

  __attribute__((noinline)) Message& shape(int rank, const int64_t* sizes) {
    add("[");
    for (int d = 0; d < rank; d++) add(d ? ", %lld" : "%lld", (long long)sizes[d]);
    return add("]");
  }

 private:
  char* text_;
  size_t length_ = 0;
};

}  // namespace opsmith
