// The base class of every engine. It reads a call's arguments, finds the code that was
// compiled for their types, and runs it. Whatever it does not take goes to the Python subclass:
//
//   specialise(codes, statics, shapes, orders, promotion, device, may_decline)   compiles code
//   call_slowly(args, kwargs, in_place)   takes lists, subclasses, NumPy's keywords, and errors
//
// An engine that users call has versions, one for each state of what its body captures. The first
// whose guards hold takes the call, with the captured arrays as further tensors. A version holds a
// procedure, or else a kernel or a program for each kind of call.
#include <algorithm>
#include <cstring>
#include <vector>

#include "core.h"
#include "unwatched.h"

namespace opsmith {

bool Target::read(PyObject* compiled) {
  Ref address(PyObject_GetAttrString(compiled, "address"));
  Ref codes(address ? PyObject_GetAttrString(compiled, "output_codes") : nullptr);
  Ref order(codes ? PyObject_GetAttrString(compiled, "in_c_order") : nullptr);
  Ref keeps(order ? PyObject_GetAttrString(compiled, "keeps_inputs") : nullptr);
  if (!keeps) return false;
  in_c_order = order == Py_True;
  keeps_inputs = keeps == Py_True;
  entry = PyLong_AsVoidPtr(address);
  outputs = PyBytes_Size(codes);
  if (PyErr_Occurred()) return false;
  output_dtypes = (const u8*)PyBytes_AsString(codes);
  owner = compiled;
  return true;
}

namespace {

// Equal static values that are not the same object each take an entry, so old ones must go.
constexpr size_t kMaxEntries = 64;

const Objects kNothing{};

struct Entry {
  std::vector<u8> key;
  std::vector<Ref> statics;
  Ref owner;
  Target target;
};

struct Keyword {
  Ref name, fallback;  // no fallback if the keyword is required
  bool is_static;
};

struct State {
  int tensors = -1;
  int by_shape = false;  // its targets are programs, which are each for certain ranks and sizes
  std::vector<Keyword> keywords;
  std::vector<int> mutated;
  std::vector<Entry> entries;
  // These are borrowed from the engine's attributes, where the garbage collector sees them.
  PyObject* guards = nullptr;
  PyObject* makers = nullptr;      // a dict: what makes a tuple of results, by their number
  PyObject* versions = nullptr;    // a list of dispatchers, or None
  PyObject* unfinished = nullptr;  // the class of errors whose message only Python can make
  std::shared_ptr<const ProcedureVersion> procedure;
};

struct Dispatcher {
  PyObject_HEAD State state;
};

State& state_of(PyObject* self) { return ((Dispatcher*)self)->state; }

PyObject* out_name() {
  static PyObject* name = PyUnicode_InternFromString("out");
  return name;
}

bool is_foreign_dtype(PyObject* value) {
  if (PyLong_CheckExact(value)) return false;
  Ref name(PyType_GetName(Py_TYPE(value)));
  return name ? PyUnicode_CompareWithASCIIString(name, "dtype") == 0 : ignore_error();
}

bool specialises(PyObject* value) {
  return PyBool_Check(value) || value == Py_None || PyUnicode_Check(value) ||
         (PyTuple_Check(value) && !is_described(value)) || PyType_Check(value) ||
         PyArray_DescrCheck(value) || PyArray_IsScalar(value, Bool) || is_foreign_dtype(value);
}

Argument as_static(PyObject* value) { return {{}, kStatic, value, {}}; }

// Whether every input that has dimensions is. One that has none travels as a number.
bool is_on_gpu(const Call& call) {
  return std::all_of(call.arguments, call.arguments + call.inputs,
                     [](const Argument& input) { return !input.rank || input.code & kOnGpu; });
}

bool is_of_family(PyObject* object, const Call& call) {
  return call.family == kNumPy   ? PyArray_CheckExact(object)
         : call.family == kTorch ? is_torch(object)
                                 : is_described(object);
}

bool read_output(PyObject* object, Call& call) {
  if (call.inputs + call.outputs == kMaxArguments) return false;
  const bool on_gpu = call.device >= 0;
  Argument& output = call.arguments[call.inputs + call.outputs++];
  if (!is_of_family(object, call) || !read_operand(object, output, call)) return false;
  if (on_gpu != bool(output.code & kOnGpu)) return false;
  output.code &= kDTypeBits;
  return call.family != kNumPy || PyArray_ISWRITEABLE((PyArrayObject*)object);
}

bool read_outputs(PyObject* out, Call& call) {
  if (!out || out == Py_None) return true;
  if (!PyTuple_CheckExact(out)) return read_output(out, call);
  for (Py_ssize_t i = 0; i < PyTuple_Size(out); i++)
    if (!read_output(PyTuple_GetItem(out, i), call)) return false;
  return call.outputs > 0;
}

// `captured` has the last tensors.
bool read_call(const State& state, PyObject* args, const Objects& captured, PyObject* kwargs,
               Variant variant, Call& call) {
  const Py_ssize_t given = Py_SIZE(args);
  if (given + (Py_ssize_t)captured.size() != state.tensors) return false;
  call.inputs = call.outputs = 0;
  bool only_numbers = true;
  for (; call.inputs < state.tensors; call.inputs++) {
    PyObject* tensor =
        call.inputs < given ? PyTuple_GetItem(args, call.inputs) : captured[call.inputs - given];
    if (tensor == Py_None && state.by_shape) call.arguments[call.inputs] = as_static(tensor);
    else if (!read_operand(tensor, call.arguments[call.inputs], call)) return false;
    only_numbers &= !PyArray_CheckExact(tensor) && call.family == kNumPy;
  }
  // Inside another operator's body, these are its constants; only Python knows if one is running.
  if (only_numbers && !kwargs) return false;

  Py_ssize_t unread = kwargs ? PyDict_Size(kwargs) : 0;
  for (const Keyword& keyword : state.keywords) {
    PyObject* value = unread ? PyDict_GetItem(kwargs, keyword.name) : nullptr;
    if (value) unread--;
    else if (!(value = keyword.fallback)) return false;
    Argument& argument = call.arguments[call.inputs++];
    if (keyword.is_static || (!PyFloat_CheckExact(value) && specialises(value))) {
      argument = as_static(value);
    } else if (!read_operand(value, argument, call) || argument.rank != 0) {
      return false;
    } else if (is_torch(value)) {  // on a GPU it stands for its number, which nobody waits for
      if (!(argument.code & kOnGpu)) return false;
      if (argument.code & kDTypeBits) argument.code |= kNumber;
    }
  }

  // NumPy's arrays and scalars do not mix in.
  for (int k = 0; call.family == kTorch && k < call.inputs; k++) {
    PyObject* object = call.arguments[k].object;
    if (call.arguments[k].code != kStatic && !(call.arguments[k].code & kNumber) &&
        !is_torch(object))
      return false;
  }

  PyObject* out = unread ? PyDict_GetItem(kwargs, out_name()) : nullptr;
  if (unread != (out != nullptr) || (call.device >= 0 && !is_on_gpu(call))) return false;
  if (variant == kDefault && state.mutated.empty()) return read_outputs(out, call);
  if (out) return false;
  if (variant == kInPlace)
    return state.mutated.empty() && read_output(call.arguments[0].object, call);
  for (int index : state.mutated)
    if (!read_output(call.arguments[index].object, call)) return false;
  return true;
}

bool matches(const Entry& entry, const Call& call, const u8* key, size_t length) {
  if (entry.key.size() != length) return false;
  // A wide load, as in memcmp, would wait for the stores of these bytes.
  for (size_t k = 0; k < length; k++)
    if (entry.key[k] != key[k]) return false;
  for (size_t k = 0, next = 0; next < entry.statics.size(); k++)
    if (key[k] == kStatic && entry.statics[next++] != call.arguments[k].object) return false;
  return true;
}

// Null, with no error, if the engine declines. The key's bytes from `orders` on are those of
// `write_order`.
const Entry* add_entry(PyObject* self, Call& call, const u8* key, size_t orders, size_t length) {
  copy_sizes(call);
  Entry entry{{key, key + length}, {}, {}, {}};
  Ref statics(PyList_New(0)), shapes(PyList_New(0));
  if (!statics || !shapes) return nullptr;
  for (int k = 0; k < call.inputs; k++) {
    const Argument& argument = call.arguments[k];
    bool is_static = argument.code == kStatic;
    Ref item(is_static ? Py_NewRef(argument.object)
                       : PyArray_IntTupleFromIntp(argument.rank, (const npy_intp*)argument.shape));
    if (!item || PyList_Append(is_static ? statics : shapes, item)) return nullptr;
    if (is_static) entry.statics.push_back(std::move(item));
  }
  Py_ssize_t codes = call.inputs + call.outputs;
  Ref given(call.family == kTorch ? torch_circumstances(call) : nullptr);
  PyObject *promotion = Py_None, *device = call.describer ? call.describer : Py_None;
  if (call.family == kTorch && !(given && PyArg_ParseTuple(given, "OO", &promotion, &device)))
    return nullptr;
  entry.owner =
      Ref(PyObject_CallMethod(self, "specialise", "y#OOy#OOO", key, codes, (PyObject*)statics,
                              (PyObject*)shapes, key + orders, Py_ssize_t(length - orders),
                              promotion, device, call.may_decline ? Py_True : Py_False));
  if (!entry.owner || entry.owner == Py_None || !entry.target.read(entry.owner)) return nullptr;
  std::vector<Entry>& entries = state_of(self).entries;
  if (entries.size() == kMaxEntries) entries.erase(entries.begin());
  return &entries.emplace_back(std::move(entry));
}

bool writes_an_input(const Call& call) {
  for (int k = 0; k < call.inputs; k++)
    for (int out = call.inputs; out < call.inputs + call.outputs; out++)
      if (call.arguments[k].data == call.arguments[out].data) return true;
  return false;
}

// With `only_some`, the caller may give just the first outputs.
PyObject* dispatch(PyObject* self, PyObject* args, const Objects& captured, PyObject* kwargs,
                   Variant variant, Call& call, bool only_some) {
  State& state = state_of(self);
  if (!read_call(state, args, captured, kwargs, variant, call)) Py_RETURN_NOTIMPLEMENTED;
  const bool by_shape = state.by_shape || call.device >= 0;
  if (!by_shape) mark_columns(call);
  u8 key[8 * kMaxArguments];
  size_t length = 0;
  for (int k = 0; k < call.inputs + call.outputs; k++) key[length++] = call.arguments[k].code;
  for (int k = 0; k < state.tensors && by_shape; k++) key[length++] = call.arguments[k].rank;
  key[length++] = call.family;
  key[length++] = call.device;
  if (call.family == kTorch) length += write_ambient(call, key + length);
  if (call.family == kDescribed) {
    std::memcpy(key + length, &call.describer, sizeof call.describer);
    length += sizeof call.describer;
  }
  const size_t orders = length;
  for (int k = 0; k < call.inputs + call.outputs && by_shape; k++)
    if (call.arguments[k].rank > 1 && length + 2 + kMaxRank <= sizeof key)
      length += write_order(call.arguments[k], k, key + length);

  bool mutates = variant == kDefault && !state.mutated.empty();
  Target target;
  Ref results(Py_NewRef(Py_Ellipsis));
  for (size_t i = 0, known = state.entries.size(); i <= known && results == Py_Ellipsis; i++) {
    if (i < known && !matches(state.entries[i], call, key, length)) continue;
    const Entry* entry = i < known ? &state.entries[i] : add_entry(self, call, key, orders, length);
    if (!entry) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_NotImplemented);
    if (i == known && has_moved(call)) Py_RETURN_NOTIMPLEMENTED;
    // Another thread may drop the entry while the kernel runs.
    target = entry->target;
    Ref owner(Py_NewRef(target.owner));
    const bool may_lack = mutates || only_some || !call.outputs;
    if (may_lack ? call.outputs > target.outputs : call.outputs != target.outputs)
      Py_RETURN_NOTIMPLEMENTED;
    if (target.keeps_inputs && writes_an_input(call)) Py_RETURN_NOTIMPLEMENTED;
    const auto run = call.device >= 0 ? run_on_cuda : by_shape ? run_on_cpu : run_elementwise;
    results = Ref(run(target, call));
  }
  if (results == Py_Ellipsis)
    return PyErr_Format(PyExc_SystemError, "a program refused the shapes that it was made for");
  if (!mutates || !results || results == Py_NotImplemented) return results.release();

