// One call of a built library: pick the signature, check the outputs, run.
#pragma once
#include "block.h"
#include "cpu.h"
#include "forms.h"
#if OPSMITH_WEIGHTS
#include "weights.h"
#endif
#include "state_lock.h"
#include OPSMITH_BACKEND
#if OPSMITH_PROCEDURES
#include "procedure_call.h"
#endif

namespace opsmith {

using Shape = API(shape);

class Call {
 public:
  Call(const Export& op, const API(context) * context, bool infers, Shape* shapes,
       size_t* workspace_bytes)
      : op_(op),
        context_(context),
        backend_(op.name, context),
        infers_(infers),
        shapes_(shapes),
        workspace_bytes_(workspace_bytes) {}

  Status run(const Argument* arguments, size_t count) {
    if (Status status = items_.read(op_, arguments, count, !infers_, backend_)) return status;
#if OPSMITH_WEIGHTS
    if (!infers_ && !(weights_ = current_weights())) return no_weights(op_.name);
#endif
    for (int level : kCpuLevels) isa_ += level <= cpu_level();
    if (isa_ < 0 && !infers_) return unsupported();
    int furthest = 0;
    for (const Signature* s = op_.signatures; s < op_.signatures + op_.signature_count; s++) {
      int matching = items_.matching(*s);
      furthest = max(furthest, matching);
      if (matching != items_.count || matching != (infers_ ? s->input_items : s->items)) continue;
      signature_ = s;
      items_.arrange(*s, arrays_);
#if OPSMITH_PROCEDURES
      if (OPSMITH_ONLY_PROCEDURES || s->procedure) {
        const int status = ProcedureCall<Call>(*this).run();
        if (status != kOtherShapes) return (Status)status;
        continue;
      }
#endif
      StateLock lock;
      if (OPSMITH_STATE && op_.has_state && !infers_ && !lock.take(arrays_[0]))
        return say(UPPER(BUSY)).add("another call is using this state; give each thread its own");
      int status = has_form() ? apply_form() : 0;
      if (!status)
        status = !OPSMITH_ELEMENTWISE || (OPSMITH_STEPS && s->code) ? call_program()
                                                                    : call_elementwise();
      if (status != kOtherShapes) return (Status)status;
    }
#if OPSMITH_PROCEDURES
    if (misfit_.kind) return misfit_.explain(op_, items_);
#endif
    return refuse(furthest);
  }

  // What `run_program` asks of its caller.
  int inputs() const { return signature_->inputs; }
  int outputs() const { return signature_->outputs; }
  const Array& input(int k) const { return arrays_[k]; }
  const Array* place(int index, const Output& wanted) {
    if (OPSMITH_FORMS && found_.data) return &found_;
    Output unfolded;
    const Output& seen = has_form() ? unfolded : wanted;
    if (has_form() && !viewer_.unfold(index, wanted, unfolded))
      refusal_ = say(UPPER(BAD_SHAPE)).add("the arguments do not suit the rank of the input");
    else refusal_ = infers_ ? report(index, seen) : check_shape(index, seen);
    if (!refusal_ && has_form()) viewer_.fold(inputs() + index, output(index));
    if (!refusal_ && !infers_) refusal_ = accept(index, wanted);
    return refusal_ ? nullptr : &output(index);
  }

 private:
#if OPSMITH_PROCEDURES
  friend ProcedureCall<Call>;
  Misfit misfit_;
#endif

  Message say(Status status) const { return Message(status, op_.name); }
  Array& output(int index) { return arrays_[inputs() + index]; }
  bool has_form() const { return OPSMITH_FORMS && signature_->form; }
  const void* const* table() const {
    return signature_->table + max(isa_, 0) * signature_->table_size;
  }

  [[gnu::cold, gnu::noinline]] Status unsupported() const {
    return say(UPPER(UNSUPPORTED))
        .add("this processor lacks " OPSMITH_TARGET ", which the library was built for");
  }

