// What a built library holds for each operator, and how a call's arguments are matched with it.
#pragma once
#include "arrays.h"
#include "report.h"

namespace opsmith {

using Argument = API(argument);

constexpr int kMaxArrays = max(kMaxOperands, OPSMITH_ARRAYS), kMaxItems = 2 * kMaxArrays;

// One argument of a signature. A list of tensors is its length, and then each of them.
struct Expected {
  enum Kind : u8 { kTensor, kNumber, kFixed, kAnyOf };
  Kind kind;
  u8 dtype;
  i8 rank;
  i16 input, output;  // its place among the kernel's inputs and among its outputs, or -1
  u16 fixed;          // an index into `kFixedValues`, or a bit for each kind that is accepted
};

struct Arrangement;
struct ProcedureInfo;

struct Signature {
  const Expected* expected;
  u16 items, input_items, inputs, outputs;
  const u8* output_dtypes;
  const CodeWord* code;      // of a program; null for one elementwise kernel
  const void* const* table;  // its kernels and constants, for each instruction set in turn
  int table_size;
  const char* const* errors;  // for each status, from 1
  const Arrangement* form;    // null unless it takes any rank, axes and integers
#if OPSMITH_PROCEDURES
  const ProcedureInfo* procedure;  // for a `jit` function, whose code is the last of the table
#endif
};

struct Export {
  const char* name;
  const char* parameters;  // their names, each ended by a zero
  const char* built;       // its signatures, in words
  const Signature* signatures;
  int signature_count, arguments, input_arguments;
  bool has_state;  // as its first argument
};

extern const Argument kFixedValues[];

// On a 32-bit processor each of these is a long run of instructions.
__attribute__((noinline)) inline bool product_overflows(i64 a, i64 b, i64* product) {
  return __builtin_mul_overflow(a, b, product);
}

inline bool is_whole(f64 x) { return x > -0x1p63 && x < 0x1p63 && x == (f64)(i64)x; }

inline bool equals(const Argument& given, const Argument& fixed) {
  switch (fixed.kind) {
    case UPPER(INT):
      return given.kind == UPPER(NUMBER)
                 ? given.real == (f64)fixed.integer
                 : given.kind == fixed.kind && given.integer == fixed.integer;
    case UPPER(FLOAT):
      return (given.kind == fixed.kind || given.kind == UPPER(NUMBER)) &&
             !__builtin_memcmp(&given.real, &fixed.real, sizeof(f64));
    case UPPER(STRING):
      return given.kind == fixed.kind &&
             !__builtin_strcmp((const char*)given.pointer, (const char*)fixed.pointer);
    case UPPER(DTYPE):
      return given.kind == fixed.kind &&
             dtype_index(*(const DLDataType*)given.pointer) == fixed.integer;
    case UPPER(TENSORS):
      return given.kind == fixed.kind && given.integer == fixed.integer;
    case UPPER(INTS):
    case UPPER(FLOATS):
      return given.kind == fixed.kind && given.integer == fixed.integer &&
             (!fixed.integer || !__builtin_memcmp(given.pointer, fixed.pointer, 8 * fixed.integer));
    default:
      return given.kind == fixed.kind;
  }
}

// A call's arguments, checked and flattened.
class Items {
 public:
  template <class Backend>
  Status read(const Export& op, const Argument* arguments, size_t count, bool with_data,
              Backend& backend) {
    const size_t wanted = with_data ? op.arguments : op.input_arguments;
    if (count != wanted || !arguments)
      return Message(UPPER(BAD_ARGUMENT), op.name)
          .add("takes %zu arguments, not %zu", wanted, arguments ? count : 0);
    const char* name = op.parameters;
    for (size_t k = 0; k < count; k++, name += __builtin_strlen(name) + 1) {
      const char* problem = add(arguments[k], name, with_data, backend);
      for (i64 i = 0; !problem && arguments[k].kind == UPPER(TENSORS) && i < arguments[k].integer;
           i++)
        problem = add({UPPER(TENSOR), ((const DLTensor* const*)arguments[k].pointer)[i], 0, 0},
                      name, with_data, backend);
      if (problem) return Message(UPPER(BAD_ARGUMENT), op.name).add("%s %s", name, problem);
    }
    return UPPER(OK);
  }

  // How many of the first items fit.
  int matching(const Signature& signature) const {
    int k = 0;
    while (k < count && k < signature.items && fits(items_[k], signature.expected[k])) k++;
    return k;
  }

  // Puts the inputs and then the outputs in the kernel's order.
  void arrange(const Signature& signature, Array* arrays) {
    for (int k = 0; k < count; k++) {
      const Expected& expected = signature.expected[k];
      Item& item = items_[k];
      if (OPSMITH_NUMBERS && expected.kind == Expected::kNumber &&
          item.given.kind != UPPER(TENSOR)) {
        bool integer = item.given.kind == UPPER(INT);
        if (expected.dtype == kInt64)
          item.number.integer = integer ? item.given.integer : (i64)item.given.real;
        else item.number.parts[0] = integer ? (f64)item.given.integer : item.given.real;
        item.number.parts[1] = 0;
        item.array = {(char*)&item.number, 0, kDTypes[expected.dtype].bits / 8, nullptr, nullptr};
      }
      if (expected.input >= 0) arrays[expected.input] = item.array;
      if (expected.output >= 0) arrays[signature.inputs + expected.output] = item.array;
    }
  }

  const Argument& given(int k) const { return items_[k].given; }
  bool is_missing(int k) const { return items_[k].given.kind == UPPER(NONE); }
  const char* name(int k) const { return items_[k].name; }

