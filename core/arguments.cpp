// Reads Python objects as kernel operands.
#include <cstring>

#include "core.h"

namespace opsmith {

PyArray_Descr* descriptors[kDTypes];

namespace {

// Several type numbers may share a dtype, as long and long long do.
u8 builtin_codes[NPY_NTYPES_LEGACY];

int dtype_code(PyArray_Descr* descr) {
  if (!PyArray_ISNBO(descr->byteorder)) return kAbsent;
  if (descr->type_num >= 0 && descr->type_num < NPY_NTYPES_LEGACY) return builtin_codes[descr->type_num];
  for (int code = 0; code < kDTypes; code++)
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
  PyErr_Clear();
  return false;
}

bool read_numpy_scalar(PyObject* object, Argument& argument) {
  PyArray_Descr* descr = PyArray_DescrFromScalar(object);
  if (!descr) return PyErr_Clear(), false;
  Ref owned((PyObject*)descr);
  int code = dtype_code(descr);
  if (code == kAbsent) return false;
  argument.code = kZeroDim | code;
  argument.size = PyDataType_ELSIZE(descr);
  return PyArray_Pack(descr, argument.number, object) == 0 || (PyErr_Clear(), false);
}

}  // namespace

constexpr DLDataType kDLPack[kDTypes] = {
    {6, 8, 1},  {0, 8, 1},  {0, 16, 1}, {0, 32, 1}, {0, 64, 1}, {1, 8, 1},  {1, 16, 1},  {1, 32, 1},
    {1, 64, 1}, {2, 16, 1}, {4, 16, 1}, {2, 32, 1}, {2, 64, 1}, {5, 64, 1}, {5, 128, 1},
};

int dtype_code(DLDataType dtype) {
  for (int code = 0; code < kDTypes; code++)
    if (!std::memcmp(&dtype, kDLPack + code, sizeof dtype)) return code;
  return kAbsent;
}

DLDataType dlpack_dtype(PyArray_Descr* descr) { return dtype_code(descr) == kAbsent ? DLDataType{} : kDLPack[dtype_code(descr)]; }

PyObject* set_dtypes(PyObject*, PyObject* dtypes) {
  std::memset(builtin_codes, kAbsent, sizeof builtin_codes);
  for (int code = 0; code < kDTypes; code++) {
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

bool read_operand(PyObject* object, Argument& argument) {
  if (PyArray_CheckExact(object)) {
    const bool fine = read_array(object, argument);
    if (!argument.rank) argument.code |= kColumn;
    return fine;
  }
  argument.rank = 0;
  argument.data = argument.number;
  argument.object = object;
  if (PyFloat_CheckExact(object)) return hold(argument, kNumber | kFloat64, PyFloat_AsDouble(object));
  if (PyLong_CheckExact(object)) return read_integer(object, argument);
  if (PyBool_Check(object)) return hold(argument, kNumber | kBool | (object == Py_True) * kColumn, object == Py_True);
  if (PyComplex_CheckExact(object)) {
    struct { f64 real, imag; } value{PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object)};
    return hold(argument, kNumber | kComplex128, value);
  }
  return PyArray_IsScalar(object, Generic) && read_numpy_scalar(object, argument);
}

}  // namespace opsmith
