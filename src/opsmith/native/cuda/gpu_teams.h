// How the threads and blocks that share a row combine their results: by shuffles within a warp, by
// shared memory within a block, and by partial results in global memory between blocks. A scan uses
// decoupled look-back.
#pragma once
#include "gpu_threads.h"

namespace opsmith {

#define OPS_FUNCTION(name) [](auto a, auto b) { return name(a, b); }

template <int Threads> OPS_DEVICE u64* shared_slots() {
  __shared__ u64 slots[Threads];
  return slots;
}

// All threads of a block call each method together.
template <class S, class L> struct Team : Thread<S, L> {
  using Base = Thread<S, L>;
  using Base::Base, Base::g, Base::lanes, Base::lane, Base::gap, Base::live, Base::row, Base::chunk;
  using Base::H, Base::R, Base::V;
  using Index = typename Base::Index;

  OPS_MEMBER bool is_staged() const { return Base::kHasRounds && g.stage >= 0; }
  OPS_MEMBER bool runs(int stage) const { return !is_staged() || g.stage == stage; }
  OPS_MEMBER bool leads() const { return live && lane == 0; }

  // Combines the block's running results. With several chunks, leaves them for the next stage.
  template <class T, class Op> OPS_MEMBER void finish(int fold, PerRow<S, T>& x, Op op) const {
    OPS_UNROLLED (r, R) {
      x[r] = combine(x[r], op);
      if (is_staged() && leads()) *(T*)(g.partials + 8 * slot(fold, chunk, r)) = x[r];
    }
  }

  // The result of an earlier stage.
  template <class T, class Op> OPS_MEMBER void gather(int fold, PerRow<S, T>& x, Op op) const {
    _Pragma("unroll 4") for (Index other = lane; other < g.chunks; other += lanes)
        OPS_UNROLLED (r, R) x[r] = op(x[r], *(const T*)(g.partials + 8 * slot(fold, other, r)));
    OPS_UNROLLED (r, R) x[r] = combine(x[r], op);
  }

  // Turns a round's terms into running results, which go on from `carried`.
  template <class T, class Op>
  OPS_MEMBER void scan(T (&terms)[H][V], PerRow<S, T>& carried, T nothing, Op op) const {
    constexpr int kRun = V / R;  // of a row's elements in a pack
    T totals[R];
    OPS_UNROLLED (r, R) {
      T before[H];
      totals[r] = nothing;
      OPS_UNROLLED (h, H) {
        OPS_UNROLLED (v, kRun)
          if (v) terms[h][v] = op(terms[h][v - 1], terms[h][v]);
        before[h] = preceding(terms[h][r + kRun - 1], totals[r], nothing, op);
      }
      OPS_UNROLLED (h, H)
        OPS_UNROLLED (v, kRun) terms[h][r + v] = op(before[h], terms[h][r + v]);
    }
    if (g.chunks > 1) look_back(totals, carried, op);
    OPS_UNROLLED (h, H)
      OPS_UNROLLED (v, V) terms[h][v] = op(carried[v], terms[h][v]);
    OPS_UNROLLED (r, R) carried[r] = op(carried[r], totals[r]);
  }

 private:
  OPS_MEMBER int lanes_in_warp() const {
    return gap >= 32 ? 1 : lanes * gap < 32 ? lanes : 32 / gap;
  }

  OPS_MEMBER i64 slot(int fold, Index own_chunk, int r) const {
    return Base::kIsAcross ? (fold * g.chunks + own_chunk) * g.rows + row + r
                           : (fold * g.rows + row) * g.chunks + own_chunk;
  }

  template <class T> OPS_MEMBER T from_thread(T x, int thread) const {
    return T(__shfl_sync(~0u, +x, thread & 31));
  }

  // Visits the value of each of the team's warps, in order.
  template <class T, class Visit> OPS_MEMBER void each_warp(T x, Visit visit) const {
    if (lanes == lanes_in_warp()) return visit(0, x);
    T* const slots = (T*)shared_slots<kThreadsOf<S>>();
    __syncthreads();
    slots[threadIdx.x] = x;
    __syncthreads();
    OPS_SHORT_LOOP for (int first = 0; first < lanes; first += lanes_in_warp())
        visit(first, slots[threadIdx.x + (first - lane) * gap]);
  }

  template <class T, class Op> OPS_MEMBER T combine(T x, Op op) const {
    OPS_SHORT_LOOP for (int distance = gap; distance < lanes_in_warp() * gap; distance *= 2) x =
        op(x, T(__shfl_xor_sync(~0u, +x, distance)));
    each_warp(x, [&](int first, T part) { x = first ? op(x, part) : part; });
    return x;
  }

  // `total` and the values of the lanes before this one. Adds all lanes' to `total`.
  template <class T, class Op> OPS_MEMBER T preceding(T x, T& total, T nothing, Op op) const {
    const int count = lanes_in_warp(), own = lane & (count - 1);
    OPS_SHORT_LOOP for (int distance = 1; distance < count; distance *= 2) {
      const T other = from_thread(x, threadIdx.x - distance * gap);
      if (own >= distance) x = op(other, x);
    }
    const T neighbour = from_thread(x, threadIdx.x - gap);
    T earlier = total;
    each_warp(from_thread(x, threadIdx.x + (count - 1 - own) * gap), [&](int first, T part) {
      if (first == lane - own) earlier = total;
      total = op(total, part);
    });
    return op(earlier, own ? neighbour : nothing);
  }

  // The chunks before this one, in one launch. Each publishes its own total, except that the last
  // of every `lanes` publishes all up to itself. So the order of the additions is fixed. A block
  // waits only for blocks with lower numbers, which the device starts first.
  template <class T, class Op>
  OPS_MEMBER void look_back(const T (&totals)[R], PerRow<S, T>& before, Op op) const {
    const Index place = chunk & (lanes - 1), source = chunk - place - 1 + lane;
    const bool closes = place == lanes - 1;
    OPS_UNROLLED (r, R)
      if (leads() && !closes) publish(r, totals[r]);
    OPS_UNROLLED (r, R)
      if (live && lane <= place && source >= 0) before[r] = await<T>(r, source);
    OPS_UNROLLED (r, R) {
      before[r] = combine(before[r], op);
      if (leads() && closes) publish(r, op(before[r], totals[r]));
    }
  }

  // Each half of the value shares a word with a mark, so that they arrive together.
  template <class T> OPS_MEMBER void publish(int r, T x) const {
    u64 bits = 0;
    memcpy(&bits, &x, sizeof x);
    volatile u64* words = (u64*)g.partials + 2 * slot(0, chunk, r);
    words[0] = bits << 32 | 1;
    words[1] = bits | 1;
  }

  template <class T> OPS_MEMBER T await(int r, Index source) const {
    const volatile u64* words = (u64*)g.partials + 2 * slot(0, source, r);
    u64 low, high;
    do {
      low = words[0];
      high = words[1];
    } while (!(low & high & 1));
    return bits_as<T>(low >> 32 | high >> 32 << 32);
  }
};

}  // namespace opsmith