  // An operator that updates its arguments returns only its further results.
  int further = target.outputs - call.outputs;
  if (further == 0) Py_RETURN_NONE;
  return further == 1 ? PySequence_GetItem(results, call.outputs)
                      : PyTuple_GetSlice(results, call.outputs, target.outputs);
}

PyObject* packed(PyObject* makers, Ref result) {
  Ref items(PyTuple_CheckExact(result) ? Py_NewRef(result) : PyTuple_Pack(1, (PyObject*)result));
  if (!items) return nullptr;
  PyObject* const make = PyDict_GetItem(makers, Ref(PyLong_FromSsize_t(Py_SIZE(items))));
  return make ? PyObject_CallFunctionObjArgs(make, (PyObject*)items, nullptr) : result.release();
}

// Not inlined, so that a slow call does not keep this one's arguments on the stack.
__attribute__((noinline)) PyObject* try_quickly(PyObject* self, PyObject* args, PyObject* kwargs,
                                                Variant variant) {
  const State& state = state_of(self);
  PyObject* const versions = state.versions;
  if (!versions || versions == Py_None) {
    Call call;
    return dispatch(self, args, kNothing, kwargs, variant, call, false);
  }
  for (Py_ssize_t k = 0; k < Py_SIZE(versions); k++) {
    Ref version(Py_NewRef(PyList_GetItem(versions, k)));
    const State& own = state_of(version);
    Ref joined;
    if (own.procedure &&
        !(variant == kDefault && (joined = arguments_for(*own.procedure, args, kwargs))))
      continue;
    Objects captured;
    const int holds = check_guards(own.guards, joined ? +joined : args, captured);
    if (holds < 0) return nullptr;
    if (!holds) continue;
    Call call;
    call.may_decline = true;
    if (own.procedure) {
      Ref result(run_version(*own.procedure, captured, call));
      if (result != Py_NotImplemented) return result.release();
      continue;
    }
    PyObject* result = dispatch(version, args, captured, kwargs, variant, call, false);
    const bool is_plain_call = variant == kDefault && state.mutated.empty();
    if (result && result != Py_NotImplemented && PyDict_Size(own.makers) && is_plain_call)
      return packed(own.makers, Ref(result));
    if (result || !PyErr_ExceptionMatches(state.unfinished)) return result;
    PyErr_Clear();
    break;
  }
  Py_RETURN_NOTIMPLEMENTED;
}

PyObject* recorder;  // is told of each call that succeeds, while it is set

PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
  return call_variant(self, args, kwargs, kDefault);
}
PyObject* inplace(PyObject* self, PyObject* args, PyObject* kwargs) {
  return call_variant(self, args, kwargs, kInPlace);
}

