// Checks what a trace assumed of the objects that its body read, and fetches those that are
// operands. frontend/capture/guards.py builds the entries, and says what each step and test means.
#include <cstring>

#include "core.h"
#include "probes.h"

namespace opsmith {

PyObject *guards_type, *absent;

namespace {

using namespace guard_words;

struct Entry {
  int parent, step, test;
  PyObject *root, *key, *value;  // borrowed from `Guards::owned`
  int other = 0;                 // the entry that an alias is compared with

  bool is_pair() const { return test == kAlias || test == kNoAlias; }
  bool is_argument() const { return parent == kFromArguments && step == kItem && test == kOperand; }
};

struct Operand {
  Probes::Slot slot;  // or null for an argument
  Py_ssize_t index;
  PyObject* wanted;  // its class
};

struct Checks {
  std::vector<Entry> entries;
  // After a whole check has passed, the probes stand for most entries.
  Probes probes;
  std::vector<int> others;
  std::vector<Operand> operands;  // if the probes leave no other entry
  bool is_probed = false;
  int round = 0;     // of probing
  int failures = 0;  // of the probes, where the guards held
};

struct Guards {
  PyObject_HEAD PyObject* owned;
  Checks checks;
};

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

// add(parent, root, step, key, test, value) gives the entry's index.
PyObject* add(PyObject* self, PyObject* args) {
  Guards& guards = *(Guards*)self;
  Entry entry;
  if (!PyArg_ParseTuple(args, "iOiOiO", &entry.parent, &entry.root, &entry.step, &entry.key,
                        &entry.test, &entry.value) ||
      PyList_Append(guards.owned, args))
    return nullptr;
  if (entry.is_pair()) entry.other = PyLong_AsLong(entry.value);
  guards.checks.is_probed = false;
  guards.checks.entries.push_back(entry);
  return PyLong_FromSize_t(guards.checks.entries.size() - 1);
}

// check(arguments) gives a list of the operands, or None if a guard fails.
PyObject* check(PyObject* self, PyObject* arguments) {
  Objects operands;
  const int holds = check_guards(self, arguments, operands);
  if (holds <= 0) return holds ? nullptr : Py_NewRef(Py_None);
  PyObject* list = PyList_New(operands.size());
  for (size_t k = 0; list && k < operands.size(); k++)
    PyList_SetItem(list, k, Py_NewRef(operands[k]));
  return list;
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
  new (&guards.checks) Checks();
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
  ((Guards*)self)->checks.~Checks();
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

bool is_of_class(PyObject* operand, PyObject* wanted) {
  return wanted == Py_None || (PyObject*)Py_TYPE(operand) == wanted;
}

// Whether an entry's test, which `found` has passed, holds while it is the same object of the same
// class. Nothing need keep it alive.
bool is_settled(const Entry& entry, PyObject* found) {
  if (entry.test == kType) return is_of_class(found, entry.value);
  return entry.test == kAny || entry.is_pair() || (entry.test != kOperand && found == entry.value);
}

// Expects each path from a root to lead through the objects that a whole check has just fetched.
void probe(Checks& checks, const Objects& fetched) {
  const std::vector<Entry>& entries = checks.entries;
  const int count = entries.size();
  Probes& probes = checks.probes;
  probes = {}, checks.others = {}, checks.operands = {}, checks.is_probed = true, checks.round++;
  std::vector<bool> is_pinned(count);
  std::vector<Probes::Slot> slots(count);
  bool only_operands = true;
  for (int k = 0; k < count; k++) {
    const Entry& entry = entries[k];
    PyObject* const found = fetched[k] == absent ? nullptr : fetched[k];
    PyObject* const from = entry.parent >= 0 ? fetched[entry.parent] : entry.root;
    const bool is_known = entry.parent >= 0 ? is_pinned[entry.parent] : entry.parent == kFromRoot;
    const bool settles =
        is_settled(entry, fetched[k]) && (!entry.is_pair() || is_pinned[entry.other]);
    if (is_known && (settles || entry.test == kOperand)) {
      slots[k] = entry.step == kItem         ? probes.item(from, entry.key, found)
                 : entry.step == kDescriptor ? Probes::field(from, entry.key, found)
                 : entry.step == kAttribute  ? Probes::attribute(from, entry.key, found)
                                             : nullptr;
      is_pinned[k] = settles && (slots[k] || entry.step == kSelf);
    }
    if (is_pinned[k] && slots[k]) probes.add(slots[k]);
    if (is_pinned[k] && found && found != entry.value) probes.add(&found->ob_type);
    only_operands &= is_pinned[k] || slots[k] || entry.is_argument();
  }
  // An entry that is left needs what it starts from.
  for (int k = count - 1; k >= 0 && !only_operands; k--) {
    if (is_pinned[k]) continue;
    if (entries[k].parent >= 0) is_pinned[entries[k].parent] = false;
    if (entries[k].is_pair()) is_pinned[entries[k].other] = false;
  }
  for (int k = 0; k < count; k++)
    if (is_pinned[k]) continue;
    else if (only_operands)
      checks.operands.push_back(
          {slots[k], slots[k] ? 0 : PyLong_AsSsize_t(entries[k].key), entries[k].value});
    else checks.others.push_back(k);
}

__attribute__((noinline)) int run(Checks& checks, bool is_whole, PyObject* arguments,
                                  Objects& operands) {
  std::vector<Entry>& entries = checks.entries;
  const size_t count = entries.size();
  Objects fetched;
  // While a step runs Python, another thread may add entries, or probe them again.
  const int round = checks.round;
  for (size_t next = 0; next < (is_whole ? count : checks.others.size()); next++) {
    const size_t k = is_whole ? next : checks.others[next];
    const Entry entry = entries[k];
    PyObject* from = entry.parent >= 0           ? fetched[entry.parent]
                     : entry.parent == kFromRoot ? entry.root
                                                 : arguments;
    if (!from) return 0;
    PyObject* found = fetch(entry.step, from, entry.key);
    if (!found) return -1;
    fetched.put(k, found);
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
        operands.push(Py_NewRef(found));
        holds = is_of_class(found, entry.value);
    }
    if (!holds) return 0;
    if (!is_whole && checks.round != round)
      return operands.clear(), run(checks, true, arguments, operands);
  }
  // Probing searches the dicts, so it is done more rarely each time.
  if (is_whole && count == entries.size() &&
      (!checks.is_probed || __builtin_popcount(++checks.failures) == 1))
    probe(checks, fetched);
  return 1;
}

}  // namespace

int check_guards(PyObject* self, PyObject* arguments, Objects& operands) {
  Checks& checks = ((Guards*)self)->checks;
  if (!checks.is_probed || !checks.probes.hold()) return run(checks, true, arguments, operands);
  if (!checks.others.empty()) return run(checks, false, arguments, operands);
  for (const auto& [slot, index, wanted] : checks.operands) {
    if (!slot && !(PyTuple_CheckExact(arguments) && index < Py_SIZE(arguments)))
      return operands.clear(), run(checks, true, arguments, operands);
    PyObject* const operand = !slot ? PyTuple_GetItem(arguments, index) : *slot ? *slot : absent;
    if (!is_of_class(operand, wanted)) return 0;
    operands.push(Py_NewRef(operand));
  }
  return 1;
}

PyType_Spec guards_spec{"opsmith._core.Guards", sizeof(Guards), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace opsmith
