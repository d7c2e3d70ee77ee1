// Checks what a trace assumed of the objects that its body read, and fetches those that are
// operands. frontend/capture/guards.py builds the entries, and says what each step and test means.
#include <cstring>

#include "core.h"

namespace opsmith {

PyObject *guards_type, *absent;

namespace {

enum Step { kSelf, kAttribute, kItem, kDescriptor, kApply };
enum Test { kAny, kIs, kType, kEquals, kContent, kAlias, kNoAlias, kOperand };
constexpr int kFromRoot = -1, kFromArguments = -2;

struct Entry {
  int parent, step, test;
  PyObject *root, *key, *value;  // borrowed from `Guards::owned`
  int other = 0;                 // the entry that an alias is compared with
  bool is_kept = false;          // a later entry needs what this one fetched
  Py_ssize_t position = -1;      // of the key in a root that is a dict
};

struct Guards {
  PyObject_HEAD PyObject* owned;
  std::vector<Entry> entries;
};

// Going to a key's last position is quicker than a lookup, and a module's names seldom move.
PyObject* dict_item(Entry& entry, PyObject* dict) {
  PyObject *key, *value;
  if (Py_ssize_t at = entry.position; at >= 0) {
    if (PyDict_Next(dict, &at, &key, &value) && key == entry.key) return value;
    entry.position = -1;
  }
  value = PyDict_GetItemWithError(dict, entry.key);
  return value || PyErr_Occurred() ? value : absent;
}

PyObject* item(PyObject* from, PyObject* key) {
  if (PyDict_Check(from)) return Py_XNewRef(PyDict_GetItemWithError(from, key));
  if (PyTuple_Check(from)) return Py_XNewRef(PyTuple_GetItem(from, PyLong_AsSsize_t(key)));
  if (PyList_Check(from)) return Py_XNewRef(PyList_GetItem(from, PyLong_AsSsize_t(key)));
  return PySequence_Contains(from, key) == 1 ? PyObject_GetItem(from, key) : nullptr;
}

// A new reference. What cannot be read is `absent`, and only an interrupt gives null.
PyObject* fetch(int step, PyObject* from, PyObject* key) {
  PyObject* found =
      from == absent       ? nullptr
      : step == kSelf      ? Py_NewRef(from)
      : step == kAttribute ? PyObject_GetAttr(from, key)
      : step == kItem      ? item(from, key)
      : step == kApply
          ? PyObject_CallFunctionObjArgs(key, from, nullptr)
          : ((descrgetfunc)PyType_GetSlot(Py_TYPE(key), Py_tp_descr_get))(key, from, nullptr);
  if (found || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) return found;
  PyErr_Clear();
  return Py_NewRef(absent);
}

bool same_bits(f64 a, f64 b) { return !std::memcmp(&a, &b, sizeof a); }

bool has_content(PyObject* thing, PyObject* wanted) {
  if (!PyArray_CheckExact(thing)) return false;
  auto *now = (PyArrayObject*)thing, *then = (PyArrayObject*)wanted;
  if (!PyArray_SAMESHAPE(now, then)) return false;
  if (PyArray_DESCR(now) != PyArray_DESCR(then) &&
      !PyArray_EquivTypes(PyArray_DESCR(now), PyArray_DESCR(then)))
    return false;
  Ref dense(PyArray_FromArray(now, nullptr, NPY_ARRAY_C_CONTIGUOUS));
  if (!dense) return ignore_error();
  return !std::memcmp(PyArray_DATA((PyArrayObject*)(PyObject*)dense), PyArray_DATA(then),
                      PyArray_NBYTES(then));
}

// Types and bits count: 1 is not 1.0, 0.0 is not -0.0, and a NaN equals itself.
bool equals(PyObject* a, PyObject* b) {
  if (a == b || Py_TYPE(a) != Py_TYPE(b)) return a == b;
  if (PyFloat_Check(a)) return same_bits(PyFloat_AsDouble(a), PyFloat_AsDouble(b));
  if (PyComplex_Check(a))
    return same_bits(PyComplex_RealAsDouble(a), PyComplex_RealAsDouble(b)) &&
           same_bits(PyComplex_ImagAsDouble(a), PyComplex_ImagAsDouble(b));
  if (PyArray_IsScalar(a, Inexact)) {
    Ref first(PyArray_FromScalar(a, nullptr)), second(PyArray_FromScalar(b, nullptr));
    return first && second ? has_content(first, second) : ignore_error();
  }
  if (const bool is_list = PyList_CheckExact(a); is_list || PyTuple_CheckExact(a)) {
    const auto at = is_list ? PyList_GetItem : PyTuple_GetItem;
    for (Py_ssize_t k = 0; Py_SIZE(a) == Py_SIZE(b) && k < Py_SIZE(a); k++)
      if (at(a, k) != at(b, k) && !equals(Ref(Py_NewRef(at(a, k))), at(b, k))) return false;
    return Py_SIZE(a) == Py_SIZE(b);
  }
  const int same = PyObject_RichCompareBool(a, b, Py_EQ);
  return same < 0 ? ignore_error() : same;
}

// What the entries have fetched, while they are checked.
class Fetched {
 public:
  explicit Fetched(size_t count) : many_(count > kFew ? new PyObject*[count] : nullptr) {}
  ~Fetched() {
    for (size_t k = 0; k < count_; k++) Py_XDECREF((*this)[k]);
  }
  PyObject*& operator[](size_t k) { return many_ ? many_[k] : few_[k]; }
  void set(size_t index, PyObject* owned) {
    while (count_ <= index) (*this)[count_++] = nullptr;
    (*this)[index] = owned;
  }