  // A status, or kOtherShapes.
  int apply_form() {
    const Signature& own = *signature_;
    if (const char* problem = viewer_.arrange(own, items_, arrays_)) {
      unfit_ = problem;
      return kOtherShapes;
    }
    if (!own.form->finder_count) return UPPER(OK);
    if (isa_ < 0) return unsupported();
    if (items_.lacks_data)
      return say(UPPER(BAD_ARGUMENT)).add("the result's size depends on the data, which is null");
    int status = 0, &known = arrays_[own.inputs - 1].rank;
    for (int k = 0; k < own.form->finder_count && !status; k++, known++) {
      signature_ = own.form->finders + k;
      found_ = {(char*)viewer_.integer(known), 0, 8};
      // `infer` has no workspace to give.
      API(context) context = context_ ? *context_ : API(context){};
      context.workspace = nullptr;
      Backend backend(op_.name, &context);
      i64 registers[OPSMITH_REGISTERS];
      Run run({signature_->code, backend.table(table(), signature_->table_size)}, registers);
      status = run_program(run, *this, &backend);
      if (status == kOtherShapes) unfit_ = signature_->errors[run.reason];
      else if (status)
        status = explain(status, run.has_shapes ? UPPER(BAD_DATA) : UPPER(BAD_SHAPE));
    }
    signature_ = &own;
    found_.data = nullptr;
    return status;
  }

  // No signature took the call. `furthest` is the most items that fitted any.
  [[gnu::cold, gnu::noinline]] Status refuse(int furthest) {
    if (OPSMITH_WEIGHTS && (unfit_ || furthest < items_.count)) return refuse_inputs(furthest);
    if (!unfit_ && furthest < items_.count && items_.is_missing(furthest))
      return say(UPPER(BAD_ARGUMENT))
          .add("%s is null, but the library has only %s", items_.name(furthest), op_.built);
    Message message = say(unfit_ ? UPPER(BAD_SHAPE) : UPPER(NOT_BUILT));
    if (unfit_) message.add("%s, so ", unfit_);
    items_.describe(message.add(unfit_ ? "the shapes of (" : "the library was not built for ("));
    if (unfit_) return message.add(") do not fit %s", op_.built);
    message.add(OPSMITH_BARE
                    ? ")"
                    : "). To add it, record such a call with `opsmith trace`, or add its kernel "
                      "key to the selection, and build again");
    return message.add(". It has %s", op_.built);
  }

  // A model has one signature, so the message can say what is wrong with which input.
  [[gnu::cold, gnu::noinline]] Status refuse_inputs(int furthest) {
    Message message = say(unfit_                        ? UPPER(BAD_SHAPE)
                          : items_.is_missing(furthest) ? UPPER(BAD_ARGUMENT)
                                                        : UPPER(NOT_BUILT));
    if (unfit_) {
      describe_inputs(message.add("%s, so the shapes of ", unfit_)).add(" do not fit");
    } else {
      const Expected& expected = op_.signatures->expected[furthest];
      message.add("%s must be %s", items_.name(furthest), dtype_name(expected.dtype));
      if (expected.rank >= 0) message.add(" of rank %d", expected.rank);
      items_.describe(message.add(", but the call has "), furthest, furthest + 1);
    }
    return message.add(". Change the inputs, or export the model again for such inputs");
  }

  [[gnu::cold, gnu::noinline]] Message& describe_inputs(Message& message) const {
    return items_.describe(message.add("("), op_.has_state, op_.signatures->input_items).add(")");
  }

  // Gives the caller a result's shape, and plans for an array in C order.
  Status report(int index, const Output& wanted) {
    const DTypeRow& dtype = kDTypes[signature_->output_dtypes[index]];
    if (shapes_) {
      shapes_[index].dtype = dtype.dlpack();
      shapes_[index].ndim = wanted.rank;
      __builtin_memcpy(shapes_[index].shape, wanted.shape, wanted.rank * sizeof(i64));
    }
    i64 bytes = dtype.bits / 8;
    bool overflows = false;
    for (int d = wanted.rank - 1; d >= 0; d--) {
      planned_strides_[d] = bytes;
      overflows |= product_overflows(bytes, wanted.shape[d], &bytes);
    }
    output(index) = {nullptr, wanted.rank, 0, wanted.shape, planned_strides_};
    const bool matters = workspace_bytes_ && signature_->code;
    return overflows && matters ? explain(kTooLarge, UPPER(BAD_SHAPE)) : UPPER(OK);
  }

