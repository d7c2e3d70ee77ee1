// Runs a compiled function: works out its sizes and addresses, then runs its steps in order.
//
// A program is data, which backends/program.py writes, so a new shape or rank compiles nothing.
// Its registers hold each input's address, shape and strides; then what the early instructions
// give; then each output's address and strides, and the workspace; then the late instructions.
// Those are two lists: the steps' sizes and addresses, which must not overflow, and what may wrap.
// A program with branches, loops or sizes that depend on the data sets further registers as it
// runs.
#pragma once
#include "arrays.h"
#include "tables.h"

// A built library leaves out the kinds of step that it has none of. Each is a bit.
#ifndef OPSMITH_STEPS
#define OPSMITH_STEPS -1
#endif

namespace opsmith {

constexpr bool kHasControl = OPSMITH_STEPS >> kEvaluate != 0;

// A back end runs branches and loops by giving `Run::execute` a flow, such as those of flow.h:
//
//   flow.read(address, bytes, value)   fetches a scalar that a step wrote, and returns a status
//   flow.allocate(slot, bytes)         memory until the slot's next request, or null
//   flow.is_stopped()                  is asked after each trip
//   flow.dry                           the steps compute nothing
//
// One that sets `kRunsProcedures` also has:
//
//   flow.share(slot, source)           a slot holds another's memory, which no request then reuses
//   flow.call(words, registers)        runs a kCall step, and returns a status
//   flow.wait()                        returns the status of the kernels so far
//
// This one is for a back end whose programs have none.
struct NoFlow {
  static constexpr bool kRunsControl = false;
};

struct Program {
  const CodeWord* code;
  const void* const* table;  // kernels and constants

  i64 register_count() const { return code[0]; }
};

struct Step {
  explicit Step(Space& space) : space(space) {}  // clearing the rest would slow a small call
  Step(Space& space, StepKind kind, const void* unit)
      : space(space), kind(kind), parameters{(i64)unit}, first_check(0) {}

  Space& space;
  i64 kind;
  i64 parameters[23];  // the addresses of its units, and then its sizes
  int first_check;     // how many of the program's errors come before its own
  int place;           // how many of the program's steps there are from this one on

  template <class Unit> const Unit& unit(int index) const {
    return *(const Unit*)parameters[index];
  }

  template <class Struct> Struct words(int first) const {
    Struct copy;
    __builtin_memcpy(&copy, parameters + first, sizeof copy);
    return copy;
  }

  // Decodes what `step_words` of backends/program.py wrote. `value` gives the size or the address
  // that a word stands for: a program's words name registers, and a procedure's are the values.
  // Returns the end of the step's words.
  template <class Word, class Value>
  __attribute__((always_inline)) const Word* read(const Word* at, Value value) {
    Space& space = this->space;
    kind = *at++;
    first_check = *at++;
    for (i64 k = 0, end = *at++; k < end; k++) parameters[k] = value(*at++);
    space.rank = *at++;
    space.operands = *at++;
    for (int d = 0; d < space.rank; d++) space.shape[d] = value(*at++);
    for (int k = 0; k < space.operands; k++) {
      space.data[k] = (char*)value(*at++);
      for (int d = 0; d < space.rank; d++) space.strides[d][k] = value(*at++);
    }
    return at;
  }

  // The program's status, for one that this step's driver gave.
  int status(int own) const { return own > 0 ? own + first_check : own; }
};

// `Steps` is cpu_steps.h's or cuda_steps.h's. It has a method for each kind.
template <class Steps> int run_step(Steps& steps, Step& step) {
  auto is = [&](StepKind kind) { return OPSMITH_STEPS >> kind & 1 && step.kind == kind; };
  if (is(kMap)) return steps.map(step);
  if (is(kReduce)) return steps.reduce(step);
  if (is(kMatmul)) return steps.matmul(step);
  if (is(kTake)) return steps.take(step);
  if (is(kAttention)) return steps.attention(step);
  if (is(kRoutine)) return steps.routine(step);
  if (is(kConvolution)) return steps.convolution(step);
  if (is(kCorrelation)) return steps.correlation(step);
  if (is(kQuantised)) return steps.quantised(step);
  if (is(kGrouped)) return steps.grouped(step);
  if (is(kSparse)) return steps.sparse(step);
#if OPSMITH_BARE
  if (is(kChain)) return steps.chain(step);
#endif
  return kUnknownStep;
}

// What the kernels need of a result's array.
struct Output {
  int rank;
  u64 may_be;             // the inputs, one bit each, that it can safely be the same array as
  bool contiguous;        // it must be dense, in its order
  const CodeWord* order;  // of its dimensions in memory, outermost first, or null for C order
  i64 shape[kMaxRank];

