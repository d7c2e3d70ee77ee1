// Integer GEMM microkernels for weights of 8 or 4 bits. The driver is the runtime's
// quantised_matmul.h. passes/panels.py prepacks B, in the layout that abi.h's `Quantised` gives.
//
// A is quantised dynamically to int8, with a scale for each group of 32 along K.
//
//   for each NR columns of B, MR rows of A
//     for each group of K
//       int32 accumulators = the group's dot products, which are exact with any instruction
//       float accumulators += those * A's scale * B's scale
#pragma once
#include "fold.h"
#include "lane_dots.h"

#if !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")  // it hoists broadcasts and spills accumulators
#endif

namespace opsmith {

enum IntegerDot {
  kInt16Pairs,  // pmaddwd: two products of int16 in each lane
  kBytePairs,   // pmaddubsw: four of bytes, into two int16, which hold a 4-bit group's sum
  kByteQuads,   // VNNI's vpdpbusd or Arm's sdot: four of bytes, on only some processors
};

template <int Bits, bool Affine, IntegerDot How> struct QuantisedMicrokernels {
  using V = Vec<f32, kVectorBytes / 4>;
  using Acc = Int<V>;
  using Words = Vec<u16, kVectorBytes / 2>;
  static constexpr int kGroup = Quantised::kGroup, kStep = kLanes<V>,
                       kVectors = Quantised::kNR / kStep,
                       kGroupBytes = Quantised::packed_group_bytes(Bits, Affine);
#if defined(__aarch64__)
  static constexpr int kMR = 4;
  static constexpr bool kSigned = How == kByteQuads && Bits == 8;  // sdot takes only signed bytes
#else
  static constexpr int kMR = kVectorBytes / 8;
  static constexpr bool kSigned = false;
#endif

  // One group of a quantised row of A. For kInt16Pairs, even values come first, then odd ones.
  struct AGroup {
    f32 scale;
    union {
      i32 compensation;  // cancels the weights' zero point
      f32 sum;           // of the values, where each column has a zero point of its own
    };
    i32 values[How == kInt16Pairs ? 2 : 1][kGroup / 4];
  };

  OPS_INLINE void accumulate(Acc& acc, Acc weights, Acc values) {
    if constexpr (How == kInt16Pairs) {
      add_int16_dots(acc, weights, values);
    } else if constexpr (How == kByteQuads) {
      add_byte_dots(acc, weights, values);
    } else {
#if defined(__AVX2__)
      asm("vpmaddubsw %2, %1, %0" : "=v"(values) : "v"(weights), "v"(values));
      asm volatile("vpaddw %1, %0, %0" : "+v"(acc) : "v"(values));
#endif
    }
  }

  OPS_INLINE Acc total(Acc acc, i32 compensation) {
    if constexpr (How != kBytePairs) return acc;
    Acc wide = splat<Acc>(compensation);
    add_int16_dots(wide, splat<Acc>(0x10001), acc);
    return wide;
  }

  template <int MR>
  static __attribute__((noinline)) void microkernel(const GemmArgs& p, const char* a, const char* b,
                                                    char* c) {
    constexpr int kNibbles = 8 / Bits, kParts = kNibbles * (How == kInt16Pairs ? 2 : 1);
    constexpr u16 kMask = ((1 << Bits) - 1) * (How == kInt16Pairs ? 1 : 0x101);
    // With more rows to come, the next micro-panel has time to arrive.
    const i64 a_stride = p.a_stride, prefetch_distance = p.m > kMR ? p.b_panel_stride : 2048;
    V acc[MR][kVectors];
    OPS_EACH (i, MR)
      OPS_EACH (j, kVectors) acc[i][j] = V{};
    for (const char* end = b + p.b_panel_stride; b != end; b += kGroupBytes, a += sizeof(AGroup)) {
      auto a_group = [&](int i) -> const AGroup& { return *(const AGroup*)(a + i * a_stride); };
      Acc int_acc[MR][kVectors];
      OPS_EACH (i, MR)
        OPS_EACH (j, kVectors)
          int_acc[i][j] = splat<Acc>(How == kBytePairs || Affine ? 0 : a_group(i).compensation);
      OPS_EACH (line, 1 + Affine) __builtin_prefetch(b + prefetch_distance + 64 * line);
      OPS_EACH (line, Bits) {
        const char* bytes = b + kGroupBytes - 64 * (Bits - line);
        __builtin_prefetch(bytes + prefetch_distance + 32);
        OPS_EACH (part, kParts) {
          Acc weights[kVectors];
          OPS_EACH (j, kVectors) {
            const Words words = load_bits<Words>(bytes + j * kVectorBytes, Full{});
            weights[j] = Acc(kSigned ? words ^ 0x8080 : words >> part * Bits & kMask);
          }
          OPS_EACH (i, MR) {
            const Acc values =
                splat<Acc>(a_group(i).values[part / kNibbles][line * kNibbles + part % kNibbles]);
            OPS_EACH (j, kVectors) accumulate(int_acc[i][j], weights[j], values);
          }
        }
      }
      if constexpr (Affine) {
        OPS_EACH (j, kVectors) {
          const V scales = load_bits<V>(b + j * sizeof(V), Full{}),
                  points = load_bits<V>(b + (kVectors + j) * sizeof(V), Full{}) - 128.f * kSigned;
          OPS_EACH (i, MR) {
            const V dots = lanes_as<V>(total(int_acc[i][j], 0));
            acc[i][j] = fma(fma(points, splat<V>(-a_group(i).sum), dots), scales * a_group(i).scale,
                            acc[i][j]);
          }
        }
        continue;
      }
      OPS_EACH (j, kVectors) {
        const V scales = Memory<BFloat, V>::load(b + 2 * j * kStep, Full{});
        OPS_EACH (i, MR)
          acc[i][j] = fma(lanes_as<V>(total(int_acc[i][j], a_group(i).compensation)),
                          scales * a_group(i).scale, acc[i][j]);
      }
    }
    OPS_EACH (i, MR)
      OPS_EACH (j, kVectors) store_bits(c + i * p.c_stride + j * sizeof(V), acc[i][j], Full{});
  }

  static void multiply(const GemmArgs& p) {
    const char* b = p.b;
    for (i64 col = 0; col < p.n; col += Quantised::kNR, b += p.b_panel_stride)
      for (i64 row = 0; row < p.m;) {
        const bool whole = row + kMR <= p.m;
        (whole ? microkernel<kMR> : microkernel<1>)(p, p.a + row * p.a_stride, b,
                                                    p.c + row * p.c_stride + 4 * col);
        row += whole ? kMR : 1;
      }
  }

  template <class Stored> static void quantise(char* to, const char* from, i64 groups) {
    constexpr f32 kMagic = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    constexpr int kCount = kGroup / kStep;
    for (AGroup* group = (AGroup*)to; groups--; group++, from += kGroup * sizeof(Stored)) {
      V x[kCount];
      Acc peak{}, sum{};  // compared as integers, so that a NaN is the largest
      auto larger = [](Acc a, Acc b) { return a > b ? a : b; };
      OPS_EACH (j, kCount) {
        x[j] = Memory<Stored, V>::load(from + j * kStep * sizeof(Stored), Full{});
        peak = larger(peak, (Acc)magnitude(x[j]));
      }
      const f32 abs_max = ((V)horizontal_reduce(peak, larger))[0];
      const V inverse_scale = splat<V>(abs_max > 0x1p-120f ? 127 / abs_max : 0);
      i8 bytes[kGroup];
      OPS_EACH (j, kCount) {
        const UInt<V> shifted = UInt<V>(x[j] * inverse_scale + kMagic);
        const Acc integers = Acc(shifted << 24) >> 24;
        sum += integers;
        store_bits((char*)bytes + j * kStep, lanes_as<Vec<i8, kStep>>(integers), Full{});
      }
      group->scale = abs_max * (1.f / 127) + (abs_max - abs_max);  // an infinity gives NaN
      const i32 total = horizontal_reduce(sum, OPS_FUNCTION(add))[0];
      if constexpr (Affine) group->sum = total;
      else group->compensation = kSigned ? 0 : -(1 << (Bits - 1)) * total;
      if constexpr (How == kInt16Pairs) {
        using Pairs = Vec<i16, 8>;
        OPS_EACH (half, 2) {
          const auto both = load_bits<Vec<u16, 8>>((char*)bytes + 16 * half, Full{});
          store_bits((char*)group->values[0] + 16 * half, Pairs(both << 8) >> 8, Full{});
          store_bits((char*)group->values[1] + 16 * half, Pairs(both) >> 8, Full{});
        }
      } else {
        __builtin_memcpy(group->values, bytes, kGroup);
      }
    }
  }

  template <class AType> static constexpr Quantised::Microkernels microkernels() {
    return {.a_group_bytes = sizeof(AGroup),
            .mr = kMR,
            .quantise = quantise<AType>,
            .multiply = multiply};
  }
};

template <int Bits, bool Affine, class AType> constexpr Quantised make_quantised() {
#if defined(__AVX2__)
  constexpr IntegerDot plain = Bits == 4 ? kBytePairs : kInt16Pairs;
#else
  constexpr IntegerDot plain = kInt16Pairs;
#endif
  constexpr IntegerDot best = kByteDots == kNoFeature ? plain : kByteQuads;
  return {.group_bytes = Quantised::packed_group_bytes(Bits, Affine),
          .a_size = sizeof(AType),
          .needs = kByteDots,
          .plain = QuantisedMicrokernels<Bits, Affine, plain>::template microkernels<AType>(),
          .with_dot_product =
              QuantisedMicrokernels<Bits, Affine, best>::template microkernels<AType>()};
}

}  // namespace opsmith