  Status check_shape(int index, const Output& wanted) {
    const Array& given = output(index);
    if (wanted.is_shape_of(given)) return UPPER(OK);
    return say(UPPER(BAD_SHAPE))
        .add("output %d must have shape ", index)
        .shape(wanted.rank, wanted.shape)
        .add(", not ")
        .shape(given.rank, given.shape);
  }

  // Checks where the caller's array for a result lies.
  Status accept(int index, const Output& wanted) {
    const Array& given = given_[index] = output(index);
    bool clashes = given.repeats();
    for (int other = 0; other < index; other++)
      clashes |= given.data == given_[other].data && given.may_overlap(given_[other]);
    if (clashes) return say(UPPER(BAD_ARGUMENT)).add("output %d overlaps itself or another", index);
    return wanted.can_be(arrays_, inputs(), inputs() + index) ? UPPER(OK) : redirect(index);
  }

  // Points an output at memory of its own. `copy_back` then fills the caller's.
  [[gnu::cold, gnu::noinline]] Status redirect(int index) {
    if (!Backend::kCopiesOutputs)
      return say(UPPER(BAD_ARGUMENT))
          .add("on this target, output %d must be in C order and must not overlap an input", index);
    Array& array = output(index);
    const i64 head = aligned(8 * array.rank);
    char* memory = copies_[index].reserve(head + (i64)array.count() * array.size);
    if (!memory) return explain(kNoMemory, UPPER(NO_MEMORY));
    i64 *strides = (i64*)memory, bytes = array.size;
    for (int d = array.rank - 1; d >= 0; bytes *= array.shape[d--]) strides[d] = bytes;
    array.strides = strides;
    array.data = memory + head;
    return UPPER(OK);
  }

  void copy_back() {
    for (int i = 0; Backend::kCopiesOutputs && i < outputs(); i++) {
      if (given_[i].data == output(i).data || given_[i].is_empty()) continue;
      transfer(false, given_[i], output(i).data);
    }
  }

  // Copies an array that is not empty to a buffer in C order, or from one.
  __attribute__((always_inline)) void transfer(bool gather, const Array& array, char* buffer) {
    broadcast(&array, 1, space_);
    array.add_to(space_);
    while (space_.rank < 2) space_.insert_unit(space_.rank);
    space_.transfer(gather, 0, array.size, array.data, buffer, space_.shape, space_.rank);
  }

  // `kind` is for one of the program's own errors.
  [[gnu::cold, gnu::noinline]] Status explain(int status, Status kind) {
    switch (status) {
      case kOutputRefused:
        return refusal_;
      case kDeviceError:
        return UPPER(DEVICE_ERROR);
      case kNoMemory:
        return say(UPPER(NO_MEMORY)).add("there is not enough memory");
      case kTooLarge:
        return say(UPPER(BAD_SHAPE)).add("a size does not fit in 64 bits");
      case kUnknownStep:
        return say(UPPER(UNSUPPORTED)).add("a step is of no known kind");
#if OPSMITH_LOOPS
      case kStopped:
        return say(UPPER(INTERRUPTED)).add("the call was interrupted");
#endif
      default:
        Message message = say(kind);
        message.add("%s", signature_->errors[status - 1]);
        if (OPSMITH_WEIGHTS) describe_inputs(message.add(". Check the sizes and values of "));
        return message;
    }
  }

  Status finish(int status) {
    if (status) return explain(status, UPPER(BAD_DATA));
    copy_back();
    return UPPER(OK);
  }

