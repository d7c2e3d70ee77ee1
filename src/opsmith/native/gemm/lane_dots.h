// What one step of a GEMM microkernel does in each lane of an accumulator.
//
// A lane of either operand holds kGroup adjacent elements of K: one float, two bfloat16 or four
// bytes. A `LaneDot` adds their dot product. Where the processor has no instruction for that, it
// takes kParts turns, on a part of each lane at a time. So one layout of the weights serves all.
#pragma once
#include "memory.h"

namespace opsmith {

// With a plain `fma`, GCC moves the accumulators between registers, and spills some.
template <class V> OPS_INLINE void accumulate(V& acc, V a, V b) {
#if defined(__FMA__)
  if constexpr (!kIsFloat<V>) acc += a * b;
  else if constexpr (kSize<V> == 4)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
  else asm volatile("vfmadd231pd %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
#else
  acc = fma(a, b, acc);
#endif
}

#if defined(__AVX512F__)
constexpr Feature kByteDots = kVnni512, kBFloatDots = kBFloat512;
#elif defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
constexpr Feature kByteDots = kVnni256, kBFloatDots = kNoFeature;
#elif defined(__aarch64__)
constexpr Feature kByteDots = kDotProd, kBFloatDots = kArmBFloat;
#else
constexpr Feature kByteDots = kNoFeature, kBFloatDots = kNoFeature;
#endif

#if defined(__aarch64__)
using DotByte = i8;  // what the instruction takes as its first factor; the second is signed

// No directive turns these instructions on in clang 14's assembler, so this encodes them.
#define OPS_ARM_DOT(opcode)                                                                     \
  asm volatile(                                                                                 \
      ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29," \
      "30,31\n.set .Lv\\n, \\n\n.endr\n.inst " opcode " | .L%0 | (.L%1 << 5) | (.L%2 << 16)"    \
      : "+w"(acc)                                                                               \
      : "w"(a), "w"(b))
#else
using DotByte = u8;
#endif

// Four products of bytes in each lane. It needs kByteDots.
template <class V> OPS_INLINE void add_byte_dots(V& acc, V a, V b) {
#if defined(__AVX512F__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(a), "x"(b));
#elif defined(__aarch64__)
  OPS_ARM_DOT("0x4e809400");  // sdot
#endif
}

// The nearest bfloat16, for dot products that flush subnormals anyway. It needs kBFloatDots.
template <class V> OPS_INLINE Vec<u16, kLanes<V>> dot_factors(V x) {
#if defined(__AVX512F__)
  Vec<u16, kLanes<V>> halves;
  asm volatile("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  return halves;
#else
  return narrow<kLanes<V>>(BFloat{}, x);
#endif
}

// Two products of int16 in each lane.
template <class V> OPS_INLINE void add_int16_dots(V& acc, V a, V b) {
#if defined(__AVX2__)
  asm("vpmaddwd %2, %1, %0" : "=v"(b) : "v"(a), "v"(b));
  asm volatile("vpaddd %1, %0, %0" : "+v"(acc) : "v"(b));
#elif defined(__x86_64__)
  asm volatile("pmaddwd %2, %1\npaddd %1, %0" : "+x"(acc), "+x"(b) : "x"(a));
#else
  auto low = [](V x) { return Int<V>((UInt<V>)x << 16) >> 16; };
  acc += V(low(a) * low(b) + ((Int<V>)a >> 16) * ((Int<V>)b >> 16));
#endif
}

// Element is A's type, or void for the accumulators' own. Native says to use the instruction.
template <class Element = void, bool Native = true> struct LaneDot {
  static constexpr int kGroup = 1, kParts = 1;
  template <class V> OPS_INLINE V left(V a, int) { return a; }
  template <class V> OPS_INLINE V right(V b, int) { return b; }
  template <class V> OPS_INLINE void add(V& acc, V a, V b) { accumulate(acc, a, b); }
};

template <bool Native> struct LaneDot<BFloat, Native> {
  using Acc = f32;
  static constexpr int kGroup = 2, kParts = Native ? 1 : 2;
  static constexpr Feature kNeeds = kBFloatDots;

  // The instruction adds the upper half's product first.
  template <class V> OPS_INLINE V left(V pairs, int part) {
    return Native ? pairs : V(part ? (UInt<V>)pairs << 16 : (UInt<V>)pairs & 0xffff0000);
  }
  template <class V> OPS_INLINE V right(V pairs, int part) { return left(pairs, part); }

  template <class V> OPS_INLINE void add(V& acc, V a, V b) {
    if constexpr (!Native) accumulate(acc, a, b);
#if defined(__AVX512F__)
    else asm volatile("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
#elif defined(__aarch64__)
    else OPS_ARM_DOT("0x6e40fc00");  // bfdot
#endif
  }
};

// B's bytes are signed. The sums are exact either way.
template <bool Native> struct LaneDot<DotByte, Native> {
  using Acc = u32;
  static constexpr int kGroup = 4, kParts = Native ? 1 : 2;
  static constexpr Feature kNeeds = kByteDots;

  // The even or the odd bytes, as int16.
  template <class Byte, class V> OPS_INLINE V widened_bytes(V quads, int part) {
    using Unsigned = Vec<u16, sizeof(V) / 2>;
    const Unsigned upper = part ? (Unsigned)quads : (Unsigned)quads << 8;
    if constexpr (Byte(-1) < 0) return V((Int<Unsigned>)upper >> 8);
    else return V(part ? upper >> 8 : (Unsigned)quads & 0xff);
  }
  template <class V> OPS_INLINE V left(V a, int part) {
    return Native ? a : widened_bytes<DotByte>(a, part);
  }
  template <class V> OPS_INLINE V right(V b, int part) {
    return Native ? b : widened_bytes<i8>(b, part);
  }

  template <class V> OPS_INLINE void add(V& acc, V a, V b) {
    if constexpr (Native) add_byte_dots(acc, a, b);
    else add_int16_dots(acc, a, b);
  }
};

}  // namespace opsmith
