// Each thread's last error, and the words that messages are made of.
#pragma once
#include <stdarg.h>
#if !OPSMITH_BARE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#endif

#include "abi.h"
#include "config.h"
#include "dtypes.h"
#if OPSMITH_THREADS
#include "thread.h"
#endif

namespace opsmith {

using Status = API(status);

inline const char* dtype_name(int index) {
  return index < kDTypeCount ? kDTypes[index].name : "an unsupported dtype";
}

// Writes this thread's error, and converts to the status that goes with it.
class Message {
 public:
  static constexpr size_t kBytes = OPSMITH_BARE ? 256 : 2048;

  static char* of_this_thread() {
#if OPSMITH_THREADS
    static ThreadSlot slot;
    static bool has_slot;
    static Once once;
    once.run([] { has_slot = slot.create(free); });
    if (has_slot && !slot.get()) slot.set(calloc(kBytes, 1));
    return has_slot ? (char*)slot.get() : nullptr;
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
    print(format, values);
    va_end(values);
    return *this;
  }

  __attribute__((noinline)) Message& shape(int rank, const i64* sizes) {
    add("[");
    for (int d = 0; d < rank; d++) add(d ? ", %lld" : "%lld", (long long)sizes[d]);
    return add("]");
  }

 private:
#if OPSMITH_BARE
  void put(char letter) {
    if (length_ < kBytes - 1) text_[length_++] = letter;
    text_[length_] = 0;
  }

  // The C library's would bring in a heap. This knows only what our messages use.
  void print(const char* format, va_list values) {
    for (; *format; format++) {
      if (*format != '%') {
        put(*format);
        continue;
      }
      while (*format != 's' && *format != 'd' && *format != 'u' && *format != 'g') format++;
      if (*format == 's' || *format == 'g') {
        for (auto* text = *format == 'g' ? "a float" : va_arg(values, const char*); *text;)
          put(*text++);
        continue;
      }
      const i64 number = format[-1] == 'l' ? va_arg(values, long long) : va_arg(values, int);
      if (number < 0) put('-');
      u32 size = number < 0 ? -number : number, unit = 1;
      while (size / unit > 9) unit *= 10;
      if (number != i32(number)) put('?');
      else
        for (; unit; unit /= 10) put('0' + size / unit % 10);
    }
  }
#else
  void print(const char* format, va_list values) {
    vsnprintf(text_ + length_, kBytes - length_, format, values);
    length_ = strlen(text_);
  }
#endif

  Status status_;
  char* text_;
  size_t length_ = 0;
};

}  // namespace opsmith
