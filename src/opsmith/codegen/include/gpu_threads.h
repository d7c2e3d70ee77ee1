// What each thread of a CUDA kernel works on, and how threads combine their results.
#pragma once
#include "gpu_math.h"
#include "launch.h"

namespace opsmith {

#define OPS_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

// Raising an error would need a wait for the device. This stops it, as PyTorch's checks do.
OPS_DEVICE void stop(const char* message) {
  printf("opsmith: %s\n", message);
  __trap();
}

OPS_DEVICE i32 quotient(i32 i, const Divisor& by) { return (__umulhi(i, by.magic) + i) >> by.shift; }
OPS_DEVICE i64 quotient(i64 i, const Divisor& by) { return i / by.size; }

// The byte offset of a flattened position. Unrolling keeps the argument out of local memory.
template <int First, class Index> OPS_DEVICE Index offset_of(const Geometry& g, const DeviceOperand& operand, int rank, Index i) {
  Index offset = 0;
  OPS_UNROLLED(d, kSideRank) {
    if (d == kSideRank - 1 || d + 1 >= rank) return offset + i * Index(operand.strides[First + d]);
    Index rest = quotient(i, g.dims[First + d]);
    offset += (i - rest * Index(g.dims[First + d].size)) * Index(operand.strides[First + d]);
    i = rest;
  }
  return offset;
}

template <class Index> OPS_DEVICE char* row_of(const Geometry& g, const DeviceOperand& operand, Index row) {
  return operand.data + offset_of<kSideRank>(g, operand, g.outer_rank, row);
}

// V elements, which move in pieces of up to 16 bytes.
template <class T, int V> struct alignas(V == 1 ? alignof(T) : sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack { T at[V]; };

// One step of a thread: `count` inner positions from `first`, at most V.
template <int V, class Index, bool OneDimension> struct Step {
  const Geometry& g;
  Index first;
  int count;

  __device__ __forceinline__ bool is_whole() const { return V > 1 && count == V && g.whole_vectors; }
  __device__ __forceinline__ Index offset(const DeviceOperand& operand, int v) const {
    return offset_of<0>(g, operand, OneDimension ? 1 : g.inner_rank, first + v);
  }

  // Positions past the count repeat the first, so that no check sees a value that is not there.
  template <class T> __device__ __forceinline__ Pack<T, V> load(const DeviceOperand& operand, const char* row) const {
    if (is_whole() && operand.strides[0]) return *(const Pack<T, V>*)(row + first * Index(sizeof(T)));
    Pack<T, V> pack;
    pack.at[0] = *(const T*)(row + offset(operand, 0));
    OPS_UNROLLED(v, V) if (v) pack.at[v] = v < count && !is_whole() ? *(const T*)(row + offset(operand, v)) : pack.at[0];
    return pack;
  }

  template <class T> __device__ __forceinline__ void store(const DeviceOperand& operand, char* row, const Pack<T, V>& pack) const {
    if (is_whole()) *(Pack<T, V>*)(row + first * Index(sizeof(T))) = pack;
    else OPS_UNROLLED(v, V) if (v < count) *(T*)(row + offset(operand, v)) = pack.at[v];
  }
};

template <int V, class Index> OPS_DEVICE int at_most(Index left) { return left < V ? int(left) : V; }

// A thread of an elementwise kernel takes one step of one row.
template <int V, class Index> struct Place {
  Index row, first;

  __device__ __forceinline__ explicit Place(const Geometry& g) {
    Index i = Index(blockIdx.x) * kBlockThreads + Index(threadIdx.x);
    row = quotient(i, g.steps);
    first = (i - row * Index(g.steps.size)) * V;
  }
};

// The threads that share a row of a reduction. All threads of a block call each method together.
template <class Index> struct Team {
  const Geometry& g;
  int lanes, lane, gap;  // `gap` is how many threads lie from one lane to the next
  Index row, begin, end;
  bool live;

  __device__ __forceinline__ explicit Team(const Geometry& geometry) : g(geometry) {
    const int thread = threadIdx.x, teams = kBlockThreads >> g.lane_bits;
    lanes = 1 << g.lane_bits;
    gap = g.across ? teams : 1;
    lane = g.across ? thread / teams : thread & (lanes - 1);
    row = Index(blockIdx.x) * teams + (g.across ? thread & (teams - 1) : thread >> g.lane_bits);
    live = row < g.rows;
    row = live ? row : 0;
    begin = Index(blockIdx.y) * Index(g.chunk);
    end = !live ? begin : g.length - begin < g.chunk ? Index(g.length) : begin + Index(g.chunk);
  }

  __device__ __forceinline__ bool runs(int stage) const { return g.stage < 0 || g.stage == stage; }

  // The value of the thread `distance` places on, through shared memory.
  template <class T> __device__ __forceinline__ T exchange(T x, int source) const {
    __shared__ u64 slots[kBlockThreads];
    __syncthreads();
    *(T*)(slots + threadIdx.x) = x;
    __syncthreads();
    return *(T*)(slots + source);
  }

  // Every lane gets the same bits: each pair meets in one order.
  template <class T, class Op> __device__ __forceinline__ T combine(T x, Op op) const {
    for (int distance = gap; distance < lanes * gap; distance *= 2) {
      T other = distance < 32 ? T(__shfl_xor_sync(~0u, +x, distance)) : exchange(x, threadIdx.x ^ distance);
      x = threadIdx.x & distance ? op(other, x) : op(x, other);
    }
    return x;
  }

  template <class T> __device__ __forceinline__ T* partial(int fold, Index chunk) const {
    return (T*)(g.partials + 8 * ((i64(fold) * g.rows + row) * ((g.length + g.chunk - 1) / g.chunk) + chunk));
  }

  // Combines the block's running results. With several chunks, leaves them for the next stage.
  template <class T, class Op> __device__ __forceinline__ T finish(int fold, T x, Op op) const {
    x = combine(x, op);
    if (g.stage >= 0 && live && lane == 0) *partial<T>(fold, blockIdx.y) = x;
    return x;
  }

  // The result of an earlier stage.
  template <class T, class Op> __device__ __forceinline__ T gather(int fold, T x, Op op) const {
    for (Index chunk = lane; chunk * g.chunk < g.length; chunk += lanes) x = op(x, *partial<T>(fold, chunk));
    return combine(x, op);
  }

  // Each lane's value after all those before it, in this step and in earlier ones.
  template <class T, class Op> __device__ __forceinline__ T scan(T x, T& carried, Op op) const {
    for (int distance = 1; distance < lanes; distance *= 2) {
      T before = exchange(x, threadIdx.x - (lane >= distance ? distance * gap : 0));
      x = lane >= distance ? op(before, x) : x;
    }
    x = op(carried, x);
    carried = lanes > 1 ? exchange(x, threadIdx.x + (lanes - 1 - lane) * gap) : x;
    return x;
  }
};

#define OPS_FUNCTION(name) [](auto a, auto b) { return name(a, b); }

template <class T, class L> OPS_DEVICE T host_value(const L& launch, int index) { return *(const T*)launch.values[index].bytes; }

// Operands are the source, the indices and the result. The values are the indexed axis's length
// and stride.
template <class T, class Index> OPS_DEVICE void take(const Launch<3, 2>& p) {
  const Place<1, Index> place(p.g);
  if (place.row >= p.g.rows) return;
  auto at = [&](const DeviceOperand& operand) { return row_of(p.g, operand, place.row) + place.first * Index(operand.strides[0]); };
  const i64 index = *(const i64*)at(p.operands[1]), length = host_value<i64>(p, 0);
  if (index < -length || index >= length) return stop("an index is out of bounds");
  *(T*)at(p.operands[2]) = *(const T*)(at(p.operands[0]) + (index < 0 ? index + length : index) * host_value<i64>(p, 1));
}

}  // namespace opsmith
