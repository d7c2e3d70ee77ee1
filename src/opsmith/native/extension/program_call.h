// A call of a compiled function from Python, on either back end.
#pragma once
#include "core.h"
#include "program.h"

namespace opsmith {

// As `Compiled.of_program` lays it out.
struct LoadedProgram : Program {
  size_t has_control;
};

class ProgramCall {
 public:
  ProgramCall(const Target& target, Call& call)
      : target_(target),
        call_(call),
        program_(*(const LoadedProgram*)target.entry),
        results_(call, target.outputs) {
    for (int k = 0; k < inputs(); k++) elements_ += input(k).count();
  }

  template <class Backend> PyObject* run(Backend& backend) {
    i64 few[kFewRegisters];
    std::unique_ptr<i64[]> many(is_long() ? new i64[program_.register_count()] : nullptr);
    Run run(program_, many ? many.get() : few);
    const int status = run_program(run, *this, &backend);
    if (status == kOtherShapes) return Py_NewRef(Py_Ellipsis);
    if (status == kOutputRefused && !PyErr_Occurred()) Py_RETURN_NOTIMPLEMENTED;
    return status ? target_.fail(status) : results_.finish();
  }

  // In cycles, very roughly, once the outputs are placed.
  f64 cost() const { return is_long() || has_control() ? 1e9 : 4 * elements_; }
  bool has_control() const { return program_.has_control; }

  // What `run_program` asks of its caller.
  int inputs() const { return call_.inputs; }
  int outputs() const { return target_.outputs; }
  const Array& input(int k) const { return call_.arguments[k]; }
  const Array* place(int index, const Output& wanted) {
    const bool given = index < call_.outputs;
    const int at = inputs() + index, dtype = target_.output_dtypes[index];
    if (given &&
        !(wanted.is_shape_of(call_.arguments[at]) && wanted.can_be(call_.arguments, inputs(), at)))
      return nullptr;
    const auto* shape = (const npy_intp*)wanted.shape;
    MemoryOrder order(wanted.order, wanted.order ? wanted.rank : 0);
    if (!results_.set(index, dtype, wanted.rank, shape, order.strides(shape, dtype), output_))
      return nullptr;
    elements_ += output_.count();
    return &output_;
  }

 private:
  static constexpr int kFewRegisters = 512;
  bool is_long() const { return program_.register_count() > kFewRegisters; }

  const Target& target_;
  Call& call_;
  const LoadedProgram& program_;
  Results results_;
  Argument output_;
  f64 elements_ = 0;
};

}  // namespace opsmith