  Status call_elementwise() {
    if (!broadcast(arrays_, inputs(), space_)) {
      Message message = say(UPPER(BAD_SHAPE));
      items_.describe(message.add("cannot broadcast ("));
      return message.add(")");
    }
    Output wanted{space_.rank, ~0ull, false};
    for (int d = 0; d < space_.rank; d++) wanted.shape[d] = space_.shape[space_.rank - 1 - d];
    for (int i = 0; i < outputs(); i++)
      if (!place(i, wanted)) return refusal_;
    if (workspace_bytes_) *workspace_bytes_ = 0;
    if (infers_) return UPPER(OK);
    for (int k = 0; k < inputs() + outputs(); k++) arrays_[k].add_to(space_);
    return finish(backend_.map(table()[0], space_));
  }

  // A status, or kOtherShapes.
  int call_program() {
    i64 registers[OPSMITH_REGISTERS];
    Run run({signature_->code, backend_.table(table(), signature_->table_size)}, registers,
            weights_);
    const int status = run_program(run, *this, infers_ ? nullptr : &backend_);
    if (status == kOtherShapes) {
      unfit_ = signature_->errors[run.reason];
      return status;
    }
    if (status && !run.has_shapes) return explain(status, UPPER(BAD_SHAPE));
    if (infers_ && status) return refusal_;
    if (infers_) {
      if (workspace_bytes_) *workspace_bytes_ = workspace_for(run);
      return UPPER(OK);
    }
    const bool has_workspace = context_ && context_->workspace;
    if (status != kNoMemory || !(has_workspace || OPSMITH_BARE)) return finish(status);
    const size_t given = has_workspace ? context_->workspace_bytes : 0, needed = workspace_for(run);
    if (needed <= given) return finish(status);
    return say(UPPER(NO_MEMORY))
        .add("the workspace has %zu bytes, but these shapes need %zu, as `_infer` says", given,
             needed);
  }

  // With room to align it.
  size_t workspace_for(const Run& run) {
    const i64 bytes = backend_.measure(run);
    return bytes ? bytes + 63 : 0;
  }

  const Export& op_;
  const API(context) * const context_;
  Backend backend_;
  const bool infers_;
  Shape* const shapes_;
  size_t* const workspace_bytes_;
  Status refusal_;               // of an output
  const char* unfit_ = nullptr;  // why the shapes did not suit a signature
  const Signature* signature_;
  const void* weights_ = nullptr;
  int isa_ = -1;
  Viewer viewer_;
  Array found_{};  // while a finder runs, where its result goes
  Arena copies_[OPSMITH_OUTPUTS];
  Items items_;
  Array arrays_[kMaxArrays], given_[OPSMITH_OUTPUTS];
  i64 planned_strides_[kMaxRank];
  Space space_;
};

__attribute__((noinline)) static Status enter(const Export& op, API(context) * context,
                                              const Argument* arguments, size_t count,
                                              bool infers = false, Shape* shapes = nullptr,
                                              size_t* workspace_bytes = nullptr) {
  return Call(op, context, infers, shapes, workspace_bytes).run(arguments, count);
}

template <const Export& Op>
Status call_generic(API(context) * context, const Argument* arguments, size_t count) {
  return enter(Op, context, arguments, count);
}

template <const Export& Op>
Status infer_generic(API(context) * context, const Argument* arguments, size_t count, Shape* shapes,
                     size_t* bytes) {
  return enter(Op, context, arguments, count, true, shapes, bytes);
}

extern const API(operator) kOperators[];  // the last has no name

}  // namespace opsmith

int API(abi_version)() { return UPPER(ABI_VERSION); }

const char* API(last_error)() {
  const char* text = opsmith::Message::of_this_thread();
  return text ? text : "there is no memory for a message";
}

const API(operator) * API(operator_at)(size_t index) {
  for (const auto* op = opsmith::kOperators; op->name; op++)
    if (index-- == 0) return op;
  return nullptr;
}

const API(operator) * API(find)(const char* name) {
  for (const auto* op = opsmith::kOperators; name && op->name; op++)
    if (!__builtin_strcmp(op->name, name) ||
        !__builtin_strcmp(__builtin_strchr(op->name, ':') + 2, name))
      return op;
  opsmith::Message(UPPER(NOT_BUILT), name ? name : "null").add("the library has no such operator");
  return nullptr;
}
