// One call of a built library: pick the signature, check the outputs, run.
#pragma once
#include "block.h"
#include "cpu.h"
#include "program.h"
#include "signatures.h"
#if OPSMITH_WEIGHTS
#include "weights.h"
#endif
#if OPSMITH_CUDA
#include "launching.h"
#else
#include "resources.h"
#endif

namespace opsmith {

using Shape = API(shape);

class Call {
 public:
  Call(const Export& op, const API(context)* context, bool infers, Shape* shapes, size_t* workspace_bytes)
      : op_(op), context_(context), backend_(op.name, context), infers_(infers), shapes_(shapes), workspace_bytes_(workspace_bytes) {}

  Status run(const Argument* arguments, size_t count) {
    if (Status status = items_.read(op_, arguments, count, !infers_)) return status;
#if OPSMITH_WEIGHTS
    if (!infers_ && !has_weights()) return Message(op_.name).add("the weights have not been loaded"), UPPER(BAD_WEIGHTS);
#endif
    for (int level : kCpuLevels) isa_ += level <= cpu_level();
    if (isa_ < 0 && !infers_) return Message(op_.name).add("this processor lacks " OPSMITH_TARGET ", which the library was built for"), UPPER(UNSUPPORTED);
    int furthest = 0;
    for (const Signature* s = op_.signatures; s < op_.signatures + op_.signature_count; s++) {
      int matching = items_.matching(*s);
      furthest = max(furthest, matching);
      if (matching != items_.count || matching != (infers_ ? s->input_items : s->items)) continue;
      signature_ = s;
      table_ = s->table + max(isa_, 0) * s->table_size;
      items_.arrange(*s, arrays_);
      int status = OPSMITH_STEPS && s->code ? run_program() : run_elementwise();
      if (status != kOtherShapes) return (Status)status;
    }
    if (!unfit_ && furthest < items_.count && items_.is_missing(furthest))
      return Message(op_.name).add("%s is null, but the library has only %s", items_.name(furthest), op_.built), UPPER(BAD_ARGUMENT);
    Message message(op_.name);
    if (unfit_) message.add("%s, so ", unfit_);
    items_.describe(message.add(unfit_ ? "the shapes of (" : "the library was not built for ("));
    if (unfit_) return message.add(") do not fit %s", op_.built), UPPER(BAD_SHAPE);
    message.add(OPSMITH_WEIGHTS ? "). Convert the inputs, or export the model again with such inputs"
                                : "). To add it, record such a call with `opsmith trace`, or add its kernel key to the selection, and build again");
    message.add(". It has %s", op_.built);
    return UPPER(NOT_BUILT);
  }

 private:
  Array& output(int index) { return arrays_[signature_->inputs + index]; }

  // Reports a result's shape, or checks the caller's array against it.
  Status settle(int index, int rank, const i64* sizes, bool contiguous, u64 may_be) {
    const auto& dtype = kDTypes[signature_->output_dtypes[index]];
    if (infers_ && shapes_) {
      shapes_[index].dtype = {dtype.code, dtype.bits, 1};
      shapes_[index].ndim = rank;
      memcpy(shapes_[index].shape, sizes, rank * sizeof(i64));
    }
    if (infers_) return UPPER(OK);
    const Array& given = output(index);
    if (given.rank != rank || (rank && memcmp(given.shape, sizes, rank * sizeof(i64)))) {
      Message(op_.name).add("output %d must have shape ", index).shape(rank, (const int64_t*)sizes).add(", not ").shape(given.rank, (const int64_t*)given.shape);
      return UPPER(BAD_SHAPE);
    }
    bool clashes = given.repeats();
    for (int other = 0; other < index; other++) clashes |= given.data == output(other).data && given.may_overlap(output(other));
    if (clashes) return Message(op_.name).add("output %d overlaps itself or another", index), UPPER(BAD_ARGUMENT);
    direct_ &= is_clear(arrays_, signature_->inputs, signature_->inputs + index, may_be) && (!contiguous || given.is_contiguous());
    return UPPER(OK);
  }

  // If the kernels cannot write to the outputs, points each at memory of its own. `copy_back`
  // then fills the caller's.
  Status redirect() {
    if (direct_) return UPPER(OK);
    if (!Backend::kCopiesOutputs) return Message(op_.name).add("on CUDA, this output must be in C order and must not overlap an input"), UPPER(BAD_ARGUMENT);
    Parts parts;
    for (int i = 0; i < signature_->outputs; i++) parts.add(8 * output(i).rank), parts.add((i64)output(i).count() * output(i).size);
    char* memory = copies_.reserve(parts.bytes);
    parts = {};
    for (int i = 0; memory && i < signature_->outputs; i++) {
      Array& array = output(i);
      given_[i] = array;
      i64 *strides = (i64*)(memory + parts.add(8 * array.rank)), bytes = array.size;
      for (int d = array.rank - 1; d >= 0; bytes *= array.shape[d--]) strides[d] = bytes;
      array.strides = strides;
      array.data = memory + parts.add(bytes);
    }
    return memory ? UPPER(OK) : (Status)finish(kNoMemory, UPPER(NO_MEMORY));
  }

  void copy_back() {
    for (int i = 0; i < signature_->outputs; i++) {
      broadcast(given_ + i, 1, space_);
      given_[i].add_to(space_);
      while (space_.rank < 2) space_.insert_unit(space_.rank);
      if (given_[i].count() > 0) space_.transfer(false, 0, given_[i].size, given_[i].data, output(i).data, space_.shape, space_.rank);
    }
  }