  bool is_shape_of(const Array& array) const {
    for (int d = 0; d < rank && array.rank == rank; d++)
      if (array.shape[d] != shape[d]) return false;
    return array.rank == rank;
  }

  // Whether they can write to `arrays[index]`, which has the shape, as it lies.
  template <class A> bool can_be(const A* arrays, int inputs, int index) const {
    return (!contiguous || arrays[index].is_contiguous(order)) &&
           is_clear(arrays, inputs, index, may_be);
  }
};

// A place in a program. A copy goes on from the same place, over the same registers.
class Run {
 public:
  // If there are `weights`, the table has each constant's offset in them.
  Run(const Program& program, i64* registers, const void* weights = nullptr)
      : table_(program.table),
        weights_((i64)weights),
        at_(program.code + 1),
        r_(registers),
        next_(registers) {}

  void push(i64 value) { *next_++ = value; }

  void push_input(const Array& array) {
    push((i64)array.data);
    for (int d = 0; d < array.rank; d++) push(array.shape[d]);
    for (int d = 0; d < array.rank; d++) push(array.strides[d]);
  }

  // Returns 0, kOtherShapes, kTooLarge or a failed check.
  int infer() {
    bool fits = evaluate();
    for (i64 count = *at_++; count > 0; count--, at_ += 2) {
      if (r_[at_[0]] == 0) continue;
      reason = kUnfit - at_[1];
      return reason >= 0 ? (int)kOtherShapes : (int)at_[1];
    }
    workspace_bytes = r_[*at_++];
    has_shapes = fits;
    return fits ? 0 : kTooLarge;
  }

  i64 workspace_bytes;
  int reason;               // for kOtherShapes
  bool has_shapes = false;  // `infer` passed, so a later error is the data's

  void read_output(Output& output) {
    output.rank = *at_++;
    output.may_be = r_[*at_++];
    output.contiguous = *at_++;
    output.order = *at_++ ? at_ : nullptr;
    if (output.order) at_ += output.rank;
    for (int d = 0; d < output.rank; d++) output.shape[d] = r_[*at_++];
  }

  void push_output(const Array& array) {
    push((i64)array.data);
    for (int d = 0; d < array.rank; d++) push(array.strides[d]);
  }

  template <class Steps, class Flow = NoFlow>
  int execute(Steps& steps, char* workspace, Flow flow = {}) const {
    if constexpr (kHasControl) return Run(*this).run_steps(steps, workspace, flow);
    return Run(*this).run_steps(steps, workspace, NoFlow{});
  }

 private:
  template <class Steps, class Flow> int run_steps(Steps& steps, char* workspace, Flow flow) {
    push((i64)workspace);
    if (!evaluate()) return kTooLarge;
    evaluate();  // what may wrap
    Space space;
    Step step{space};
    for (i64 count = *at_++; count > 0; count--) {
      if constexpr (Flow::kRunsControl) {
        if (*at_ >= kEvaluate) {
          if (int status = control(flow, count)) return status;
          continue;
        }
      }
      step.place = count;
      at_ = step.read(at_, [r = r_](i32 index) { return r[index]; });
      if (int status = run_step(steps, step)) return step.status(status);
    }
    return 0;
  }

