// Calls an operator of a built library through its generic C entry.
#include "core.h"

#include <deque>

#include "api.h"

namespace opsmith {
namespace {

using Value = PREFIX_argument;
using Shape = PREFIX_shape;
constexpr int kBuiltRank = UPPER_MAX_RANK;

// What the arguments point to.
class Values {
 public:
  std::vector<Value> all;

  bool add(PyObject* object) {
    Value value{UPPER_NONE};
    if (PyLong_Check(object)) value = {UPPER_INT, nullptr, PyLong_AsLongLong(object)};
    else if (PyFloat_Check(object)) value = {UPPER_FLOAT, nullptr, 0, PyFloat_AsDouble(object)};
    else if (PyUnicode_Check(object))
      value = {UPPER_STRING, PyUnicode_AsUTF8AndSize(object, nullptr)};
    else if (PyArray_DescrCheck(object))
      value = {UPPER_DTYPE,
               &(tensors_.emplace_back().tensor.dtype = dlpack_dtype((PyArray_Descr*)object))};
    else if (PyList_Check(object) || PyTuple_Check(object)) value = list(object);
    else value = {UPPER_TENSOR, tensor(object)};
    all.push_back(value);
    return !PyErr_Occurred();
  }

 private:
  struct Held {
    DLTensor tensor;
    int64_t shape[kBuiltRank], strides[kBuiltRank];  // another thread may free the array's own
  };

  const DLTensor* tensor(PyObject* object) {
    Argument array;
    if (object == Py_None) return nullptr;
    if (!read_array(object, array) || array.rank > kBuiltRank) {
      PyErr_SetString(PyExc_TypeError,
                      "expected an array of a supported dtype, with at most 32 dimensions");
      return nullptr;
    }
    Held& held = tensors_.emplace_back();
    for (int d = 0; d < array.rank; d++) {
      held.shape[d] = array.shape[d];
      held.strides[d] = array.strides[d] / array.size;
    }
    held.tensor = {
        array.data, {kDLCPU, 0},  array.rank, dlpack_dtype(PyArray_DESCR((PyArrayObject*)object)),
        held.shape, held.strides, 0};
    return &held.tensor;
  }

  // A list holds tensors, and a tuple numbers.
  Value list(PyObject* object) {
    union Word {
      const void* pointer;
      i64 integer;
      f64 real;
    };
    const Py_ssize_t count = PySequence_Size(object);
    PREFIX_kind kind = PyList_Check(object) ? UPPER_TENSORS : UPPER_INTS;
    for (Py_ssize_t i = 0; i < count && kind == UPPER_INTS; i++)
      kind = PyLong_Check(PyTuple_GetItem(object, i)) ? UPPER_INTS : UPPER_FLOATS;
    Word* words = (Word*)words_.emplace_back(count + 1).data();
    for (Py_ssize_t i = 0; i < count; i++) {
      if (kind == UPPER_TENSORS) words[i].pointer = tensor(PyList_GetItem(object, i));
      else if (kind == UPPER_INTS) words[i].integer = PyLong_AsLongLong(PyTuple_GetItem(object, i));
      else words[i].real = PyFloat_AsDouble(PyTuple_GetItem(object, i));
    }
    return {kind, words, count};
  }

  std::deque<Held> tensors_;
  std::deque<std::vector<i64>> words_;
};

}  // namespace

// call_built(address, values, infers). Returns the status, or what `infer` gave: a list of
// (shape, dtype code).
PyObject* call_built(PyObject*, PyObject* args) {
  unsigned long long address;
  PyObject* given;
  int infers;
  if (!PyArg_ParseTuple(args, "KO!p", &address, &PyList_Type, &given, &infers)) return nullptr;
  Values values;
  for (Py_ssize_t i = 0; i < PyList_Size(given); i++)
    if (!values.add(PyList_GetItem(given, i))) return nullptr;
  PREFIX_context context{nullptr, 0, own_host.threads};
  if (!infers) {
    int status;
    {
      Unlocked unlocked(1e9);
      status = ((decltype(PREFIX_operator::call))address)(&context, values.all.data(),
                                                          values.all.size());
    }
    return PyErr_Occurred() ? nullptr : PyLong_FromLong(status);  // a signal's handler may raise
  }
  Shape shapes[kMaxArguments + 1];
  for (Shape& shape : shapes) shape.ndim = -1;
  if (int status = ((decltype(PREFIX_operator::infer))address)(&context, values.all.data(),
                                                               values.all.size(), shapes, nullptr))
    return PyLong_FromLong(status);
  Ref found(PyList_New(0));
  for (const Shape* shape = shapes; found && shape->ndim >= 0; shape++) {
    Ref item(Py_BuildValue("Ni",
                           PyArray_IntTupleFromIntp(shape->ndim, (const npy_intp*)shape->shape),
                           dtype_index(shape->dtype)));
    if (!item || PyList_Append(found, item)) return nullptr;
  }
  return found.release();
}

}  // namespace opsmith
