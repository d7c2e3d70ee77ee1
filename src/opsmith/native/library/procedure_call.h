// One call of a `jit` function in a built library. build/procedures.py writes its tables.
//
// The generated code tests its guards, hands over the shapes of its results, and only then does its
// work. So a call that is refused has written nothing, and `_infer` stops at that point. If the
// shapes depend on the data, `_infer` runs all of it, on copies of the arguments that it writes.
#pragma once
#include "block.h"
#include "run_procedure.h"
#include "signatures.h"

namespace opsmith {

struct ProcedureOperand {
  u8 layout;  // the `OperandFlag`s that the code assumes
  u8 group;   // equal for operands that it allows to overlap
  bool is_written;
};

struct ProcedureInfo {
  const ProcedureOperand* operands;
  bool sizes_depend_on_data;  // those of its results
  bool has_scalar_tensors;    // which its guards may read
};

// Why a signature does not serve a call. Of several, that of the one that came closest is kept.
struct Misfit {
  enum Kind { kNone, kStrides, kRows, kRepeats, kOverlap, kGuard } kind = kNone;
  const char *first, *second;  // names, or a guard's condition

  int note(Misfit other) {
    if (other.kind > kind) *this = other;
    return kOtherShapes;
  }

  Status explain(const Export& op, const Items& items) const {
    Message message(kind == kGuard ? UPPER(BAD_SHAPE) : UPPER(BAD_ARGUMENT), op.name);
    if (kind == kRepeats) return message.add("it writes to %s, which has a stride of 0", first);
    if (kind == kStrides) message.add("%s must be in C order", first);
    if (kind == kRows) message.add("the last dimension of %s must have a stride of 1", first);
    if (kind == kOverlap) message.add("it writes to %s, which overlaps %s", first, second);
    if (kind == kGuard)
      items.describe(message.add("it was built for %s, unlike (", first), 0, op.input_arguments)
          .add(")");
    return message.add(". To add such a call, record it with `opsmith trace`, and build again");
  }
};

// `Call` is call.h's, which has matched the arguments with a signature.
template <class Call> class ProcedureCall {
 public:
  explicit ProcedureCall(Call& call)
      : call_(call), info_(*call.signature_->procedure), count_(call.inputs()) {}

  // A status, or kOtherShapes.
  int run() {
    if (call_.isa_ < 0) return call_.unsupported();
    const bool rehearses = call_.infers_ && info_.sizes_depend_on_data;
    if (call_.items_.lacks_data && (rehearses || info_.has_scalar_tensors))
      return call_.say(UPPER(BAD_ARGUMENT))
          .add("the result's size depends on the data, which is null");
    if (const int status = check_operands(!call_.infers_ || rehearses)) return status;
    Arena copies[OPSMITH_ARRAYS];
    if (rehearses && !move_written(copies)) return call_.explain(kNoMemory, UPPER(NO_MEMORY));

    i64 words[OPSMITH_WORDS], *at = words;
    Block blocks[OPSMITH_ARRAYS];
    for (int k = 0; k < count_; k++) {
      at = write_operand(operand(k), at);
      blocks[k] = {1, kNotReused, operand(k).data, nullptr};
    }
    const void* const* table = call_.table();
    const Procedure entry = *(const Procedure*)table[call_.signature_->table_size - 1];
    const int status = Thread(*this, call_.backend_.host(), words, blocks, table).run(entry);
    if (status > 0 && !has_started_)
      return call_.misfit_.note({Misfit::kGuard, call_.signature_->errors[status - 1]});
    if (status == kOutputRefused && has_started_ && call_.refusal_ != UPPER(NO_MEMORY))
      return UPPER(BAD_DATA);  // too late to promise that nothing was written
    if (status && status != kStopped) return call_.explain(status, UPPER(BAD_DATA));
    if (!call_.infers_) return call_.finish(0);
    if (call_.workspace_bytes_) *call_.workspace_bytes_ = 0;
    return UPPER(OK);
  }

  // What `ProcedureThread` asks of its caller.

  struct Worker : Host {
    Worker() : Host{1, nullptr, reserve} {}
    static char* reserve(Host& host, i64 bytes) { return ((Worker&)host).memory.reserve(bytes); }
    Arena memory{&kept_scratch};
  };

  static void* allocate(i64 bytes) { return allocate_aligned(bytes); }
  static void advise(void*, i64) {}
  static void free(Block* block) {
    if (!block->operand) deallocate(block);
  }
  void before_long_work() {}
  int poll() { return 0; }
  int load(int) { return kUnknownStep; }  // the table is whole

  // The first call has the results' shapes, if they are known, and gets a block for each output.
  // A return has the results.
  int call(int, const i64* at, i64* results) {
    const bool is_return = !results;
    for (i64 k = 0, count = *at++; k < count; k++) {
      const Handed result = Handed::read(at);
      if (is_return == info_.sizes_depend_on_data && !place(k, result)) return kOutputRefused;
      if (call_.infers_) continue;
      char* const output = call_.output(k).data;
      if (is_return) copy(result, output);
      else
        results[k] = (i64) & (outputs_[k] = {1, (i64)result.count() * result.size, output, this});
    }
    has_started_ = true;
    return call_.infers_ && !info_.sizes_depend_on_data ? kStopped : 0;
  }

 private:
  using Thread = ProcedureThread<ProcedureCall>;

  Array& operand(int k) { return call_.arrays_[k]; }

  const char* name(int operand) const {
    int item = 0;
    while (call_.signature_->expected[item].input != operand) item++;
    return call_.items_.name(item);
  }

  int check_operands(bool has_addresses) {
    for (int k = 0; k < count_; k++) {
      const auto [layout, group, is_written] = info_.operands[k];
      if (layout & ~layout_flags(operand(k)))
        return call_.misfit_.note({layout & kInCOrder ? Misfit::kStrides : Misfit::kRows, name(k)});
      if (is_written && operand(k).repeats())
        return call_.misfit_.note({Misfit::kRepeats, name(k)});
    }
    for (int k = 0; k < count_ && has_addresses; k++)
      for (int other = 0; other < count_ && info_.operands[k].is_written; other++)
        if (info_.operands[other].group != info_.operands[k].group &&
            operand(k).may_overlap(operand(other)))
          return call_.misfit_.note({Misfit::kOverlap, name(k), name(other)});
    return 0;
  }

  // Points each written operand at a copy of its memory, along with those that overlap it.
  bool move_written(Arena* copies) {
    bool is_moved[OPSMITH_ARRAYS] = {};
    for (int k = 0; k < count_; k++) {
      if (!info_.operands[k].is_written || is_moved[k] || operand(k).is_empty()) continue;
      u64 low = operand(k).end(false), high = operand(k).end(true);
      auto is_inside = [&](int other) {
        return !is_moved[other] && operand(other).end(false) < high &&
               low < operand(other).end(true);
      };
      for (int round = 0; round < count_; round++)
        for (int other = 0; other < count_; other++)
          if (is_inside(other))
            low = min(low, operand(other).end(false)), high = max(high, operand(other).end(true));
      char* const memory = copies[k].reserve(high - low);
      if (!memory) return false;
      memcpy(memory, (const char*)low, high - low);
      for (int other = 0; other < count_; other++)
        if (is_inside(other)) {
          operand(other).data = memory + ((u64)operand(other).data - low);
          is_moved[other] = true;
        }
    }
    return true;
  }

  // An output that is not in C order, or that overlaps an argument, is filled from a buffer.
  bool place(int index, const Array& result) {
    Output wanted{result.rank, 0, true};
    for (int d = 0; d < result.rank; d++) wanted.shape[d] = result.shape[d];
    return call_.place(index, wanted);
  }

  void copy(const Array& result, char* to) {
    if (result.is_empty() || result.data == to) return;
    if (result.is_contiguous())
      return (void)memcpy(to, result.data, (i64)result.count() * result.size);
    call_.transfer(true, result, to);
  }

  Call& call_;
  const ProcedureInfo& info_;
  const int count_;
  Block outputs_[OPSMITH_OUTPUTS];
  bool has_started_ = false;
};

}  // namespace opsmith