  // Runs a step of a ControlKind. `left` counts the steps from it to the end. A dry run goes
  // through every block once, and ends where a size depends on the data.
  template <class Flow> int control(const Flow& flow, i64& left) {
    const CodeWord kind = *at_++, *words = at_;
    auto is = [&](ControlKind own) { return OPSMITH_STEPS >> own & 1 && kind == own; };
    auto jump = [&](const CodeWord* target) { at_ += target[0], left -= target[1]; };
    if (is(kEvaluate)) {
      next_ = r_ + *at_++;
      if (!evaluate()) return kTooLarge;
      evaluate();
    } else if (is(kRequire)) {
      at_ += 2;
      if (r_[words[0]]) return words[1];
    } else if (is(kRead)) {
      at_ += 3;
      if (!flow.dry) return flow.read((const char*)r_[words[1]], words[2], r_[words[0]]);
      if (words[2] > 1) left = 0;
    } else if (is(kAllocate)) {
      at_ += 3;
      r_[words[0]] = flow.dry ? 0 : (i64)flow.allocate(words[1], r_[words[2]]);
      if (!flow.dry && !r_[words[0]]) return kNoMemory;
    } else if (is(kBranch)) {
      at_ += 3;
      if (!flow.dry && r_[words[0]] <= 0) jump(words + 1);
    } else if (is(kLoop)) {
      at_ += 5;
      if (!flow.dry && ++r_[words[0]] < r_[words[1]] && r_[words[2]]) jump(words + 3);
      if (flow.is_stopped()) return kStopped;
    } else {
      if constexpr (Flow::kRunsProcedures) return procedure_step(flow, kind);
      return kUnknownStep;
    }
    return 0;
  }

  template <class Flow> int procedure_step(const Flow& flow, i32 kind) {
    const CodeWord* words = at_;
    switch (kind) {
      case kMove:
        at_ += 2;
        r_[words[0]] = r_[words[1]];
        return 0;
      case kScalars: {
        at_ += 2 + words[1];
        char* data[kMaxOperands];
        static const i64 no_strides[kMaxOperands] = {};
        for (int k = 0; k < words[1]; k++) data[k] = (char*)r_[words[2 + k]];
        const Tile tile{.rows = 1, .cols = 1, .data = data, .row_strides = no_strides};
        return ((const Kernel*)r_[words[0]])->loop(&tile);
      }
      case kShare:
        at_ += 2;
        flow.share(words[0], words[1]);
        return 0;
      case kCall:
        at_ += 3 + words[1] + words[2];
        return flow.call(words, r_);
      case kWait:
        return flow.wait();
    }
    return kUnknownStep;
  }

  // Returns false if a result overflowed.
  bool evaluate() {
    bool overflow = false;
    // In locals, since the compiler cannot tell that a register is none of the members.
    const CodeWord* at = at_ + 1;
    i64 *const r = r_, *result = next_, *const end = result + *at_;
    for (; result < end; result++, at += 3) {
      const i64 op = at[0], a = at[1], b = at[2];
      if (op == kConstant) *result = b * 65536 + u16(a);
      else if (op == kAdd) overflow |= __builtin_add_overflow(r[a], r[b], result);
      else if (op == kMultiply) overflow |= __builtin_mul_overflow(r[a], r[b], result);
      else if (op == kMax) *result = max(r[a], r[b]);
      else if (op == kFloorDivide) *result = r[b] <= 0 ? 0 : r[a] / r[b] - (r[a] % r[b] < 0);
      else if (op == kAddressOf) *result = (i64)&r[a];
      else *result = (op == kWeight ? weights_ : 0) + (i64)table_[a];
    }
    at_ = at, next_ = end;
    return !overflow;
  }

  const void* const* table_;
  i64 weights_;
  const CodeWord* at_;
  i64 *r_, *next_;
};

// The one way to call a program, from Python or from a built library.
//
//   caller.inputs(), outputs()      how many there are
//   caller.input(k)                 an Array; one of size 0 is no operand
//   caller.place(i, wanted)         the Array for a result, or null if it has none
//   backend.execute(run)            finds the workspace, and runs the steps on its device and
//   stream
//
// Without a back end, it stops where the steps would start.
template <class Backend, class Caller> int run_program(Run& run, Caller& caller, Backend* backend) {
  for (int k = 0; k < caller.inputs(); k++)
    if (caller.input(k).size) run.push_input(caller.input(k));
  if (int status = run.infer()) return status;
  for (int i = 0; i < caller.outputs(); i++) {
    Output wanted;
    run.read_output(wanted);
    const Array* array = caller.place(i, wanted);
    if (!array) return kOutputRefused;
    run.push_output(*array);
  }
  return backend ? backend->execute(run) : 0;
}

}  // namespace opsmith
