// Draws from one of NumPy's bit generators, through NumPy's own C functions. Each of these is a
// `RuntimeCall`. frontend/capture/streams.py fills the words of a stream.
#pragma once
#include "procedure.h"

namespace opsmith {

// A stream's first words. The addresses of the functions follow them.
enum StreamWord { kBitGenerator, kSpareNormal };

// As NumPy's `bitgen_t` starts.
struct BitGenerator {
  void* state;
  u64 (*next_uint64)(void*);
  u32 (*next_uint32)(void*);
  f64 (*next_double)(void*);
};

OPS_INLINE i64 stream_word(const Part<1>& stream, i64 k) {
  return get<i64>(stream.address + 8 * k);
}

OPS_INLINE int draw_uniform(Frame*, f64& found, Part<1> stream) {
  const auto* const bits = (const BitGenerator*)stream_word(stream, kBitGenerator);
  found = bits->next_double(bits->state);
  return 0;
}

template <class Result, class... Parameters>
OPS_INLINE int draw_by(Frame*, Result& found, Part<1> stream, i64 function, Parameters... given) {
  const auto draw = (Result (*)(i64, Parameters...))stream_word(stream, function);
  found = draw(stream_word(stream, kBitGenerator), given...);
  return 0;
}

// A `RandomState` draws normal numbers in pairs. It keeps a flag, and in the next word the spare
// one.
OPS_INLINE int swap_spare_normal(Frame*, bool& had, f64& old, Part<1> stream, bool has, f64 spare) {
  const i64 at = stream_word(stream, kSpareNormal);
  had = get<i32>(at), old = get<f64>(at + 8);
  put(at, i32(has)), put(at + 8, spare);
  return 0;
}

}  // namespace opsmith