 private:
  static constexpr size_t kFew = 64;
  PyObject* few_[kFew];
  std::unique_ptr<PyObject*[]> many_;
  size_t count_ = 0;
};

// add(parent, root, step, key, test, value) gives the entry's index.
PyObject* add(PyObject* self, PyObject* args) {
  Guards& guards = *(Guards*)self;
  Entry entry;
  if (!PyArg_ParseTuple(args, "iOiOiO", &entry.parent, &entry.root, &entry.step, &entry.key,
                        &entry.test, &entry.value) ||
      PyList_Append(guards.owned, args))
    return nullptr;
  if (entry.parent >= 0) guards.entries[entry.parent].is_kept = true;
  if (entry.test == kAlias || entry.test == kNoAlias)
    guards.entries[entry.other = PyLong_AsLong(entry.value)].is_kept = true;
  if (entry.parent == kFromRoot && entry.step == kItem && PyDict_Check(entry.root)) {
    PyObject* key;
    for (Py_ssize_t at = 0; entry.position < 0 && PyDict_Next(entry.root, &at, &key, nullptr);)
      if (key == entry.key) entry.position = at - 1;
  }
  guards.entries.push_back(entry);
  return PyLong_FromSize_t(guards.entries.size() - 1);
}

// check(arguments) gives a list of the operands, or None if a guard fails.
PyObject* check(PyObject* self, PyObject* arguments) {
  Ref operands;
  const int holds = check_guards(self, arguments, operands);
  if (holds <= 0) return holds ? nullptr : Py_NewRef(Py_None);
  return operands ? operands.release() : PyList_New(0);
}

// fetch(step, thing, key)
PyObject* fetch_one(PyObject*, PyObject* args) {
  int step;
  PyObject *from, *key;
  return PyArg_ParseTuple(args, "iOO", &step, &from, &key) ? fetch(step, from, key) : nullptr;
}

PyObject* compare(PyObject*, PyObject* args) {
  PyObject *a, *b;
  return PyArg_ParseTuple(args, "OO", &a, &b) ? PyBool_FromLong(equals(a, b)) : nullptr;
}

PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
  Ref self(PyType_GenericAlloc(type, 0));
  if (!self) return nullptr;
  Guards& guards = *(Guards*)(PyObject*)self;
  new (&guards.entries) std::vector<Entry>();
  return (guards.owned = PyList_New(0)) ? self.release() : nullptr;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(((Guards*)self)->owned);
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_XDECREF(((Guards*)self)->owned);
  ((Guards*)self)->entries.~vector();
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {
    {"add", add, METH_VARARGS, nullptr},
    {"check", check, METH_O, nullptr},
    {"fetch", fetch_one, METH_VARARGS | METH_STATIC, nullptr},
    {"equals", compare, METH_VARARGS | METH_STATIC, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, (void*)create},
    {Py_tp_dealloc, (void*)destroy},
    {Py_tp_traverse, (void*)traverse},
    {Py_tp_methods, methods},
    {},
};

}  // namespace

int check_guards(PyObject* self, PyObject* arguments, Ref& operands) {
  std::vector<Entry>& entries = ((Guards*)self)->entries;
  const size_t count = entries.size();
  Fetched fetched(count);
  for (size_t k = 0; k < count; k++) {
    PyObject* found = nullptr;
    if (Entry& own = entries[k]; own.parent == kFromRoot && own.step == kItem &&
                                 (own.position >= 0 || PyDict_CheckExact(own.root))) {
      if (!(found = dict_item(own, own.root))) return -1;
      if (found == entries[k].value && entries[k].test != kType && !entries[k].is_kept &&
          entries[k].test <= kEquals)
        continue;  // most guards end here: a global is the object that it was
      Py_INCREF(found);
    }
    // A copy, since another thread may add entries while a step runs Python.
    const Entry entry = entries[k];
    PyObject* from = entry.parent >= 0           ? fetched[entry.parent]
                     : entry.parent == kFromRoot ? entry.root
                                                 : arguments;
    if (!found && !(from && (found = fetch(entry.step, from, entry.key)))) return from ? -1 : 0;
    fetched.set(k, found);
    bool holds = true;
    switch (entry.test) {
      case kIs:
        holds = found == entry.value;
        break;
      case kType:
        holds = (PyObject*)Py_TYPE(found) == entry.value;
        break;
      case kEquals:
        holds = equals(found, entry.value);
        break;
      case kContent:
        holds = has_content(found, entry.value);
        break;
      case kAlias:
        holds = found == fetched[entry.other];
        break;
      case kNoAlias:
        holds = found != fetched[entry.other];
        break;
      case kOperand:
        if (!operands) operands = Ref(PyList_New(0));
        if (!operands || PyList_Append(operands, found)) return -1;
        holds = entry.value == Py_None || (PyObject*)Py_TYPE(found) == entry.value;
    }
    if (!holds) return 0;
  }
  return 1;
}

PyType_Spec guards_spec{"opsmith._core.Guards", sizeof(Guards), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace opsmith
