// Reads Python objects as kernel operands.
#include <cstring>

#include "core.h"

namespace opsmith {

PyArray_Descr* descriptors[kDTypeCount];

namespace {

// Several type numbers may share a dtype, as long and long long do.
u8 builtin_codes[NPY_NTYPES_LEGACY];

int dtype_code(PyArray_Descr* descr) {
  if (!PyArray_ISNBO(descr->byteorder)) return kAbsent;
  if (descr->type_num >= 0 && descr->type_num < NPY_NTYPES_LEGACY)
    return builtin_codes[descr->type_num];
  for (int code = 0; code < kDTypeCount; code++)
    if (descr->typeobj == descriptors[code]->typeobj) return code;
  return kAbsent;
}

template <class T> bool hold(Argument& argument, int code, T value) {
  std::memcpy(argument.number, &value, sizeof value);
  argument.code = code;
  argument.size = sizeof value;
  return true;
}

bool read_integer(PyObject* object, Argument& argument) {
  int overflow;
  long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (!overflow) return hold(argument, kNumber | kInt64, value);
  unsigned long long large = PyLong_AsUnsignedLongLong(object);
  if (!PyErr_Occurred()) return hold(argument, kNumber | kUInt64, large);
  return ignore_error();
}

bool read_numpy_scalar(PyObject* object, Argument& argument) {
  PyArray_Descr* descr = PyArray_DescrFromScalar(object);
  if (!descr) return ignore_error();
  Ref owned((PyObject*)descr);
  int code = dtype_code(descr);
  if (code == kAbsent) return false;
  argument.code = kZeroDim | code;
  argument.size = PyDataType_ELSIZE(descr);
  return PyArray_Pack(descr, argument.number, object) == 0 || ignore_error();
}

}  // namespace

DLDataType dlpack_dtype(PyArray_Descr* descr) {
  return dtype_code(descr) == kAbsent ? DLDataType{} : kDTypes[dtype_code(descr)].dlpack();
}

PyObject* set_dtypes(PyObject*, PyObject* dtypes) {
  std::memset(builtin_codes, kAbsent, sizeof builtin_codes);
  for (int code = 0; code < kDTypeCount; code++) {
    descriptors[code] = (PyArray_Descr*)PySequence_GetItem(dtypes, code);
    if (!descriptors[code]) return nullptr;
    if (descriptors[code]->type_num >= NPY_NTYPES_LEGACY) continue;
    for (int number = 0; number < NPY_NTYPES_LEGACY; number++)
      if (PyArray_EquivTypenums(number, descriptors[code]->type_num)) builtin_codes[number] = code;
  }
  Py_RETURN_NONE;
}

bool read_array(PyObject* object, Argument& argument) {
  if (!PyArray_CheckExact(object)) return false;
  auto* array = (PyArrayObject*)object;
  argument.code = dtype_code(PyArray_DESCR(array));
  argument.rank = PyArray_NDIM(array);
  argument.data = PyArray_BYTES(array);
  argument.size = PyArray_ITEMSIZE(array);
  argument.shape = (const i64*)PyArray_DIMS(array);
  argument.strides = (const i64*)PyArray_STRIDES(array);
  argument.object = object;
  if (argument.code == kAbsent) return false;
  if (argument.rank == 0) argument.code |= kZeroDim;
  return true;
}

bool read_operand(PyObject* object, Argument& argument, Call& call) {
  if (PyArray_CheckExact(object)) {
    const bool fine = read_array(object, argument);
    if (!argument.rank) argument.code |= kColumn;
    return fine;
  }
  if (is_torch(object)) return read_torch(object, argument, call);
  if (is_described(object)) return read_described(object, argument, call);
  argument.rank = 0;
  argument.data = argument.number;
  argument.object = object;
  if (PyFloat_CheckExact(object))
    return hold(argument, kNumber | kFloat64, PyFloat_AsDouble(object));
  if (PyLong_CheckExact(object)) return read_integer(object, argument);
  if (PyBool_Check(object))
    return hold(argument, kNumber | kBool | (object == Py_True) * kColumn, object == Py_True);
  if (PyComplex_CheckExact(object)) {
    struct {
      f64 real, imag;
    } value{PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object)};
    return hold(argument, kNumber | kComplex128, value);
  }
  return PyArray_IsScalar(object, Generic) && read_numpy_scalar(object, argument);
}

// NumPy frees them when an array's `shape` or `dtype` is set. Other families' are copies already.
void copy_sizes(Call& call) {
  if (call.family != kNumPy) return;
  for (Argument *x = call.arguments, *end = x + call.inputs + call.outputs; x < end; x++) {
    const int rank = x->rank;
    i64* own = call.take(2 * rank);
    for (int d = 0; d < rank; d++) {
      own[d] = x->shape[d];
      own[rank + d] = x->strides[d];
    }
    x->shape = own;
    x->strides = own + rank;
  }
}

// Whether an argument has other memory than when it was read, as after `tensor.data = other`.
bool has_moved(const Call& call) {
  for (int k = 0; k < call.inputs + call.outputs; k++) {
    const Argument& x = call.arguments[k];
    if (x.code == kStatic) continue;
    if (PyArray_CheckExact(x.object) && PyArray_BYTES((PyArrayObject*)x.object) != x.data)
      return true;
    if (is_torch(x.object) && torch_data(x.object) != x.data) return true;
  }
  return false;
}

}  // namespace opsmith
