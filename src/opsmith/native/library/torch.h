// Registers a library's operators with PyTorch, through its stable C ABI.
//
// The library links nothing of PyTorch's. It looks its functions up when it is loaded, and in a
// process without PyTorch it is only the C library.
#pragma once
#include <dlfcn.h>

#include "signatures.h"

namespace opsmith::torch {

using Word = uint64_t;  // one value on the dispatcher's stack
using Handle = void*;

// `arguments` has a letter for each of the schema's: T a tensor, L a list of them, f a float, n a
// Scalar, which travels as a float, i an int, b a bool, s a string, d a dtype, I and F lists of
// ints and floats, and x one that is always None. A ? comes before one that is optional.
// `results` has, for each result, the argument that it is written to, or -1.
struct Entry {
  const char *schema, *name;
  int index;  // into `kOperators`
  const char* arguments;
  int inputs;
  const i8* results;
  int result_count;
  bool returns_arguments;
  bool has_meta;  // the others get fake kernels from torch_rules.py
};

#define OPS_TORCH_FUNCTIONS(X)                                                                    \
  X(aoti_torch_library_init_fragment, const char*, const char*, uint32_t, Handle*)                \
  X(aoti_torch_library_init_impl, const char*, const char*, const char*, uint32_t, Handle*)       \
  X(aoti_torch_library_def, Handle, const char*)                                                  \
  X(torch_library_impl, Handle, const char*, void (*)(Word*, uint64_t, uint64_t), uint64_t)       \
  X(aoti_torch_check, bool, const char*, const char*, uint32_t, const char*)                      \
  X(aoti_torch_get_data_ptr, Handle, void**)                                                      \
  X(aoti_torch_get_dim, Handle, int64_t*)                                                         \
  X(aoti_torch_get_sizes, Handle, int64_t**)                                                      \
  X(aoti_torch_get_strides, Handle, int64_t**)                                                    \
  X(aoti_torch_get_dtype, Handle, int32_t*)                                                       \
  X(aoti_torch_empty_strided, int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, \
    Handle*)                                                                                      \
  X(aoti_torch_new_tensor_handle, Handle, Handle*)                                                \
  X(aoti_torch_delete_tensor_object, Handle)                                                      \
  X(aoti_torch_device_type_meta, void)                                                            \
  X(torch_list_size, Handle, size_t*)                                                             \
  X(torch_list_get_item, Handle, size_t, Word*)                                                   \
  X(torch_delete_list, Handle)                                                                    \
  X(torch_string_c_str, Handle, const char**)                                                     \
  X(torch_delete_string, Handle)                                                                  \
  X(torch_get_num_threads, uint32_t*)                                                             \
  X(torch_parallel_for, int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*)
#define OPS_DECLARE(name, ...) static int32_t (*name)(__VA_ARGS__);
OPS_TORCH_FUNCTIONS(OPS_DECLARE)
static void (*release)(void*);  // `operator delete`, which frees an optional's box

constexpr uint64_t kVersion = 2ull << 56 | 11ull << 48;  // of the ABI that this follows: 2.11
// PyTorch's number for each of `kDTypes`.
constexpr int32_t kScalarTypes[] = {11, 1, 2, 3, 4, 0, 27, 28, 29, 5, 15, 6, 7, 9, 10};

inline DLDataType data_type(int32_t number) {
  for (int i = 0; i < kDTypeCount; i++)
    if (kScalarTypes[i] == number) return kDTypes[i].dlpack();
  return {};
}

inline void in_parallel(void*, void (*task)(void*, int), void* argument, int count) {
  struct Job {
    void (*task)(void*, int);
    void* argument;
  } job{task, argument};
  auto run = [](int64_t begin, int64_t end, void* job) {
    for (; begin < end; begin++) ((Job*)job)->task(((Job*)job)->argument, begin);
  };
  torch_parallel_for(0, count, 1, run, &job);
}

// The callee owns what is on the stack. This holds all of it, and frees it at the end.
class Boxed {
 public:
  ~Boxed() {
    for (int i = 0; i < tensor_count_; i++) aoti_torch_delete_tensor_object(handles_[i]);
    for (int i = 0; i < string_count_; i++) torch_delete_string(strings_[i]);
  }

  // Returns what went wrong, or null.
  const char* run(const Entry& entry, const API(operator) & op, Word* stack, bool is_meta) {
    is_meta_ = is_meta;
    int count = 0;
    for (const char* form = entry.arguments; *form; form++, count++) {
      Word word = stack[count];
      bool optional = *form == '?', absent = optional && !word;
      if (optional && word) {
        word = *(Word*)word;
        release((void*)stack[count]);
      }
      form += optional;
      arguments_[count] = absent ? Argument{UPPER(NONE)} : read(*form, word, count);
    }
    if (full_) return "a list is too long";
    if (is_symbolic_) return "built from a bare name or by jit, its sizes cannot be dynamic";
    uint32_t threads = 1;
    torch_get_num_threads(&threads);
    API(context) context{nullptr, 0, (int)threads, in_parallel};
    API(shape) shapes[kMaxArrays];
    if (op.infer(&context, arguments_, entry.inputs, shapes, nullptr)) return API(last_error)();
    int places[kMaxArrays];
    for (int i = 0; i < entry.result_count; i++) {
      if ((places[i] = entry.results[i]) >= 0) continue;
      Handle made = allocate(shapes[i], is_meta);
      if (!made) return "cannot allocate a result";
      arguments_[places[i] = count++] = {UPPER(TENSOR), tensor(made)};
    }
    if (!is_meta && op.call(&context, arguments_, count)) return API(last_error)();
    for (int i = 0, top = 0; i < entry.result_count; i++)
      if (entry.results[i] < 0 || entry.returns_arguments)
        aoti_torch_new_tensor_handle(
            handles_[(const DLTensor*)arguments_[places[i]].pointer - tensors_],
            (Handle*)&stack[top++]);
    return nullptr;
  }

