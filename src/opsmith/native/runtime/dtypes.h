// DLPack's dtypes, in the order of `ALL` in ir/dtypes.py, and its devices.
#pragma once
#include <stdint.h>

#include "dlpack_types.h"

namespace opsmith {

struct DTypeRow {
  char name[11];
  uint8_t code, bits;

  DLDataType dlpack() const { return {code, bits, 1}; }
};

constexpr DTypeRow kDTypes[] = {
    {"bool", kDLBool, 8},      {"int8", kDLInt, 8},           {"int16", kDLInt, 16},
    {"int32", kDLInt, 32},     {"int64", kDLInt, 64},         {"uint8", kDLUInt, 8},
    {"uint16", kDLUInt, 16},   {"uint32", kDLUInt, 32},       {"uint64", kDLUInt, 64},
    {"float16", kDLFloat, 16}, {"bfloat16", kDLBfloat, 16},   {"float32", kDLFloat, 32},
    {"float64", kDLFloat, 64}, {"complex64", kDLComplex, 64}, {"complex128", kDLComplex, 128},
};
constexpr int kBool = 0, kInt64 = 4, kUInt8 = 5, kUInt64 = 8, kFloat64 = 12, kComplex64 = 13;
constexpr int kComplex128 = 14, kDTypeCount = 15;

// kDTypeCount for one that no kernel takes.
inline int dtype_index(DLDataType dtype) {
  for (int index = 0; index < kDTypeCount && dtype.lanes == 1; index++)
    if (kDTypes[index].code == dtype.code && kDTypes[index].bits == dtype.bits) return index;
  return kDTypeCount;
}

// The enumeration need not have every value that a caller may store.
inline int device_type(const DLTensor& tensor) {
  int type;
  __builtin_memcpy(&type, &tensor.device.device_type, sizeof type);
  return type;
}

}  // namespace opsmith
