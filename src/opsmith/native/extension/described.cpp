// Reads and allocates the arrays on a GPU that Python describes, as `Memory` tuples.
#include "core.h"

namespace opsmith {
namespace {

PyObject* memory_type;

}  // namespace

PyObject* set_memory_type(PyObject*, PyObject* type) {
  memory_type = Py_NewRef(type);
  Py_RETURN_NONE;
}

bool is_described(PyObject* object) { return (PyObject*)Py_TYPE(object) == memory_type; }

bool read_described(PyObject* object, Argument& argument, Call& call) {
  PyObject *sizes = PyTuple_GetItem(object, 2), *steps = PyTuple_GetItem(object, 3);
  const int code = PyLong_AsLong(PyTuple_GetItem(object, 1)), rank = PyTuple_Size(sizes);
  char* data = (char*)PyLong_AsVoidPtr(PyTuple_GetItem(object, 0));
  if (PyErr_Occurred() || call.family != kDescribed || rank > kMaxRank) return ignore_error();
  i64 *shape = call.take(rank), *strides = call.take(rank);
  if (PyArray_IntpFromSequence(sizes, (npy_intp*)shape, rank) < 0 ||
      PyArray_IntpFromSequence(steps, (npy_intp*)strides, rank) < 0)
    return ignore_error();
  (Array&)argument = {data, rank, kDTypes[code & kDTypeBits].bits / 8, shape, strides};
  argument.code = code | (rank ? kArray : kZeroDim) | kOnGpu;
  argument.object = object;
  return true;
}

PyObject* new_described(Call& call, int dtype, int rank, const npy_intp* shape,
                        const npy_intp* strides, Argument& argument) {
  PyObject* sizes = PyArray_IntTupleFromIntp(rank, shape);
  PyObject* steps = strides ? PyArray_IntTupleFromIntp(rank, strides) : Py_NewRef(Py_None);
  Ref memory(PyObject_CallMethod(call.describer, "empty", "iNN", dtype, sizes, steps));
  return memory && read_described(memory, argument, call) ? memory.release() : nullptr;
}

}  // namespace opsmith
