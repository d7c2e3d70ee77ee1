// Reads the numbers that Linux publishes under /proc and /sys, and macOS by `sysctl`.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace opsmith {

#if defined(__APPLE__)
// 0 if there is none of that name.
inline long system_number(const char* name) {
  long found = 0;  // some fill only its lower half
  size_t bytes = sizeof found;
  return sysctlbyname(name, &found, &bytes, nullptr, 0) ? 0 : found;
}
#elif defined(__linux__)
// `fscanf`, which a recent glibc's header turns into a function that older ones lack.
extern "C" int scan_file(FILE*, const char* format, ...) __asm__("fscanf");

// A file's first two numbers, which one character parts. Either is -1 if it is not there.
struct Numbers {
  long first = -1, second = -1;
};

// `format` and the rest give the path.
__attribute__((cold, format(printf, 1, 2))) inline Numbers read_numbers(const char* format, ...) {
  char path[4096];
  va_list parts;
  va_start(parts, format);
  vsnprintf(path, sizeof path, format, parts);
  va_end(parts);
  Numbers found;
  if (FILE* file = fopen(path, "re")) {
    scan_file(file, "%ld%*c%ld", &found.first, &found.second);
    fclose(file);
  }
  return found;
}
#endif

}  // namespace opsmith