 private:
  static Handle allocate(const API(shape) & shape, bool is_meta) {
    int64_t strides[UPPER(MAX_RANK)], dense = 1;
    for (int d = shape.ndim - 1; d >= 0; dense *= max<int64_t>(shape.shape[d--], 1))
      strides[d] = dense;
    Handle made = nullptr;
    aoti_torch_empty_strided(shape.ndim, shape.shape, strides,
                             kScalarTypes[dtype_index(shape.dtype)],
                             is_meta ? aoti_torch_device_type_meta() : 0, -1, &made);
    return made;
  }

  const DLTensor* tensor(Handle handle) {
    if (tensor_count_ == kMaxItems) {
      full_ = true;
      aoti_torch_delete_tensor_object(handle);
      return nullptr;
    }
    DLTensor& described = tensors_[tensor_count_] = {nullptr, {kDLCPU, 0}};
    handles_[tensor_count_++] = handle;
    int64_t rank = 0;
    int32_t dtype = -1;
    if (!is_meta_) aoti_torch_get_data_ptr(handle, &described.data);
    aoti_torch_get_dim(handle, &rank);
    is_symbolic_ |= aoti_torch_get_sizes(handle, &described.shape);
    aoti_torch_get_strides(handle, &described.strides);
    aoti_torch_get_dtype(handle, &dtype);
    described.ndim = rank;
    described.dtype = data_type(dtype);
    return &described;
  }

  Argument list(char form, Handle handle) {
    size_t length = 0;
    torch_list_size(handle, &length);
    Word* items = words_ + word_count_;
    for (size_t i = 0; i < length; i++) {
      Word item = 0;
      torch_list_get_item(handle, i, &item);
      if (form == 'L') item = (Word)tensor((Handle)item);
      if (!(full_ |= word_count_ == kMaxWords)) words_[word_count_++] = item;
    }
    torch_delete_list(handle);
    return {form == 'L'   ? UPPER(TENSORS)
            : form == 'I' ? UPPER(INTS)
                          : UPPER(FLOATS),
            items, (i64)length};
  }

  Argument read(char form, Word word, int index) {
    const char* text = "";
    f64 real;
    memcpy(&real, &word, sizeof real);
    switch (form) {
      case 'T':
        return {UPPER(TENSOR), tensor((Handle)word)};
      case 'f':
        return {UPPER(FLOAT), nullptr, 0, real};
      case 'n':
        return {UPPER(NUMBER), nullptr, 0, real};
      case 'i':
        return {UPPER(INT), nullptr, (i64)word};
      case 'b':
        return {UPPER(INT), nullptr, (u8)word != 0};
      case 'd':
        return {UPPER(DTYPE), &(dtypes_[index] = data_type((int32_t)word))};
      case 's':
        torch_string_c_str(strings_[string_count_++] = (Handle)word, &text);
        return {UPPER(STRING), text};
      case 'x':
        return {UPPER(NONE)};
      default:
        return list(form, (Handle)word);
    }
  }

  static constexpr int kMaxWords = 256;
  Argument arguments_[2 * kMaxArrays];
  DLTensor tensors_[kMaxItems];
  Handle handles_[kMaxItems], strings_[kMaxArrays];
  DLDataType dtypes_[kMaxArrays];
  Word words_[kMaxWords];
  int tensor_count_ = 0, string_count_ = 0, word_count_ = 0;
  bool full_ = false, is_symbolic_ = false, is_meta_;
};

// The check throws PyTorch's exception through here, so nothing may be left to free by then.
template <const Entry& E, bool IsMeta> void boxed(Word* stack, uint64_t, uint64_t) {
  const char* problem = Boxed().run(E, *API(operator_at)(E.index), stack, IsMeta);
  if (problem) aoti_torch_check(false, E.name, "", 0, problem);
}

template <const Entry& E> void define(const char* space) {
  Handle definitions, kernels;
  if (aoti_torch_library_init_fragment(space, "", 0, &definitions) ||
      aoti_torch_library_def(definitions, E.schema))
    return;
  if (!aoti_torch_library_init_impl(space, "CPU", "", 0, &kernels))
    torch_library_impl(kernels, E.name, boxed<E, false>, kVersion);
  if (E.has_meta && !aoti_torch_library_init_impl(space, "Meta", "", 0, &kernels))
    torch_library_impl(kernels, E.name, boxed<E, true>, kVersion);
}

// If this process has Python, its main thread runs the script as soon as the loader has returned.
inline void run_in_python(const char* script) {
  const auto is_running = (int (*)())dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  const auto later = (int (*)(int (*)(void*), const void*))dlsym(RTLD_DEFAULT, "Py_AddPendingCall");
  static const auto run = (int (*)(void*, void*))dlsym(RTLD_DEFAULT, "PyRun_SimpleStringFlags");
  if (is_running && later && run && is_running())
    later([](void* text) { return run(text, nullptr), 0; }, script);
}

inline bool find_functions() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  bool found = library && (release = (void (*)(void*))dlsym(library, "_ZdlPv"));
#define OPS_FIND(name, ...) found = found && (name = (decltype(name))dlsym(library, #name));
  OPS_TORCH_FUNCTIONS(OPS_FIND)
  if (library && !found)
    fputs("these operators need PyTorch 2.11 or later, and are not registered\n", stderr);
  return found;
}

}  // namespace opsmith::torch
