// Reads the numbers that Linux publishes under /proc and /sys.
#pragma once
#include <stdarg.h>
#include <stdio.h>

namespace opsmith {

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

}  // namespace opsmith
