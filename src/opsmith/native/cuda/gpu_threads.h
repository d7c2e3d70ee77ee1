// What each thread of a CUDA kernel works on, and how it loads and stores that.
//
// A kernel is one template for all strategies. Each pass over its elements is this nest, whose
// inner loops are unrolled, so that all of a round's loads are in flight together:
//
//   for each round                 one, unless a row is longer than its team holds
//     for each of H steps          neighbouring threads take neighbouring packs
//       for each of V elements     of a pack
#pragma once
#include "gpu_lanes.h"
#include "launch.h"
// This must come last.
#include "flooring.h"

namespace opsmith {

#define OPS_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

// Unrolls if the schedule S knows the count, and else keeps the loop as it is.
#define OPS_SHORT_LOOP _Pragma("unroll (S::kKnowsAll ? 32 : 1)")

#if defined(__CUDACC__)
extern __shared__ __align__(16) char shared_memory[];
#endif

template <bool Wide> struct Indices {
  using type = i32;
};
template <> struct Indices<true> {
  using type = i64;
};

// The bytes of a variant that the code is compiled for.
template <int... Bytes> struct Schedule {
  static constexpr bool kKnowsAll = sizeof...(Bytes) > kGeneralBytes;

  template <int K> static constexpr __host__ __device__ int known(int otherwise = 0) {
    constexpr int all[] = {Bytes...};
    if constexpr (K < sizeof...(Bytes)) return all[K];
    else return otherwise;
  }
  template <int K> OPS_DEVICE int byte(const LaunchGeometry& g) { return known<K>(g.variant[K]); }
};

template <class S>
constexpr int kThreadsOf =
    S::kKnowsAll ? 1 << (S::template known<kLaneBits>() + S::template known<kTeamBits>())
                 : kMostThreads;

OPS_DEVICE i32 quotient(i32 i, const Divisor& by) {
  return (__umulhi(i, by.magic) + i) >> by.shift;
}
OPS_DEVICE i64 quotient(i64 i, const Divisor& by) { return i / by.size; }

// The byte offset of a flattened position.
template <class S, class Index>
OPS_DEVICE Index offset_of(const Divisor* dims, const i64* strides, int rank, Index i) {
  Index offset = 0;
  OPS_SHORT_LOOP for (int d = 0; d < rank - 1; d++) {
    const Index rest = quotient(i, dims[d]);
    offset += (i - rest * Index(dims[d].size)) * Index(strides[d]);
    i = rest;
  }
  return offset + i * Index(strides[rank - 1]);
}

// V elements, which move in pieces of up to 16 bytes. Narrow ones share a register.
template <class T, int V, bool InWords = (sizeof(T) < 4 && sizeof(T) * V >= 4)> struct Pack {
  alignas(V == 1 ? alignof(T) : sizeof(T) * V < 16 ? sizeof(T) * V : 16) T at[V];

  OPS_MEMBER T get(int v) const { return at[v]; }
  OPS_MEMBER void set(int v, T x) { at[v] = x; }
};

template <class T, int V> struct Pack<T, V, true> {
  static constexpr int kBits = 8 * sizeof(T), kEach = 4 / sizeof(T);
  alignas(sizeof(T) * V) u32 words[V / kEach];

  OPS_MEMBER T get(int v) const { return bits_as<T>(words[v / kEach] >> v % kEach * kBits); }
  // In order, from the first.
  OPS_MEMBER void set(int v, T x) {
    u32 bits = 0;
    memcpy(&bits, &x, sizeof x);
    words[v / kEach] = v % kEach ? words[v / kEach] | bits << v % kEach * kBits : bits;
  }
};

template <class T, int V, bool W> OPS_DEVICE auto widen(const Pack<T, V, W>& pack, int v) {
  return widen(pack.get(v));
}
template <int V> OPS_DEVICE f32 widen(const Pack<BFloat, V, true>& pack, int v) {
  return bits_as<f32>(v % 2 ? pack.words[v / 2] & 0xffff0000 : pack.words[v / 2] << 16);
}

template <class T, int V, class C> OPS_DEVICE Pack<T, V> narrowed(const C (&values)[V]) {
  Pack<T, V> pack;
  if constexpr (sizeof(T) == 2 && sizeof(C) == 4 && V > 1) {  // a half type
    OPS_UNROLLED (v, V / 2) pack.words[v] = narrow_pair(T{}, values[2 * v], values[2 * v + 1]);
  } else {
    OPS_UNROLLED (v, V) pack.set(v, narrow(T{}, values[v]));
  }
  return pack;
}

template <class S>
constexpr int kRowsOf = S::template known<kStrategy>() == kAcross ? S::template known<kWidth>() : 1;

// A value for each of a thread's rows, by the element of a pack that belongs to it.
template <class S, class T> struct PerRow {
  T at[kRowsOf<S>];

  PerRow() = default;
  OPS_MEMBER explicit PerRow(T x) {
    OPS_UNROLLED (r, kRowsOf<S>) at[r] = x;
  }
  OPS_MEMBER T& operator[](int v) { return at[v % kRowsOf<S>]; }
};

// Where one operand's elements are, for one step of a thread.
template <class S, class T, class Index> struct Elements {
  static constexpr int V = S::template known<kWidth>();
  static constexpr bool kIsAcross = S::template known<kStrategy>() == kAcross;
  const LaunchGeometry& g;
  const DeviceOperand& operand;
  char* row;
  Index first, length;
  int mode, rank;
  bool whole;  // they all exist; the nearest stands for one that does not

  OPS_MEMBER bool exists(int v) const { return whole || (first + v >= 0 && first + v < length); }
  OPS_MEMBER bool is_pack() const {
    return V == 1 || (whole && mode != kStrided && mode != kBroadcast);
  }

  OPS_MEMBER T* at(int v) const {
    Index i = first + (kIsAcross ? 0 : v);
    if (!whole) i = i < 0 ? 0 : i < length ? i : length - 1;
    if (mode == kDense) return (T*)row + i;
    const Index beside = kIsAcross ? v * Index(operand.strides[kSideRank]) : 0;
    return (T*)(row + beside + offset_of<S>(g.dims, operand.strides, rank, i));
  }

  OPS_MEMBER Pack<T, V> load() const {
    if (is_pack()) return *(const Pack<T, V>*)at(0);
    Pack<T, V> pack;
    if (mode == kBroadcast) {
      const T one = *at(0);
      OPS_UNROLLED (v, V) pack.set(v, one);
    } else {
      OPS_UNROLLED (v, V) pack.set(v, *at(v));
    }
    return pack;
  }

  OPS_MEMBER void store(const Pack<T, V>& pack) const {
    if (is_pack()) *(Pack<T, V>*)at(0) = pack;
    else
      OPS_UNROLLED (v, V)
        if (exists(v)) *at(v) = pack.get(v);
  }
};

// Code that does not know the modes calls these for all but the usual one, and so stays small.
template <class E> static __device__ __noinline__ auto load_any(const E elements) {
  return elements.load();
}
template <class E, class P>
static __device__ __noinline__ void store_any(const E elements, P pack) {
  elements.store(pack);
}

// In a graph nobody waits for the status, so the kernel stops as PyTorch's would.
OPS_DEVICE void fail(const LaunchGeometry& g, int check, const char* message) {
  if (g.status) {
    *g.status = g.first_check + check;
    return;
  }
  printf("opsmith: %s\n", message);
  __trap();
}

// Whether other sweeps read an operand too.
enum Use { kOnce, kKeep, kKept };

// A row's team has `lanes` threads. In each round, each of them takes H steps of V elements.
// Which elements those are depends on the shape alone, and so do the bits of a result.
template <class S, class L> struct Thread {
  static constexpr int kOwnStrategy = S::template known<kStrategy>();
  static constexpr int V = S::template known<kWidth>(), H = S::template known<kSteps>();
  static constexpr bool kIsAcross = kOwnStrategy == kAcross;
  static constexpr bool kIsTiled = kOwnStrategy == kTiled || kOwnStrategy == kHopper;
  static constexpr bool kHasRounds = kOwnStrategy == kStreamed || kIsAcross;
  static constexpr bool kHasRows = kHasRounds || kOwnStrategy == kResident;
  static constexpr int R = kRowsOf<S>;
  using Index = typename Indices<S::template known<kWide>()>::type;

  // A step that is not live repeats elements that exist, so that no code sees any other.
  struct Step {
    Index first;
    bool live, whole;
  };

  const L& p;
  const LaunchGeometry& g;
  int lanes, lane, gap;  // `gap` is how many threads lie from one lane to the next
  Index row = 0, chunk, begin, length;
  Index tile_x, tile_y;
  bool live = true;
  char* data[L::kOperands];

  template <int K> OPS_MEMBER int byte() const { return S::template byte<K>(g); }

  OPS_MEMBER explicit Thread(const L& launch) : p(launch), g(launch.g), length(g.length) {
    const int thread = threadIdx.x, lane_bits = byte<kLaneBits>(), team_bits = byte<kTeamBits>();
    const Index block = blockIdx.x;
    lanes = 1 << lane_bits;
    gap = kIsAcross ? 1 << team_bits : 1;
    lane = !kHasRows ? thread : kIsAcross ? thread >> team_bits : thread & (lanes - 1);
    chunk = kOwnStrategy == kFlat       ? block
            : kOwnStrategy == kResident ? 0
                                        : quotient(block, g.blocks[0]);
    const Index place = block - chunk * Index(g.blocks[0].size);
    if constexpr (kIsTiled) {
      const Index batch = quotient(chunk, g.blocks[1]);
      tile_x = place * kTileSide;
      tile_y = (chunk - batch * Index(g.blocks[1].size)) * kTileSide;
      begin = batch * Index(g.dims[1].size);
    } else {
      begin = chunk * (kHasRounds ? g.rounds : 1) * (H * lanes * (V / R));
    }
    if constexpr (kHasRows) {
      row = ((place << team_bits) + (kIsAcross ? thread & (gap - 1) : thread >> lane_bits)) * R;
      live = row < Index(g.rows);
      row = live ? row : 0;
      // Packs start where they would in the whole array, which keeps odd rows' loads aligned.
      if (byte<kRagged>()) begin -= u32(row) * u32(length) % V;
    }
    OPS_UNROLLED (k, L::kOperands) {
      data[k] = p.operands[k].data;
      const i64* outer = p.operands[k].strides + kSideRank;
      if (kHasRows) data[k] += offset_of<S>(g.dims + kSideRank, outer, byte<kOuterRank>(), row);
    }
  }

  OPS_MEMBER int rounds() const { return kHasRounds ? g.rounds : 1; }

  OPS_MEMBER Step step(int round, int h, bool transposed = false) const {
    const Index pack = (Index(round) * H + h) * lanes + lane;
    if constexpr (kIsTiled) {
      const Index near = pack % (kTileSide / V) * V, far = pack / (kTileSide / V);
      const Index x = tile_x + (transposed ? far : near), y = tile_y + (transposed ? near : far);
      const bool inside = x < Index(g.dims[0].size) && y < Index(g.dims[1].size);
      return {inside ? (begin + y) * Index(g.dims[0].size) + x : 0, inside, true};
    }
    const Index first = begin + pack * (V / R);
    const bool inside = live && first < length;
    if (!byte<kRagged>()) return {inside ? first : 0, inside, true};
    return {first, inside, first >= 0 && first + V <= length};
  }

  OPS_MEMBER Index position(const Step& step, int v) const {
    return step.first + (kIsAcross ? 0 : v);
  }
  OPS_MEMBER bool covers(const Step& step, int v) const {
    return !byte<kRagged>() | ((step.first + v >= 0) & (step.first + v < length));
  }
  OPS_MEMBER bool has(const Step& step, int v) const { return step.live & covers(step, v); }

  template <class T, int K> OPS_MEMBER T* of_row(int v) const {
    return (T*)(data[K] + (kIsAcross ? v * Index(p.operands[K].strides[kSideRank]) : 0));
  }

  template <class T, int K> OPS_MEMBER auto elements(const Step& step, i64 jump = 0) const {
    return Elements<S, T, Index>{g,      p.operands[K],      data[K] + jump,     step.first,
                                 length, byte<kModes + K>(), byte<kInnerRank>(), step.whole};
  }

  template <class T, int K> OPS_MEMBER Pack<T, V> load(const Step& step, i64 jump = 0) const {
    const auto own = elements<T, K>(step, jump);
    if (S::kKnowsAll || V == 1 || (own.mode == kDense && own.whole)) return own.load();
    return load_any(own);
  }

  template <int K, class T> OPS_MEMBER void store(const Step& step, const Pack<T, V>& pack) const {
    const auto own = elements<T, K>(step);
    if (!step.live) return;
    if (S::kKnowsAll || V == 1 || (own.mode == kDense && own.whole)) own.store(pack);
    else store_any(own, pack);
  }

  // A round's packs of one operand. `Before` is the bytes of an element of those kept before it.
  template <int K, Use U = kOnce, int Before = 0, class T>
  OPS_MEMBER void fetch(Pack<T, V> (&packs)[H], int round) const {
    if (U == kKept && !kHasRounds) return;
    const int threads = lanes << byte<kTeamBits>();
    const bool cached = U != kOnce && kHasRounds && round < g.cached_rounds;
    auto* cache = (Pack<T, V>*)(shared_memory + Before * V * H * threads * g.cached_rounds);
    cache += cached ? round * H * threads + threadIdx.x : 0;
    if (U == kKept && cached) {
      OPS_UNROLLED (h, H) packs[h] = cache[h * threads];
      return;
    }
    const bool transposed = kIsTiled && byte<kModes + K>() == kTransposed;
    OPS_UNROLLED (h, H) packs[h] = load<T, K>(step(round, h, transposed));
    if (cached)
      OPS_UNROLLED (h, H) cache[h * threads] = packs[h];
  }

  // Transposes a tile that was fetched along its second dimension.
  template <int K, class T> OPS_MEMBER void transpose(Pack<T, V> (&packs)[H]) const {
    if (!kIsTiled || byte<kModes + K>() != kTransposed) return;
    auto* tile = (T(*)[kTileSide + 1]) shared_memory;  // the odd width spreads it over the banks
    auto far = [&](int h) { return (h * lanes + lane) / (kTileSide / V); };
    const int near = lane % (kTileSide / V) * V;
    __syncthreads();
    OPS_UNROLLED (h, H)
      OPS_UNROLLED (v, V) tile[far(h)][near + v] = packs[h].get(v);
    __syncthreads();
    OPS_UNROLLED (h, H)
      OPS_UNROLLED (v, V) packs[h].set(v, tile[near + v][far(h)]);
  }

  template <class T> OPS_MEMBER T value(int index) const {
    return *(const T*)p.values[index].bytes;
  }
};

// Operands are the source, the indices and the result. The values are the indexed axis's length
// and stride.
template <class T, class S> OPS_DEVICE void take(const Launch<3, 2>& p) {
  using Own = Thread<S, Launch<3, 2>>;
  constexpr int V = Own::V, H = Own::H;
  const Own t(p);
  const i64 length = t.template value<i64>(0), stride = t.template value<i64>(1);
  Pack<i64, V> indices[H];
  Pack<T, V> taken[H] = {};
  t.template fetch<1>(indices, 0);
  bool fine = true;
  OPS_UNROLLED (h, H) {
    const auto step = t.step(0, h);
    OPS_UNROLLED (v, V) {
      const i64 index = indices[h].get(v), offset = index < 0 ? index + length : index;
      const bool inside = offset >= 0 && offset < length;
      fine &= inside;
      if (t.template byte<kModes + 1>() == kBroadcast) {
        if (v == 0 && inside) taken[h] = t.template load<T, 0>(step, offset * stride);
      } else {
        const char* source = (const char*)t.template elements<T, 0>(step).at(v);
        taken[h].set(v, inside ? *(const T*)(source + offset * stride) : T{});
      }
    }
  }
  OPS_UNROLLED (h, H) t.template store<2>(t.step(0, h), taken[h]);
  if (!fine) fail(p.g, 1, "an index is out of bounds");
}

}  // namespace opsmith
