// An iteration space: a shape, and how each operand is laid out over it.
#pragma once
#include "copy.h"
#include "host.h"

namespace opsmith {

// Outputs are stored past the caches if they would only evict the inputs, and then each other.
constexpr i64 kNonTemporalBytes = 8 << 20, kCachedBytes = 24 << 20;
inline bool bypasses_caches(i64 written, i64 read) {
  return written >= kNonTemporalBytes && written + read >= kCachedBytes;
}

// Cycles for one element, roughly.
inline f64 element_cost(const Kernel& kernel) {
  int bytes = 0;
  for (int k = 0; k < kernel.inputs + kernel.outputs; k++)
    bytes += kernel.args[k].access == kElement ? kernel.args[k].size : 0;
  return 0.5 * kernel.cost / kernel.lanes + bytes / 48.0;
}

// Dimension 0 is the innermost. Strides are in bytes, and 0 where an operand is broadcast.
struct Space {
  int rank, operands;
  i64 shape[kMaxRank];
  char* data[kMaxOperands];
  i64 strides[kMaxRank][kMaxOperands];

  i64 count(int begin, int end) const {
    i64 product = 1;
    for (int d = begin; d < end; d++) product *= shape[d];
    return product;
  }

  void swap(int a, int b) {
    exchange(shape[a], shape[b]);
    for (int k = 0; k < operands; k++) exchange(strides[a][k], strides[b][k]);
  }

  // Moves a dimension inward, keeping the order of the others.
  void move(int from, int to) {
    for (int d = from; d > to; d--) swap(d, d - 1);
  }

  void insert_unit(int at) {
    shape[rank] = 1;
    for (int k = 0; k < operands; k++) strides[rank][k] = 0;
    move(rank++, at);
  }

  // Orders dimensions [begin, end) as operand `lead` lies in memory.
  void sort(int begin, int end, int lead) {
    for (int d = begin + 1; d < end; d++)
      for (int e = d; e > begin && distance(e, lead) < distance(e - 1, lead); e--) swap(e, e - 1);
  }

  // Drops the unit dimensions in [begin, end) and joins those that follow on in every operand.
  // Returns the new end.
  int merge(int begin, int end) {
    int kept = begin, new_end = begin;
    for (int d = begin; d < rank; d++) {
      if (d < end && shape[d] == 1) continue;
      if (d < end && kept > begin && follows(kept - 1, d)) {
        shape[kept - 1] *= shape[d];
        continue;
      }
      if (kept != d) swap(kept, d);
      kept++;
      if (d < end) new_end = kept;
    }
    rank = kept;
    return new_end;
  }

  // Copies only the dimensions and operands in use, which are a small part of a Space.
  void assign(const Space& other) {
    rank = other.rank;
    operands = other.operands;
    for (int k = 0; k < operands; k++) data[k] = other.data[k];
    for (int d = 0; d < rank; d++) {
      shape[d] = other.shape[d];
      for (int k = 0; k < operands; k++) strides[d][k] = other.strides[d][k];
    }
  }

  void slice(int d, i64 start, i64 step, i64 count) {
    shape[d] = count;
    for (int k = 0; k < operands; k++) {
      data[k] += start * strides[d][k];
      strides[d][k] *= step;
    }
  }

  // Walks a dimension from its other end.
  void reverse(int d) { slice(d, shape[d] - 1, -1, shape[d]); }

  // How many positions of dimensions [begin, end) are evenly spaced in operand `k`.
  i64 run(int begin, int end, int k) const {
    i64 count = shape[begin];
    for (int d = begin + 1; d < end && strides[d][k] == count * strides[begin][k]; d++)
      count *= shape[d];
    return count;
  }

  i64 distance(int d, int operand) const { return max(strides[d][operand], -strides[d][operand]); }

  // Copies a box of one operand, `extents` wide in the first `dims` dimensions, to or from a
  // buffer that holds it densely. `planes` is for several operands whose elements alternate.
  void transfer(bool gather, int operand, int size, char* memory, char* buffer, const i64* extents,
                int dims, Extent planes = {1}) const {
    Extent box[kMaxRank + 1];
    box[0] = planes;
    const int first = planes.count > 1;
    for (i64 d = 0, step = size; d < dims; step *= extents[d++])
      box[first + d] = {extents[d], gather ? step : strides[d][operand],
                        gather ? strides[d][operand] : step};
    copy_box(size, gather ? buffer : memory, gather ? memory : buffer, box, first + dims);
  }

 private:
  static void exchange(i64& a, i64& b) {
    i64 held = a;
    a = b;
    b = held;
  }

  bool follows(int inner, int outer) const {
    for (int k = 0; k < operands; k++)
      if (strides[outer][k] != strides[inner][k] * shape[inner]) return false;
    return true;
  }
};

}  // namespace opsmith
