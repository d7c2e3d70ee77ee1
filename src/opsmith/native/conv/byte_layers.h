// The stages of a microcontroller's chain. Each computes one line of an image, channels last.
//
// They may read up to 15 bytes past a line of the scratch, and multiply those by weights of zero.
#pragma once
#include "vector.h"

namespace opsmith {

using ChainCall = Chain::Call;

template <class V, int Alignment = 1> OPS_INLINE V read_at(const void* from) {
  V x;
  __builtin_memcpy(&x, __builtin_assume_aligned(from, Alignment), sizeof x);
  return x;
}

template <int Alignment = 1, class V> OPS_INLINE void write_at(void* to, V x) {
  __builtin_memcpy(__builtin_assume_aligned(to, Alignment), &x, sizeof x);
}

// N elements, each widened to a lane.
template <class Lane, int N, class T> OPS_INLINE Vec<Lane, N> widened(const T* from) {
  return __builtin_convertvector((read_at<Vec<T, N>, sizeof(T)>(from)), Vec<Lane, N>);
}

// What differs between the cores, besides the microkernels of byte_microkernels.py.
#if __ARM_FEATURE_MVE == 3
struct Core {
  static constexpr int kStep = 16, kLanes = 8, kFoldLanes = 4;
  using Sums = Vec<i32, 4>;
  using Floats = Vec<f32, 4>;

  // Each row of A is contiguous.
  template <int Rows, int RowBytes>
  OPS_INLINE void pack(char* a, int row, int k, const char* from) {
    write_at(a + row * RowBytes + k, read_at<Vec<i8, 16>>(from));
  }