  // Items from `first` to before `end`, but only a few of many.
  [[gnu::cold, gnu::noinline]] Message& describe(Message& message, int first = 0,
                                                 int end = kMaxItems) const {
    for (int k = first; k < min(count, end); k++) {
      if (k - first == kMostDescribed) return message.add(", ...");
      const auto& [given, name, dtype, array, _] = items_[k];
      message.add(k > first ? ", %s=" : "%s=", name);
      switch (given.kind) {
        case UPPER(NONE):
          message.add("None");
          break;
        case UPPER(TENSOR):
          message.add("%s", dtype_name(dtype)).shape(array.rank, array.shape);
          break;
        case UPPER(INT):
          message.add("%lld", (long long)given.integer);
          break;
        case UPPER(STRING):
          message.add("'%.40s'", (const char*)given.pointer);
          break;
        case UPPER(DTYPE):
          message.add("%s", dtype_name(dtype_index(*(const DLDataType*)given.pointer)));
          break;
        case UPPER(INTS):
          message.shape(min<i64>(given.integer, 32), (const i64*)given.pointer);
          break;
        case UPPER(TENSORS):
        case UPPER(FLOATS):
          message.add("(%lld items)", (long long)given.integer);
          break;
        default:
          message.add("%g", given.real);
      }
    }
    return message;
  }

  int count = 0;
  bool lacks_data = false;

 private:
  struct Item {
    Argument given;
    const char* name;
    int dtype;
    Array array;
    union {
      i64 integer;
      f64 parts[2];
    } number;
  };

  static bool fits(const Item& item, const Expected& expected) {
    const Argument& given = item.given;
    if (OPSMITH_FIXED && expected.kind == Expected::kFixed)
      return equals(given, kFixedValues[expected.fixed]);
    if (OPSMITH_FORMS && expected.kind == Expected::kAnyOf) return expected.fixed >> given.kind & 1;
    if (given.kind == UPPER(TENSOR)) {
      int rank = item.array.rank;
      return item.dtype == expected.dtype &&
             (expected.rank == kAnyRank ||
              (expected.rank == kHasDims ? rank > 0 : rank == expected.rank));
    }
    if (!OPSMITH_NUMBERS || expected.kind != Expected::kNumber) return false;
    if (expected.dtype == kInt64)
      return given.kind == UPPER(INT) || (given.kind == UPPER(NUMBER) && is_whole(given.real));
    return given.kind == UPPER(FLOAT) || given.kind == UPPER(NUMBER) || given.kind == UPPER(INT);
  }

  // Returns what is wrong with it, or null.
  template <class Backend>
  const char* add(const Argument& given, const char* name, bool with_data, Backend& backend) {
    if (count == kMaxItems) return "has too many tensors";
    Item& item = items_[count++];
    item.given = given;
    item.name = name;
    if ((unsigned)given.kind > UPPER(FLOATS)) return "is of no known kind";
    static constexpr i64 kStep = sizeof(f64);
    if (given.kind == UPPER(FLOATS))
      item.array = {(char*)given.pointer, 1, kStep, (const i64*)&item.given.integer, &kStep};
    if (given.kind >= UPPER(TENSORS))
      return given.integer < 0 || (given.integer && !given.pointer) ? "is a null or negative list"
                                                                    : nullptr;
    bool points =
        given.kind == UPPER(TENSOR) || given.kind == UPPER(STRING) || given.kind == UPPER(DTYPE);
    if (points && !given.pointer) item.given.kind = UPPER(NONE);
    if (item.given.kind != UPPER(TENSOR)) return nullptr;

    const DLTensor& tensor = *(const DLTensor*)given.pointer;
    if (const char* problem = backend.admit(tensor, with_data)) return problem;
    if (tensor.ndim < 0 || tensor.ndim > min(kMaxRank, UPPER(MAX_RANK)) ||
        tensor.ndim > kMaxStrides - stride_count_)
      return OPSMITH_BARE ? "has a rank that is negative or too high"
                          : "has a rank that is negative or over 32";
    if (tensor.ndim && !tensor.shape) return "has a null shape";
    item.dtype = dtype_index(tensor.dtype);
    i64 *strides = strides_ + stride_count_, size = tensor.dtype.bits / 8, dense = size, span = 0,
        reach;
    stride_count_ += tensor.ndim;
    for (int d = tensor.ndim - 1; d >= 0; d--) {
      if (tensor.shape[d] < 0) return "has a negative size";
      strides[d] = tensor.shape[d] > 1 ? dense : 0;
      bool overflows = tensor.strides && tensor.shape[d] > 1 &&
                       product_overflows(tensor.strides[d], size, &strides[d]);
      overflows |= product_overflows(dense, max<i64>(tensor.shape[d], 1), &dense) ||
                   product_overflows(strides[d], tensor.shape[d], &reach);
      if (overflows || reach < -kMaxBytes || reach > kMaxBytes ||
          (span += max(reach, -reach)) > kMaxBytes)
        return "is too large";
    }
    item.array = {tensor.data ? (char*)tensor.data + tensor.byte_offset : (char*)strides_,
                  tensor.ndim, (int)size, (const i64*)tensor.shape, strides};
    lacks_data |= !tensor.data && !item.array.is_empty();
    return with_data && lacks_data ? "has null data" : nullptr;
  }

  static constexpr int kMaxStrides = 8 * kMaxItems, kMostDescribed = OPSMITH_WEIGHTS ? 8 : 32;
  static constexpr i64 kMaxBytes = i64(1) << (OPSMITH_BARE ? 30 : 60);
  Item items_[kMaxItems];
  i64 strides_[kMaxStrides];
  int stride_count_ = 0;
};

}  // namespace opsmith