// try_call(args, kwargs, only_some, place, may_decline). `place` is None, or has what describes a
// GPU's arrays, the GPU's index, and a stream. Returns NotImplemented for a call that it does not
// take.
PyObject* try_call(PyObject* self, PyObject* given) {
  PyObject *args, *kwargs, *place = Py_None;
  int only_some = false, may_decline = false;
  if (!PyArg_ParseTuple(given, "O!O!|pOp", &PyTuple_Type, &args, &PyDict_Type, &kwargs, &only_some,
                        &place, &may_decline))
    return nullptr;
  const Unwatched unwatched;
  Call call;
  call.may_decline = may_decline;
  if (place != Py_None) {
    unsigned long long stream;
    if (!PyArg_ParseTuple(place, "OiK", &call.describer, &call.device, &stream)) return nullptr;
    call.stream = (void*)stream;
    call.family = kDescribed;
  }
  return dispatch(self, args, kNothing, kwargs, kDefault, call, only_some);
}

PyObject* configure(PyObject* self, PyObject* args) {
  State state;
  PyObject *keywords, *defaults, *statics, *mutated;
  if (!PyArg_ParseTuple(args, "iO!O!OO!pO!O!OO", &state.tensors, &PyTuple_Type, &keywords,
                        &PyDict_Type, &defaults, &statics, &PyTuple_Type, &mutated, &state.by_shape,
                        guards_type, &state.guards, &PyDict_Type, &state.makers, &state.versions,
                        &state.unfinished))
    return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_Size(keywords); i++) {
    PyObject* name = PyTuple_GetItem(keywords, i);
    state.keywords.push_back({Ref(Py_NewRef(name)), Ref(Py_XNewRef(PyDict_GetItem(defaults, name))),
                              PySequence_Contains(statics, name) == 1});
  }
  for (Py_ssize_t i = 0; i < PyTuple_Size(mutated); i++)
    state.mutated.push_back(PyLong_AsLong(PyTuple_GetItem(mutated, i)));
  if (PyErr_Occurred()) return nullptr;
  state_of(self) = std::move(state);
  Py_RETURN_NONE;
}