  int finish(int status, Status kind) {
    if (status == 0 && !direct_) copy_back();
    if (status == 0 || status == kOtherShapes) return status;
    if (Backend::has_reported(status)) return UPPER(DEVICE_ERROR);
    if (status == kNoMemory) return Message(op_.name).add("there is not enough memory"), UPPER(NO_MEMORY);
    Message(op_.name).add("%s", status == kTooLarge ? "a size does not fit in 64 bits" : signature_->errors[status - 1]);
    return kind;
  }

  int run_elementwise() {
    const int inputs = signature_->inputs;
    if (!broadcast(arrays_, inputs, space_)) {
      Message message(op_.name);
      items_.describe(message.add("cannot broadcast ("));
      return message.add(")"), UPPER(BAD_SHAPE);
    }
    i64 sizes[kMaxRank];
    for (int d = 0; d < space_.rank; d++) sizes[d] = space_.shape[space_.rank - 1 - d];
    for (int i = 0; i < signature_->outputs; i++)
      if (Status status = settle(i, space_.rank, sizes, false, ~0ull)) return status;
    if (workspace_bytes_) *workspace_bytes_ = 0;
    if (infers_) return 0;
    if (Status status = redirect()) return status;
    for (int k = 0; k < inputs + signature_->outputs; k++) arrays_[k].add_to(space_);
    return finish(backend_.map(table_[0], space_, items_.device), UPPER(BAD_DATA));
  }

  int run_program() {
    i64 registers[OPSMITH_REGISTERS];
    Run run({signature_->code, backend_.table(table_, signature_->table_size)}, registers);
    for (int k = 0; k < signature_->inputs; k++) run.push_input(arrays_[k]);
    if (int status = run.infer()) {
      if (status == kOtherShapes) unfit_ = signature_->errors[run.reason];
      return finish(status, UPPER(BAD_SHAPE));
    }
    Run::Output wanted[kMaxArrays];
    i64 sizes[UPPER(MAX_RANK)];
    for (int i = 0; i < signature_->outputs; i++) {
      wanted[i] = run.next_output();
      for (int d = 0; d < wanted[i].rank; d++) sizes[d] = run[wanted[i].sizes[d]];
      if (Status status = settle(i, wanted[i].rank, sizes, wanted[i].contiguous, wanted[i].may_be)) return status;
    }
    if (infers_) return workspace_bytes_ ? measure(run, wanted) : 0;
    if (Status status = redirect()) return status;
    for (int i = 0; i < signature_->outputs; i++) run.push_output(output(i));
    Run before = run;
    const int status = backend_.execute(run, items_.device);
    if (status != kNoMemory || !context_ || !context_->workspace) return finish(status, UPPER(BAD_DATA));
    const size_t needed = backend_.measure(before) + 63;
    if (needed <= context_->workspace_bytes) return finish(status, UPPER(BAD_DATA));
    Message(op_.name).add("the workspace has %zu bytes, but these shapes need %zu, as `_infer` says", context_->workspace_bytes, needed);
    return UPPER(NO_MEMORY);
  }

  // Plans every kernel for outputs in C order, and runs none.
  int measure(Run& run, const Run::Output* wanted) {
    for (int i = 0; i < signature_->outputs; i++) {
      i64 strides[UPPER(MAX_RANK)], bytes = kDTypes[signature_->output_dtypes[i]].bits / 8;
      for (int d = wanted[i].rank - 1; d >= 0; d--) {
        strides[d] = bytes;
        if (__builtin_mul_overflow(bytes, run[wanted[i].sizes[d]], &bytes)) return finish(kTooLarge, UPPER(BAD_SHAPE));
      }
      run.push_output({nullptr, wanted[i].rank, 0, nullptr, strides});
    }
    const i64 total = backend_.measure(run);
    *workspace_bytes_ = total ? total + 63 : 0;
    return 0;
  }

  const Export& op_;
  const API(context)* const context_;
  Backend backend_;
  const bool infers_;
  Shape* const shapes_;
  size_t* const workspace_bytes_;
  int isa_ = -1;
  bool direct_ = true;
  const char* unfit_ = nullptr;  // why the shapes did not suit a signature
  const Signature* signature_;
  const void* const* table_;
  Block copies_;
  Items items_;
  Array arrays_[kMaxArrays], given_[kMaxArrays];
  Space space_;
};

__attribute__((noinline)) static Status enter(const Export& op, API(context)* context, const Argument* arguments, size_t count,
                                              bool infers = false, Shape* shapes = nullptr, size_t* workspace_bytes = nullptr) {
  return Call(op, context, infers, shapes, workspace_bytes).run(arguments, count);
}

template <const Export& Op> Status call_generic(API(context)* context, const Argument* arguments, size_t count) {
  return enter(Op, context, arguments, count);
}

template <const Export& Op> Status infer_generic(API(context)* context, const Argument* arguments, size_t count, Shape* shapes, size_t* bytes) {
  return enter(Op, context, arguments, count, true, shapes, bytes);
}

extern const API(operator) kOperators[];  // the last has no name

}  // namespace opsmith

int API(abi_version)() { return UPPER(ABI_VERSION); }

const char* API(last_error)() {
  const char* text = opsmith::Message::of_this_thread();
  return text ? text : "there is no memory for a message";
}

const API(operator)* API(operator_at)(size_t index) {
  for (const auto* op = opsmith::kOperators; op->name; op++)
    if (index-- == 0) return op;
  return nullptr;
}

const API(operator)* API(find)(const char* name) {
  for (const auto* op = opsmith::kOperators; name && op->name; op++)
    if (!strcmp(op->name, name) || !strcmp(strchr(op->name, ':') + 2, name)) return op;
  opsmith::Message(name ? name : "null").add("the library has no such operator");
  return nullptr;
}
