// Checks the Fletcher's sums that end a weights file. Unlike SHA-256, they run at memory's speed.
#pragma once
#include "on_cpu.h"
#if OPSMITH_THREADS
#include "thread.h"
#endif

namespace opsmith {

// In two lanes of 64 bits: of the words, and of their upper halves alone, or errors in their top
// bits could cancel. The sums of those sums make the order count.
struct Checksum {
  typedef u64 Pair __attribute__((vector_size(16)));
  Pair sums[2], sums_of_sums[2];

  __attribute__((always_inline)) void add_line(const char* line) {
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) {
      const Pair words = ((const Pair*)line)[k];
      sums_of_sums[0] += sums[0] += words;
      sums_of_sums[1] += sums[1] += words >> 32;
    }
  }

  // As if the bytes that `next` summed were added here.
  void append(const Checksum& next, u64 bytes) {
    for (int k = 0; k < 2; k++) {
      sums_of_sums[k] += next.sums_of_sums[k] + sums[k] * (bytes / sizeof(Pair));
      sums[k] += next.sums[k];
    }
  }
};

struct ChecksumPart {
  const char* data;
  size_t bytes;  // a multiple of 128
  Checksum found;

  // Reading both halves at once keeps more loads in flight.
  static void* sum(void* argument) {
    ChecksumPart& part = *(ChecksumPart*)argument;
    const size_t half = part.bytes / 2;
    Checksum first{}, second{};
    for (const char *line = part.data, *end = line + half; line < end; line += 64) {
      first.add_line(line);
      second.add_line(line + half);
    }
    (part.found = first).append(second, half);
    return nullptr;
  }
};

// `data` is at a multiple of 64, and its checksum follows it. A large file is summed by threads
// that end here: a caller who has a pool of its own must not be left with the library's.
static bool is_intact(const char* data, size_t bytes) {
  constexpr int kMostParts = OPSMITH_THREADS ? 16 : 1;
  const Backend usual("", nullptr);
  const int count = min<size_t>(min(((const Host&)usual).threads, kMostParts), 1 + (bytes >> 22));
  const size_t each = bytes / 128 / count * 128;
  ChecksumPart parts[kMostParts];
  bool started[kMostParts] = {};
  for (int k = 0; k < count; k++) parts[k] = {data + k * each, each};
#if OPSMITH_THREADS
  SystemThread threads[kMostParts];
  for (int k = 1; k < count; k++) started[k] = threads[k].start(ChecksumPart::sum, parts + k);
#endif
  Checksum total{{{1, 1}, {1, 1}}, {{1, 1}, {1, 1}}};  // from 1, so that zeros do not pass
  for (int k = 0; k < count; k++) {
    if (!started[k]) ChecksumPart::sum(parts + k);
#if OPSMITH_THREADS
    else threads[k].join();
#endif
    total.append(parts[k].found, each);
  }
  for (size_t at = count * each; at < bytes; at += 64) total.add_line(data + at);
  return !__builtin_memcmp(&total, data + bytes, sizeof total);
}

}  // namespace opsmith
