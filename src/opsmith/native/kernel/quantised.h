// Integer inner loops for weights of 8 or 4 bits. The driver is the runtime's quantised_matmul.h,
// and passes/panels.py lays the weights out.
//
// The left operand is rounded to 8 bits, with a scale for each group. A group's sums are then
// exact, whichever instruction makes them.
#pragma once
#include "fold.h"

#if !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")  // it would hoist the broadcasts and spill the sums
#endif

namespace opsmith {

enum Summing {
  kPairs,      // two products of 16-bit numbers in each lane
  kShortSums,  // four of bytes, into two sums of 16 bits, which hold a group of 4-bit weights
  kQuads,      // four of bytes, by an instruction that not every processor has
};

template <int Bits, Summing How> struct QuantisedLoops {
  using V = Vec<f32, kVectorBytes / 4>;
  using Sums = Int<V>;
  using Words = Vec<u16, kVectorBytes / 2>;
  static constexpr int kDepth = Quantised::kGroup, kStep = kLanes<V>,
                       kVectors = Quantised::kCols / kStep, kBlock = Quantised::block_bytes(Bits);
#if defined(__aarch64__)
  static constexpr int kRows = 4;
  static constexpr bool kSigned = How == kQuads && Bits == 8;  // its instruction takes no others
#else
  static constexpr int kRows = kVectorBytes / 8;
  static constexpr bool kSigned = false;
#endif

  // Part of a row of the left operand. For kPairs, the even values come first, and then the odd.
  struct Group {
    f32 scale;
    i32 start;  // cancels the offset that makes the weights unsigned
    i32 values[How == kPairs ? 2 : 1][kDepth / 4];
  };

  OPS_INLINE void accumulate(Sums& sums, Sums weights, Sums values) {
#if defined(__AVX2__)
    if constexpr (How == kPairs) {
      asm("vpmaddwd %2, %1, %0" : "=v"(values) : "v"(weights), "v"(values));
      asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(values));
    } else if constexpr (How == kShortSums) {
      asm("vpmaddubsw %2, %1, %0" : "=v"(values) : "v"(weights), "v"(values));
      asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(values));
    } else if constexpr (kVectorBytes == 64) {
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values));
    } else {
      asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(values));
    }
#elif defined(__x86_64__)
    asm volatile("pmaddwd %2, %1\npaddd %1, %0" : "+x"(sums), "+x"(values) : "x"(weights));
#else
#if defined(__aarch64__)
    if constexpr (How == kQuads) {
      asm volatile(".arch_extension dotprod\nsdot %0.4s, %1.16b, %2.16b"
                   : "+w"(sums)
                   : "w"(weights), "w"(values));
      return;
    }
#endif
    sums += (weights & 0xffff) * ((Sums)((UInt<V>)values << 16) >> 16) +
            (weights >> 16) * (values >> 16);