  struct Accumulators {
    Sums even, odd;
    OPS_MEMBER void add(const char* pixel, const i16* weights, bool is_first) {
      const auto x = widened<i16, 8>((const i8*)pixel), w = widened<i16, 8>(weights);
      Sums low, high;
      asm volatile("vmullb.s16 %0, %1, %2" : "=w"(low) : "w"(x), "w"(w));
      even = is_first ? low : even + low;
      asm volatile("vmullt.s16 %0, %2, %3" : "=w"(high), "+w"(even) : "w"(x), "w"(w));
      odd = is_first ? high : odd + high;
      asm volatile("" : "+w"(odd));  // or the compiler delays the additions, and spills
    }
    OPS_MEMBER void store(i32* to) { write_at<4>(to, shuffle<0, 4, 1, 5, 2, 6, 3, 7>(even, odd)); }
  };
};

OPS_INLINE Core::Floats multiply_add(Core::Floats a, Core::Floats b, Core::Floats c) {
  asm("vfma.f32 %0, %1, %2" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

OPS_INLINE Core::Floats clipped(Core::Floats x, Core::Floats low, Core::Floats high) {
  asm("vmaxnm.f32 %0, %0, %1\nvminnm.f32 %0, %0, %2" : "+&w"(x) : "w"(low), "w"(high));
  return x;
}

OPS_INLINE Core::Sums nearest_integer(Core::Floats x) {
  Core::Sums y;
  asm("vcvtn.s32.f32 %0, %1" : "=w"(y) : "w"(x));
  return y;
}

OPS_INLINE Core::Sums saturating_add(Core::Sums x, int y) {
  asm("vqadd.s32 %0, %0, %1" : "+w"(x) : "r"(y));
  return x;
}

// In each lane's low byte.
OPS_INLINE Core::Sums saturated_byte(Core::Sums x) {
  asm("vqmovnb.s32 %0, %0\nvqmovnb.s16 %0, %0" : "+w"(x));
  return x;
}
#else
struct Core {
  static constexpr int kStep = 4, kLanes = 4, kFoldLanes = 1;

  // Bytes 0 and 2, and then bytes 1 and 3, as int16.
  struct Pairs {
    u32 even, odd;
    OPS_MEMBER explicit Pairs(const char* from) {
      asm("sxtb16 %1, %0, ror #8\nsxtb16 %0, %0"
          : "=r"(even), "=&r"(odd)
          : "0"(read_at<u32>(from)));
    }
  };

  // A's rows take turns, one step each.
  template <int Rows, int RowBytes>
  OPS_INLINE void pack(char* a, int row, int k, const char* from) {
    const Pairs x(from);
    u32* to = (u32*)(a + 2 * k * Rows) + 2 * row;
    to[0] = x.even, to[1] = x.odd;
  }

  struct Accumulators {
    i32 sums[4] = {};
    OPS_MEMBER void add(const char* pixel, const i16* weights, bool) {
      const Pairs x(pixel);
      const u64 w = read_at<u64, 4>(weights);
      asm volatile(
          "smlabb %0, %4, %6, %0\nsmlabt %1, %5, %6, %1\nsmlatb %2, %4, %7, %2\nsmlatt %3, %5, %7, "
          "%3"
          : "+&r"(sums[0]), "+&r"(sums[1]), "+&r"(sums[2]), "+&r"(sums[3])
          : "r"(x.even), "r"(x.odd), "r"(u32(w)), "r"(u32(w >> 32)));
    }
    OPS_MEMBER void store(i32* to) {
      OPS_EACH (i, 4) to[i] = sums[i];
    }
  };
};
#endif

using OneFloat = Vec<f32, 1>;
using OneSum = Vec<i32, 1>;

OPS_INLINE OneFloat multiply_add(OneFloat a, OneFloat b, OneFloat c) {
  return OneFloat{__builtin_fmaf(a[0], b[0], c[0])};
}

// NaN gives `low`.
OPS_INLINE OneFloat clipped(OneFloat x, OneFloat low, OneFloat high) {
  const f32 y = x[0] > low[0] ? x[0] : low[0];
  return OneFloat{y > high[0] ? high[0] : y};
}

OPS_INLINE OneSum nearest_integer(OneFloat x) {
  i32 y;
  asm("vcvtr.s32.f32 %0, %1" : "=t"(y) : "t"(x[0]));
  return OneSum{y};
}

OPS_INLINE OneSum saturating_add(OneSum x, int y) { return OneSum{__builtin_arm_qadd(x[0], y)}; }

OPS_INLINE OneSum saturated_byte(OneSum x) {
  i32 y;
  asm("ssat %0, #8, %1" : "=r"(y) : "r"(x[0]));
  return OneSum{y};
}

// `Affine` of passes/layers.py, with the numbers that `Scales` lays out. B is void for one term.
template <class To, class A, class B, int N, int Unroll, bool Clips, bool Shifts, bool Divides>
void rescale(const ChainCall& call) {
  constexpr bool kAdds = !__is_same(B, void);
  const int channels = call.stage->channels, zero = call.stage->zero;
  const int a_gap = call.stage->pitches[0] - channels, b_gap = call.stage->pitches[1] - channels;
  To* to = (To*)call.lines[0];
  const A* a = (const A*)call.lines[1];
  const B* b = (const B*)call.lines[1 + kAdds];
  for (int left = call.stage->width; left; left--, a += a_gap) {
    const f32* numbers = (const f32*)call.constants;
    int count = u32(channels) / (N * Unroll);
    do {
      OPS_EACH (copy, Unroll) {
        auto number = [&](int k) { return widened<f32, N>(numbers + k * N); };
        Vec<f32, N> x = widened<f32, N>(a);
        x = Divides ? x / number(0) : multiply_add(x, number(0), number(1 + kAdds));
        if constexpr (kAdds) x = multiply_add(widened<f32, N>(b), number(1), x), b += N;
        if constexpr (Clips) x = clipped(x, number(2 + kAdds), number(3 + kAdds));
        if constexpr (sizeof(To) == 4) {
          write_at<4>(to, x);
        } else {
          auto y = nearest_integer(x);
          if constexpr (Shifts) y = saturating_add(y, zero);
          if constexpr (!Clips) y = saturated_byte(y);
          write_at(to, __builtin_convertvector(y, Vec<To, N>));
        }
        to += N, a += N, numbers += N * (2 + kAdds + 2 * Clips);
      }
    } while (--count);
    if constexpr (kAdds) b += b_gap;
  }
}

// T is any type of the elements' size.
template <class T> void copy_line(const ChainCall& call) {
  const Chain::Stage& stage = *call.stage;
  const int size = sizeof(T), width = stage.width, channels = stage.channels;
  const int step = stage.source < 0 || channels == 1 ? size : call.channel_stride,
            pitch = stage.source < 0 ? stage.pitches[0] * size : call.pixel_stride;
  char* to = call.lines[0];
  const char* from = call.lines[1];
  if (step == size && (width == 1 || pitch == channels * size)) {
    for (int count = u32(stage.size) / 16; count; count--, to += 16, from += 16)
      write_at(to, read_at<Vec<i8, 16>>(from));
    for (int count = u32(stage.size) % 16; count; count--) *to++ = *from++;
    return;
  }
  for (int c = 0; c < channels; c++)
    for (int x = 0; x < width; x++)
      ((T*)to)[x * channels + c] = *(const T*)(from + x * pitch + c * step);
}

// S has a window's sizes, as backends/cpu/chain.py writes them. Its `multiply<Rows>` is the
// microkernel, which takes that many windows through all of the weights.
template <class S, int Rows> OPS_INLINE void multiply_windows(const ChainCall& call, int first) {
  const int start = first * S::kStride - S::kPadding;
  char* a = call.lines[S::kIsInPlace ? 1 : 1 + S::kLines];
  for (int line = 0; line < S::kLines && !S::kIsInPlace; line++) {
    for (int run = 0; run < S::kRuns; run++) {
      const char* from = call.lines[1 + line] + start + run * S::kDilation;
      for (int k = 0; k < S::kRunBytes; k += Core::kStep) {
        OPS_EACH (row, Rows)
          Core::pack<Rows, S::kRowBytes>(a, row, (line * S::kRuns + run) * S::kRunBytes + k,
                                         from + row * S::kStride + k);
      }
    }
  }
  (Rows == S::kMR ? S::kMultiply : S::kMultiplyRest)(S::kIsInPlace ? a + start : a, call.constants,
                                                     (i32*)call.lines[0] + first * S::kPitch);
}

template <class S> void convolve_line(const ChainCall& call) {
  constexpr int kRest = S::kWidth % S::kMR;
  for (int x = 0; x < S::kWidth - kRest; x += S::kMR) multiply_windows<S, S::kMR>(call, x);
  if constexpr (kRest) multiply_windows<S, kRest>(call, S::kWidth - kRest);
}

template <class S> void depthwise_line(const ChainCall& call) {
  const char* lines[S::kLines];
  OPS_EACH (y, S::kLines) lines[y] = call.lines[1 + y] - S::kPadding;
  i32* to = (i32*)call.lines[0];
  for (int left = S::kWidth; left; left--) {
    const i16* weights = (const i16*)call.constants;
    for (int count = S::kPitch / Core::kLanes; count; count--) {
      asm("" : "+r"(weights));  // they would not all stay in registers
      Core::Accumulators acc;
      OPS_EACH (y, S::kLines) {
        OPS_EACH (x, S::kTaps)
          acc.add(lines[y] + x * S::kDilation, weights + (y * S::kTaps + x) * Core::kLanes,
                  !x && !y);
        lines[y] += Core::kLanes;
      }
      acc.store(to);
      to += Core::kLanes, weights += S::kLines * S::kTaps * Core::kLanes;
    }
    OPS_EACH (y, S::kLines) lines[y] += S::kStride - S::kPitch;
  }
}

// Lane is i32 or f32. A total has the sums so far as its first line.
template <class S, class To, class From, class Lane, bool TakesMaximum, bool IsTotal>
void pool_line(const ChainCall& call) {
  constexpr int N = S::kPitch % Core::kFoldLanes ? 1 : Core::kFoldLanes;
  for (int x = 0; x < S::kWidth; x++) {
    for (int c = 0; c < S::kPitch; c += N) {
      auto tap = [&](int y, int k) {
        return widened<Lane, N>((const From*)call.lines[1 + y] + x * S::kStride + k * S::kDilation +
                                c);
      };
      Vec<Lane, N> acc = IsTotal ? widened<Lane, N>((const To*)call.lines[1] + x * S::kPitch + c)
                         : TakesMaximum ? tap(0, 0)
                                        : Vec<Lane, N>{};
      for (int y = IsTotal; y < IsTotal + S::kLines; y++) {
        for (int k = 0; k < S::kTaps; k++) {
          const auto own = tap(y, k);
          acc = !TakesMaximum ? acc + own : own > acc ? own : acc;
        }
      }
      write_at<sizeof(To)>((To*)call.lines[0] + x * S::kPitch + c,
                           __builtin_convertvector(acc, Vec<To, N>));
    }
  }
}

}  // namespace opsmith
