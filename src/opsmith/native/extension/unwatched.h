// Keeps `torch.compile` out of a call. Its Dynamo replaces Python's evaluator while a compiled
// function runs, and would trace all of our own Python that an operator's call reaches.
#pragma once
#include "core.h"
#include "symbols.h"

namespace opsmith {

class Unwatched {
 public:
  Unwatched() {
    if (!evaluator_of_ || evaluator_of_(interpreter_) != default_evaluator_) pause();
  }
  ~Unwatched() {
    if (callback_) resume();
  }

  // These two are outside the stable ABI. Without them, each call looks for Dynamo's module.
  static void prepare() {
    interpreter_ = PyInterpreterState_Get();
    void* const python = library_with(&PyBaseObject_Type);
    default_evaluator_ = symbol_in(python, "_PyEval_EvalFrameDefault");
    evaluator_of_ = (Getter)symbol_in(python, "_PyInterpreterState_GetEvalFrameFunc");
  }

 private:
  using Getter = void* (*)(PyInterpreterState*);

  // Gives the earlier callback.
  static PyObject* set_callback(PyObject* callback) {
    static PyObject* const name = PyUnicode_InternFromString("torch._C._dynamo.eval_frame");
    PyObject* const module = PyDict_GetItem(PyImport_GetModuleDict(), name);
    PyObject* const earlier =
        module ? PyObject_CallMethod(module, "set_eval_frame", "(O)", callback) : nullptr;
    if (!earlier) ignore_error();
    return earlier;
  }

  __attribute__((cold, noinline)) void pause() { callback_ = set_callback(Py_None); }

  __attribute__((cold, noinline)) void resume() {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Ref ours(set_callback(Ref(callback_)));
    PyErr_Restore(type, error, traceback);
  }

  static inline PyInterpreterState* interpreter_;
  static inline Getter evaluator_of_;
  static inline void* default_evaluator_;
  PyObject* callback_ = nullptr;
};

}  // namespace opsmith
