// Runs a compiled function: works out its sizes and addresses, then runs its kernels in order.
//
// A program is data, which codegen/program.py writes, so a new shape or rank compiles nothing.
// Its registers hold each input's address, shape and strides; then what the early instructions
// give; then each output's address and strides, and the workspace; then the late instructions.
#pragma once
#include "arrays.h"
#include "attend.h"
#include "map.h"
#include "matmul.h"
#include "reduce.h"
#include "take.h"

// A built library leaves out the kinds of step that it has none of. Each is a bit.
#ifndef OPSMITH_STEPS
#define OPSMITH_STEPS 31
#endif

namespace opsmith {

struct Program {
  const i64* code;
  const void* const* table;  // kernels and constants
};

constexpr int kOtherShapes = -2, kTooLarge = -3;
constexpr int kUnfit = -16;  // a test's status, less the index of its reason among the errors

class Run {
 public:
  struct Output {
    int rank;
    u64 may_be;       // the inputs, one bit each, that it can safely be the same array as
    bool contiguous;  // it must be in C order
    u64 follows;      // the inputs whose order in memory a new one takes
    const i64* sizes;
  };

  static i64 register_count(const Program& program) { return program.code[0]; }

  Run(const Program& program, i64* registers) : table_(program.table), at_(program.code + 1), r_(registers), next_(registers) {}

  void push(i64 value) { *next_++ = value; }
  void push_input(const Array& array) {
    push((i64)array.data);
    for (int d = 0; d < array.rank; d++) push(array.shape[d]);
    for (int d = 0; d < array.rank; d++) push(array.strides[d]);
  }
  void push_output(const Array& array) {
    push((i64)array.data);
    for (int d = 0; d < array.rank; d++) push(array.strides[d]);
  }
  i64 operator[](i64 index) const { return r_[index]; }

  // After the inputs are pushed. Returns 0, kOtherShapes, kTooLarge or a failed check.
  int infer() {
    bool fits = evaluate();
    for (i64 count = *at_++; count > 0; count--, at_ += 2)
      if (r_[at_[0]] != 0) return (reason = kUnfit - at_[1]) >= 0 ? kOtherShapes : at_[1];
    workspace_bytes = r_[*at_++];
    return fits ? 0 : kTooLarge;
  }

  i64 workspace_bytes;
  int reason;       // for kOtherShapes
  int first_check;  // the statuses before those of the step at hand

  Output next_output() {
    Output output{(int)at_[0], (u64)at_[1], at_[2] != 0, (u64)at_[3], at_ + 4};
    at_ += 4 + output.rank;
    return output;
  }

  // Whether the kernels can write to `arrays[index]` as it is.
  template <class A> bool can_write(const A* arrays, int inputs, int index, const Output& wanted) const {
    const A& output = arrays[index];
    if (output.rank != wanted.rank || (wanted.contiguous && !output.is_contiguous())) return false;
    for (int d = 0; d < output.rank; d++)
      if (output.shape[d] != r_[wanted.sizes[d]]) return false;
    return is_clear(arrays, inputs, index, wanted.may_be);
  }

  enum Step { kMap, kReduce, kMatmul, kTake, kAttention };

  // After the outputs and the workspace are pushed. A dry run is for a host that refuses all
  // scratch memory, and so learns how much each step asks for.
  int execute(Host& host, bool dry = false) {
    return each_step([&](i64 kind, const i64* p, Space& space) {
      auto is = [&](Step step) { return OPSMITH_STEPS >> step & 1 && kind == step; };
      int status = 0;
      if (is(kMap) && !dry) status = Map::run(*(const Kernel*)p[0], space, host);
      if (is(kReduce)) status = Reduce::run(*(const Reduction*)p[0], space, p[1], p[2], host);
      if (is(kMatmul)) status = Multiply::run(*(const Matmul*)p[0], *(const Gemm*)p[1], space, host);
      if (is(kTake) && !dry) status = Take::run(space, p[0], p[1], p[2], host);
      if (is(kAttention)) status = Attend::run(*(const Attention*)p[0], *(const Gemm*)p[1], space, host);
      return dry ? 0 : status;
    });
  }

  template <class Runner> int each_step(Runner run) {
    evaluate();
    Space space;
    for (i64 steps = *at_++; steps > 0; steps--) {
      i64 kind = *at_++, p[3];
      first_check = *at_++;
      for (i64& parameter : p) parameter = r_[*at_++];
      space.rank = *at_++;
      space.operands = *at_++;
      for (int d = 0; d < space.rank; d++) space.shape[d] = r_[*at_++];
      for (int k = 0; k < space.operands; k++) {
        space.data[k] = (char*)r_[*at_++];
        for (int d = 0; d < space.rank; d++) space.strides[d][k] = r_[*at_++];
      }
      if (int status = run(kind, p, space)) return status > 0 ? status + first_check : status;
    }
    return 0;
  }

 private:
  enum Operation { kConstant, kAdd, kMultiply, kFloorDivide, kMax, kTable, kAddressOf };

  // Returns false if a size overflowed.
  bool evaluate() {
    bool overflow = false;
    for (i64 count = *at_++; count > 0; count--, at_ += 3) {
      i64 a = at_[1], b = at_[2], &result = *next_++;
      switch (at_[0]) {
        case kConstant: result = a; break;
        case kAdd: overflow |= __builtin_add_overflow(r_[a], r_[b], &result); break;
        case kMultiply: overflow |= __builtin_mul_overflow(r_[a], r_[b], &result); break;
        case kFloorDivide: result = r_[b] <= 0 ? 0 : r_[a] / r_[b] - (r_[a] % r_[b] < 0); break;
        case kMax: result = max(r_[a], r_[b]); break;
        case kTable: result = (i64)table_[a]; break;
        default: result = (i64)&r_[a];
      }
    }
    return !overflow;
  }

  const void* const* table_;
  const i64* at_;
  i64 *r_, *next_;
};

}  // namespace opsmith
