// A true numpy.ufunc whose loops are compiled on first use. It asks a Python object:
//
//   promote(ufunc, dtypes, signature)   picks the loop's DTypes, and calls add_loop
//   loop(descriptors)                   returns (compiled, the keywords' values as 0-d arrays)
//   identity(descriptor)                the result of an empty reduction, or None
#include "core.h"
#include "map.h"
#include "pool.h"

namespace opsmith {
namespace {

PyObject* resolver(PyObject* ufunc) { return ((PyUFuncObject*)ufunc)->obj; }

template <class T> Ref as_tuple(T* const* items, int count) {
  Ref tuple(PyTuple_New(count));
  for (int i = 0; tuple && i < count; i++)
    PyTuple_SetItem(tuple, i, Py_NewRef(items[i] ? (PyObject*)items[i] : Py_None));
  return tuple;
}

int promote(PyObject* ufunc, PyArray_DTypeMeta* const dtypes[],
            PyArray_DTypeMeta* const signature[], PyArray_DTypeMeta* chosen[]) {
  int count = ((PyUFuncObject*)ufunc)->nargs;
  Ref answer(PyObject_CallMethod(resolver(ufunc), "promote", "ONN", ufunc,
                                 as_tuple(dtypes, count).release(),
                                 as_tuple(signature, count).release()));
  if (!answer) return -1;
  for (int i = 0; i < count; i++) {
    PyObject* dtype = PyTuple_GetItem(answer, i);
    chosen[i] = dtype == Py_None ? nullptr : (PyArray_DTypeMeta*)Py_NewRef(dtype);
  }
  return 0;
}

struct Bound {
  NpyAuxData base;
  Target target;
  Host host;
  int tensors;
  char* values[kMaxOperands];
  PyObject* answer;  // keeps the rest alive
};

// Whether each element can be computed apart from the others. NumPy also passes forward
// overlaps that are only right in order, and may pass an array where a number was bound.
bool is_independent(const Kernel& kernel, const Space& space) {
  auto span = [&](int k) {
    char *first = space.data[k], *last = first + (space.shape[0] - 1) * space.strides[0][k];
    return std::pair(min(first, last), max(first, last) + kernel.args[k].size);
  };
  for (int k = 0; k < kernel.inputs; k++) {
    if (kernel.args[k].access == kScalar && space.strides[0][k] != 0) return false;
    for (int out = kernel.inputs; out < space.operands; out++) {
      bool same = space.data[k] == space.data[out] &&
                  space.strides[0][k] == space.strides[0][out] && space.strides[0][k] != 0;
      if (!same && span(k).first < span(out).second && span(out).first < span(k).second)
        return false;
    }
  }
  return true;
}

int run(const Kernel& kernel, Space& space, Host& host) {
  const bool serial = kernel.args[kernel.inputs].access == kRow;  // it takes one element a row
  if (!serial && space.shape[0] > 1 && is_independent(kernel, space))
    return Map::run(kernel, space, host);
  const f64 cost = 4.0 + kernel.cost;
  const i64 most = serial ? 1 + Host::kLongCost / cost : 1;
  for (i64 rest = space.shape[0]; rest > 0; rest -= most) {
    Tile tile{min(rest, most), 1, space.data, space.strides[0], false};
    if (int status = kernel.loop(&tile)) return status;
    host.spent += cost * tile.rows;
    if (host.is_stopped()) return kStopped;
    for (int k = 0; k < space.operands; k++) space.data[k] += tile.rows * space.strides[0][k];
  }
  return 0;
}

int strided_loop(PyArrayMethod_Context*, char* const* data, const npy_intp* count,
                 const npy_intp* strides, NpyAuxData* aux) {
  Bound& bound = *(Bound*)aux;
  const Kernel& kernel = *(const Kernel*)bound.target.entry;
  if (*count == 0) return 0;
  Space space;
  space.rank = 1;
  space.shape[0] = *count;
  space.operands = kernel.inputs + kernel.outputs;
  for (int k = 0, given = 0; k < space.operands; k++) {
    bool keyword = k >= bound.tensors && k < kernel.inputs;
    space.data[k] = keyword ? bound.values[k - bound.tensors] : data[given];
    space.strides[0][k] = keyword ? 0 : strides[given++];
  }
  FloatState before;  // NumPy reads the exception flags if it also casts
  int status = run(kernel, space, bound.host);
  before.restore();
  if (!status && !bound.host.is_stopped()) return 0;
  PyGILState_STATE lock = PyGILState_Ensure();
  Py_XDECREF(bound.target.fail(status));
  PyGILState_Release(lock);
  return -1;
}

int get_loop(PyArrayMethod_Context* context, int, int, const npy_intp*,
             PyArrayMethod_StridedLoop** loop, NpyAuxData** aux, NPY_ARRAYMETHOD_FLAGS* flags) {
  auto* ufunc = (PyUFuncObject*)context->caller;
  Ref answer(PyObject_CallMethod(ufunc->obj, "loop", "(N)",
                                 as_tuple(context->descriptors, ufunc->nargs).release()));
  PyObject *compiled, *values;
  Bound bound{};
  if (!answer || !PyArg_ParseTuple(answer, "OO!", &compiled, &PyTuple_Type, &values) ||
      !bound.target.read(compiled))
    return -1;
  bound.tensors = ufunc->nin;
  bound.host = own_host;
  for (Py_ssize_t i = 0; i < PyTuple_Size(values); i++)
    bound.values[i] = PyArray_BYTES((PyArrayObject*)PyTuple_GetItem(values, i));
  bound.answer = answer.release();
  bound.base.free = [](NpyAuxData* self) {
    Py_DECREF(((Bound*)self)->answer);
    delete (Bound*)self;
  };
  *aux = (NpyAuxData*)new Bound(bound);
  *loop = strided_loop;
  *flags = NPY_METH_NO_FLOATINGPOINT_ERRORS;
  return 0;
}

int get_initial(PyArrayMethod_Context* context, npy_bool, void* initial) {
  Ref identity(
      PyObject_CallMethod(resolver(context->caller), "identity", "O", context->descriptors[0]));
  if (!identity) return -1;
  if (identity == Py_None) return 0;
  return PyArray_Pack(context->descriptors[0], initial, identity) < 0 ? -1 : 1;
}

}  // namespace

// make_ufunc(resolver, name, inputs, outputs). The resolver must keep `name` alive.
PyObject* make_ufunc(PyObject*, PyObject* args) {
  PyObject* owner;
  const char* name;
  int inputs, outputs;
  if (!PyArg_ParseTuple(args, "Osii", &owner, &name, &inputs, &outputs)) return nullptr;
  Ref ufunc(PyUFunc_FromFuncAndData(nullptr, nullptr, nullptr, 0, inputs, outputs, PyUFunc_None,
                                    name, nullptr, 0));
  if (!ufunc) return nullptr;
  ((PyUFuncObject*)(PyObject*)ufunc)->obj = Py_NewRef(owner);
  if (!PyObject_GC_IsTracked(ufunc)) PyObject_GC_Track(ufunc);
  PyObject* anything[kMaxOperands] = {};
  Ref pattern = as_tuple(anything, inputs + outputs);
  Ref promoter(PyCapsule_New((void*)promote, "numpy._ufunc_promoter", nullptr));
  if (!pattern || !promoter || PyUFunc_AddPromoter(ufunc, pattern, promoter) < 0) return nullptr;
  return ufunc.release();
}

// add_loop(ufunc, dtypes, reorderable)
PyObject* add_loop(PyObject*, PyObject* args) {
  PyUFuncObject* ufunc;
  PyObject* given;
  int reorderable;
  if (!PyArg_ParseTuple(args, "O!O!p", &PyUFunc_Type, &ufunc, &PyTuple_Type, &given, &reorderable))
    return nullptr;
  PyArray_DTypeMeta* dtypes[kMaxOperands];
  for (int i = 0; i < ufunc->nargs; i++)
    if (!(dtypes[i] = (PyArray_DTypeMeta*)PyTuple_GetItem(given, i))) return nullptr;
  PyType_Slot slots[] = {
      {NPY_METH_get_loop, (void*)get_loop},
      {NPY_METH_get_reduction_initial, (void*)get_initial},
      {},
  };
  int flags = NPY_METH_NO_FLOATINGPOINT_ERRORS | (reorderable ? NPY_METH_IS_REORDERABLE : 0);
  PyArrayMethod_Spec spec{
      "opsmith_loop", ufunc->nin, ufunc->nout, NPY_NO_CASTING, (NPY_ARRAYMETHOD_FLAGS)flags,
      dtypes,         slots};
  if (PyUFunc_AddLoopFromSpec((PyObject*)ufunc, &spec) < 0) return nullptr;
  Py_RETURN_NONE;
}

}  // namespace opsmith