PyObject* configure_procedure(PyObject* self, PyObject* parts) {
  State& state = state_of(self);
  return (state.procedure = read_procedure(parts, state.guards)) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = PyType_GenericAlloc(type, 0);
  if (self) new (&state_of(self)) State();
  return self;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  state_of(self).~State();
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {
    {"inplace", (PyCFunction)(void*)inplace, METH_VARARGS | METH_KEYWORDS, nullptr},
    {"try_call", try_call, METH_VARARGS, nullptr},
    {"configure", configure, METH_VARARGS, nullptr},
    {"configure_procedure", configure_procedure, METH_VARARGS, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, (void*)create},
    {Py_tp_dealloc, (void*)destroy},
    {Py_tp_call, (void*)call},
    {Py_tp_methods, methods},
    {},
};

}  // namespace

PyObject* call_variant(PyObject* self, PyObject* args, PyObject* kwargs, Variant variant) {
  const Unwatched unwatched;
  Ref result(try_quickly(self, args, kwargs, variant));
  PyObject* in_place = variant == kInPlace ? Py_True : Py_False;
  auto keywords = [&] { return kwargs ? PyDict_Copy(kwargs) : PyDict_New(); };
  if (result == Py_NotImplemented)
    result = Ref(PyObject_CallMethod(self, "call_slowly", "ONO", args, keywords(), in_place));
  if (!recorder || !result) return result.release();
  Ref told(
      PyObject_CallFunction(Ref(Py_NewRef(recorder)), "OONO", self, args, keywords(), in_place));
  return told ? result.release() : nullptr;
}

PyObject* set_recorder(PyObject*, PyObject* function) {
  Ref old(std::exchange(recorder, function == Py_None ? nullptr : Py_NewRef(function)));
  Py_RETURN_NONE;
}

PyType_Spec dispatcher_spec{"opsmith._core.Dispatcher", sizeof(Dispatcher), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

}  // namespace opsmith
