// The dot product that is a microcontroller's whole microkernel.
#pragma once
#include "memory.h"

namespace opsmith {

// Elements are aligned there, so that a float loads straight into its register.
template <class T, class Stored> OPS_INLINE T element(const char* at) {
  if constexpr (__is_class(Stored)) return Memory<Stored, Vec<T, 1>>::load(at, One{})[0];
  else return *(const Stored*)at;
}

template <class T, class Left, class Right>
static void dot_product(char* total, const char* a, int a_step, const char* b, int b_step,
                        int count) {
  for (; count > 0; count -= 256) {  // restarting the accumulator bounds the error
    T acc = 0;
    for (int rest = count < 256 ? count : 256; rest > 0; rest--, a += a_step, b += b_step)
      acc += element<T, Left>(a) * element<T, Right>(b);
    *(T*)total += acc;
  }
}

template <class T, class Left, class Right> constexpr Dot make_dot() {
  return {dot_product<T, Left, Right>, sizeof(Left), sizeof(Right)};
}

}  // namespace opsmith
