// A model's weights, which are checked against the library, and its state.
#pragma once
#include "report.h"
#if !OPSMITH_BARE
#include "checksum.h"
#endif
#if OPSMITH_THREADS
#include "mapped_file.h"
#include "thread.h"
#endif

namespace opsmith {

struct StateStart {
  u64 at, from, bytes;
};

extern const char kWeightsHeader[];      // on a microcontroller, all of the weights follow it
extern const StateStart kStateStarts[];  // the last has no bytes
inline size_t loaded;                    // the address of the weights, plus 1 if they are mapped

#if OPSMITH_THREADS
inline const ThreadSlot* selection() {
  static ThreadSlot slot, *made;
  static Once once;
  once.run([] { made = slot.create(nullptr) ? &slot : nullptr; });
  return made;
}
#endif

// Those that serve this thread, or null.
inline const char* current_weights() {
  if (OPSMITH_BARE) return kWeightsHeader;
#if OPSMITH_THREADS
  if (const ThreadSlot* slot = selection())
    if (const void* selected = slot->get()) return (const char*)selected;
#endif
  return (const char*)(__atomic_load_n(&loaded, __ATOMIC_ACQUIRE) & -2);
}

static Status no_weights(const char* name) {
  return Message(UPPER(BAD_WEIGHTS), name).add("the weights have not been loaded");
}

#if !OPSMITH_BARE
// The header has the contents' digest from byte 24, and that of the code that reads them from 56.
static Status check_weights(const char* name, const void* data, u64 bytes, bool takes_tunes) {
  auto differs = [&](int from, int to) {
    return __builtin_memcmp((const char*)data + from, kWeightsHeader + from, to - from) != 0;
  };
  const char* problem =
      !data || bytes < 64 || differs(0, 8) ? "is not a whole weights file"
      : takes_tunes && (differs(8, 24) || differs(56, 64))
          ? "holds the weights of another model, or of one that was built another way"
      : !takes_tunes && differs(8, 64)                  ? "holds the weights of another build"
      : bytes != OPSMITH_WEIGHTS                        ? "is truncated or too long"
      : (size_t)data % 64                               ? "is not at a multiple of 64 bytes"
      : !is_intact((const char*)data + 64, bytes - 128) ? "is damaged; download or build it again"
                                                        : nullptr;
  return problem ? Message(UPPER(BAD_WEIGHTS), name).add("%s", problem) : UPPER(OK);
}

static bool adopt(size_t weights) {
  size_t none = 0;
  return __atomic_compare_exchange_n(&loaded, &none, weights, false, __ATOMIC_RELEASE,
                                     __ATOMIC_RELAXED);
}
#endif

#if OPSMITH_THREADS
static Status map_weights(const char* path, const void** weights, bool takes_tunes) {
  if (!path || !weights)
    return Message(UPPER(BAD_ARGUMENT), path ? "the result" : "the path").add("is null");
  const auto [data, size, error] = map_file(path);
  *weights = nullptr;
  if (error) return Message(UPPER(BAD_WEIGHTS), path).add("%s", strerror(error));
  const Status status = check_weights(path, data, size, takes_tunes);
  if (!status) *weights = data;
  else if (data) unmap_file(data, size);
  return status;
}
#endif

}  // namespace opsmith

#if !OPSMITH_BARE
API(status) API(use_weights)(const void* data, size_t bytes) {
  const API(status) status = opsmith::check_weights("the buffer", data, bytes, false);
  if (!status) opsmith::adopt((size_t)data);
  return status;
}

void API(unload_weights)() {
  [[maybe_unused]] const auto old = __atomic_exchange_n(&opsmith::loaded, 0, __ATOMIC_ACQ_REL);
#if OPSMITH_THREADS
  if (old & 1) opsmith::unmap_file((void*)(old - 1), OPSMITH_WEIGHTS);
#endif
}
#endif

#if OPSMITH_THREADS
API(status) API(load_weights)(const char* path) {
  const void* data;
  const API(status) status = opsmith::map_weights(path, &data, false);
  if (!status && !opsmith::adopt((size_t)data + 1)) opsmith::unmap_file(data, OPSMITH_WEIGHTS);
  return status;
}

API(status) API(open_weights)(const char* path, const API(weights) * *weights) {
  return opsmith::map_weights(path, (const void**)weights, true);
}

API(status) API(select_weights)(const API(weights) * weights) {
  const auto* slot = opsmith::selection();
  if (slot && slot->set(weights)) return UPPER(OK);
  return opsmith::Message(UPPER(NO_MEMORY), "the weights")
      .add("cannot be selected for this thread");
}

void API(close_weights)(const API(weights) * weights) {
  if (!weights) return;
  if (opsmith::current_weights() == (const char*)weights) API(select_weights)(nullptr);
  opsmith::unmap_file(weights, OPSMITH_WEIGHTS);
}
#endif

#if OPSMITH_STATE
size_t API(state_bytes)() { return OPSMITH_STATE; }

API(status) API(state_init)(void* state) {
  using namespace opsmith;
  const char* weights = current_weights();
  if (!state) return Message(UPPER(BAD_ARGUMENT), "the state").add("is null");
  if (!weights && kStateStarts->bytes) return no_weights("the state");
  __builtin_memset(state, 0, OPSMITH_STATE);
  for (const StateStart* start = kStateStarts; start->bytes; start++)
    __builtin_memcpy((char*)state + start->at, weights + start->from, start->bytes);
  return UPPER(OK);
}

namespace opsmith {

// A typed function's state, as the tensor that the operator takes.
struct StateTensor {
  int64_t size = OPSMITH_STATE;
  DLTensor tensor;

  StateTensor(void* state) : tensor{state, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &size, nullptr, 0} {}
};

}  // namespace opsmith
#endif
