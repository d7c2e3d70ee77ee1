// The base class of the operators that users hold. Calling one calls its dispatcher, with no Python
// between, and shows none of the dispatcher's members.
#include "core.h"

namespace opsmith {

PyObject *dispatcher_type, *handle_type;

namespace {

struct Handle {
  PyObject_HEAD PyObject* dispatcher;
};

PyObject*& slot(PyObject* self) { return ((Handle*)self)->dispatcher; }

// A new reference.
PyObject* held_by(PyObject* self) {
  return slot(self) ? Py_NewRef(slot(self))
                    : PyErr_Format(PyExc_TypeError, "the operator has no definition");
}

int initialise(PyObject* self, PyObject* args, PyObject*) {
  PyObject* dispatcher;
  if (!PyArg_ParseTuple(args, "O!", dispatcher_type, &dispatcher)) return -1;
  Ref old(std::exchange(slot(self), Py_NewRef(dispatcher)));
  return 0;
}

template <Variant variant> PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
  Ref dispatcher(held_by(self));
  return dispatcher ? call_variant(dispatcher, args, kwargs, variant) : nullptr;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(slot(self));
  return 0;
}

int clear(PyObject* self) {
  Ref old(std::exchange(slot(self), nullptr));
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  clear(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyMethodDef methods[] = {
    {"inplace", (PyCFunction)(void*)call<kInPlace>, METH_VARARGS | METH_KEYWORDS,
     "Writes the result over the first argument, and returns it."},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_init, (void*)initialise},
    {Py_tp_call, (void*)call<kDefault>},
    {Py_tp_traverse, (void*)traverse},
    {Py_tp_clear, (void*)clear},
    {Py_tp_dealloc, (void*)destroy},
    {Py_tp_methods, methods},
    {},
};

}  // namespace

PyObject* dispatcher_of(PyObject*, PyObject* handle) {
  if (PyObject_TypeCheck(handle, (PyTypeObject*)handle_type)) return held_by(handle);
  return PyErr_Format(PyExc_TypeError, "expected an operator");
}

PyType_Spec handle_spec{"opsmith._core.Handle", sizeof(Handle), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace opsmith
