// The inner loop of a product on a microcontroller.
#pragma once
#include "memory.h"

namespace opsmith {

// Elements are aligned there, so that a float loads straight into its register.
template <class T, class Stored> OPS_INLINE T element(const char* at) {
  if constexpr (__is_class(Stored)) return Memory<Stored, Vec<T, 1>>::load(at, One{})[0];
  else return *(const Stored*)at;
}

template <class T, class Left, class Right>
static void add_products(char* total, const char* a, int a_step, const char* b, int b_step,
                         int count) {
  for (; count > 0; count -= 256) {  // starting afresh bounds the error
    T sum = 0;
    for (int rest = count < 256 ? count : 256; rest > 0; rest--, a += a_step, b += b_step)
      sum += element<T, Left>(a) * element<T, Right>(b);
    *(T*)total += sum;
  }
}

template <class T, class Left, class Right> constexpr Dot make_dot() {
  return {add_products<T, Left, Right>, sizeof(Left), sizeof(Right)};
}

}  // namespace opsmith