#endif
  }

  OPS_INLINE Sums total(Sums sums, i32 start) {
    if constexpr (How != kShortSums) return sums;
    Sums wide = splat<Sums>(start);
    QuantisedLoops<Bits, kPairs>::accumulate(wide, splat<Sums>(0x10001), sums);
    return wide;
  }

  template <int Rows>
  static __attribute__((noinline)) void tile(const GemmArgs& p, const char* a, const char* b,
                                             char* c) {
    constexpr int kNibbles = 8 / Bits, kParts = kNibbles * (How == kPairs ? 2 : 1);
    constexpr u16 kMask = ((1 << Bits) - 1) * (How == kPairs ? 1 : 0x101);
    // With more tiles to come, the next panel has time to arrive.
    const i64 a_stride = p.a_stride, ahead = p.m > kRows ? p.b_panel_stride : 2048;
    V sums[Rows][kVectors];
    OPS_EACH (i, Rows)
      OPS_EACH (j, kVectors) sums[i][j] = V{};
    for (const char* end = b + p.b_panel_stride; b != end; b += kBlock, a += sizeof(Group)) {
      auto left = [&](int i) -> const Group& { return *(const Group*)(a + i * a_stride); };
      Sums own[Rows][kVectors];
      OPS_EACH (i, Rows)
        OPS_EACH (j, kVectors) own[i][j] = splat<Sums>(How == kShortSums ? 0 : left(i).start);
      __builtin_prefetch(b + ahead);
      OPS_EACH (line, Bits) {
        const char* bytes = b + 2 * Quantised::kCols + 64 * line;
        __builtin_prefetch(bytes + ahead + 32);
        OPS_EACH (part, kParts) {
          Sums weights[kVectors];
          OPS_EACH (j, kVectors) {
            const Words words = load_bits<Words>(bytes + j * kVectorBytes, Full{});
            weights[j] = Sums(kSigned ? words ^ 0x8080 : words >> part * Bits & kMask);
          }
          OPS_EACH (i, Rows) {
            const Sums values =
                splat<Sums>(left(i).values[part / kNibbles][line * kNibbles + part % kNibbles]);
            OPS_EACH (j, kVectors) accumulate(own[i][j], weights[j], values);
          }
        }
      }
      OPS_EACH (j, kVectors) {
        const V scales = Memory<BFloat, V>::load(b + 2 * j * kStep, Full{});
        OPS_EACH (i, Rows)
          sums[i][j] =
              fma(lanes_as<V>(total(own[i][j], left(i).start)), scales * left(i).scale, sums[i][j]);
      }
    }
    OPS_EACH (i, Rows)
      OPS_EACH (j, kVectors) store_bits(c + i * p.c_stride + j * sizeof(V), sums[i][j], Full{});
  }

  static void panels(const GemmArgs& p) {
    const char* b = p.b;
    for (i64 col = 0; col < p.n; col += Quantised::kCols, b += p.b_panel_stride)
      for (i64 row = 0; row < p.m;) {
        const bool whole = row + kRows <= p.m;
        (whole ? tile<kRows> : tile<1>)(p, p.a + row * p.a_stride, b,
                                        p.c + row * p.c_stride + 4 * col);
        row += whole ? kRows : 1;
      }
  }

  template <class Stored> static void round(char* to, const char* from, i64 groups) {
    constexpr f32 kShifter = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    constexpr int kCount = kDepth / kStep;
    for (Group* group = (Group*)to; groups--; group++, from += kDepth * sizeof(Stored)) {
      V x[kCount];
      Sums peak{}, sum{};  // as an integer, a NaN is the largest
      auto larger = [](Sums a, Sums b) { return a > b ? a : b; };
      OPS_EACH (j, kCount) {
        x[j] = Memory<Stored, V>::load(from + j * kStep * sizeof(Stored), Full{});
        peak = larger(peak, (Sums)magnitude(x[j]));
      }
      const f32 most = ((V)fold_lanes(peak, larger))[0];
      const V steps = splat<V>(most > 0x1p-120f ? 127 / most : 0);
      i8 bytes[kDepth];
      OPS_EACH (j, kCount) {
        const UInt<V> shifted = UInt<V>(x[j] * steps + kShifter);
        const Sums whole = Sums(shifted << 24) >> 24;
        sum += whole;
        store_bits((char*)bytes + j * kStep, lanes_as<Vec<i8, kStep>>(whole), Full{});
      }
      group->scale = most * (1.f / 127) + (most - most);  // an infinity gives NaN
      group->start = kSigned ? 0 : -(1 << (Bits - 1)) * fold_lanes(sum, OPS_FUNCTION(add))[0];
      if constexpr (How == kPairs) {
        using Pairs = Vec<i16, 8>;
        OPS_EACH (half, 2) {
          const auto both = load_bits<Vec<u16, 8>>((char*)bytes + 16 * half, Full{});
          store_bits((char*)group->values[0] + 16 * half, Pairs(both << 8) >> 8, Full{});
          store_bits((char*)group->values[1] + 16 * half, Pairs(both) >> 8, Full{});
        }
      } else {
        __builtin_memcpy(group->values, bytes, kDepth);
      }
    }
  }

  template <class Left> static constexpr Quantised::Loops loops() {
    return {sizeof(Group), kRows, round<Left>, panels};
  }
};

template <int Bits, class Left> constexpr Quantised make_quantised() {
#if defined(__AVX2__)
  constexpr auto plain = QuantisedLoops < Bits,
                 Bits == 4 ? kShortSums : kPairs > ::template loops<Left>();
#else
  constexpr auto plain = QuantisedLoops<Bits, kPairs>::template loops<Left>();
#endif
#if defined(__AVX512F__)
  constexpr Feature needs = kVnni512;
#elif defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
  constexpr Feature needs = kVnni256;
#elif defined(__aarch64__)
  constexpr Feature needs = kDotProd;
#else
  constexpr Feature needs = kNoFeature;
#endif
  if constexpr (needs == kNoFeature) return {Bits, sizeof(Left), needs, plain, plain};
  else
    return {Bits, sizeof(Left), needs, plain, QuantisedLoops<Bits, kQuads>::template loops<Left>()};
}

}  // namespace opsmith
