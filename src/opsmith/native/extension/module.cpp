// The extension module `opsmith._core`.
#define OPSMITH_MODULE
#include "core.h"
#include "cpu.h"
#include "pool.h"
#include "unwatched.h"

namespace opsmith {

Host own_host{1, share_in_pool, thread_scratch, poll_signals};

namespace {

PyObject* watched;

// Until it is given None, each job that threads share adds its cost, items and threads to a list.
PyObject* watch_jobs(PyObject*, PyObject* list) {
  Py_XDECREF(std::exchange(watched, Py_NewRef(list)));
  own_host.share = [](Host& host, Work work, const void* context, i64 items, f64 cost,
                      int threads) {
    PyGILState_STATE lock = PyGILState_Ensure();
    if (Ref job(Py_BuildValue("dLi", cost, (long long)items, threads));
        job && PyList_Check(watched))
      PyList_Append(watched, job);
    PyGILState_Release(lock);
    return share_in_pool(host, work, context, items, cost, threads);
  };
  if (list == Py_None) own_host.share = share_in_pool;
  Py_RETURN_NONE;
}

PyObject* set_thread_count(PyObject*, PyObject* count) {
  long threads = PyLong_AsLong(count);
  if (PyErr_Occurred()) return nullptr;
  own_host.threads = min<long>(threads, kMaxThreads);
  Py_RETURN_NONE;
}

PyObject* get_default_threads(PyObject*, PyObject*) { return PyLong_FromLong(default_threads()); }

PyObject* unbind_thread(PyObject*, PyObject*) {
  unbind_this_thread();
  Py_RETURN_NONE;
}

PyObject* get_prefetch_pays(PyObject*, PyObject*) { return PyBool_FromLong(prefetch_pays()); }
PyObject* get_cpu_level(PyObject*, PyObject*) { return PyLong_FromLong(cpu_level()); }

PyObject* get_cpu_features(PyObject*, PyObject*) { return PyLong_FromLong(cpu_features()); }

// The address of a function for a built library's `set_interrupt`.
PyObject* signal_poller(PyObject*, PyObject*) {
  bool (*poll)() = [] {
    Host host{};
    poll_signals(host);
    return host.stopped;
  };
  return PyLong_FromVoidPtr((void*)poll);
}

PyObject* buffer_runner(PyObject*, PyObject*) { return PyLong_FromVoidPtr((void*)run_on_buffers); }

// call_unwatched(function, args, kwargs)
PyObject* call_unwatched(PyObject*, PyObject* given) {
  PyObject *function, *args, *kwargs;
  if (!PyArg_ParseTuple(given, "OO!O!", &function, &PyTuple_Type, &args, &PyDict_Type, &kwargs))
    return nullptr;
  const Unwatched unwatched;
  return PyObject_Call(function, args, kwargs);
}

PyMethodDef functions[] = {
    {"set_dtypes", set_dtypes, METH_O, nullptr},
    {"watch_jobs", watch_jobs, METH_O, nullptr},
    {"set_threads", set_thread_count, METH_O, nullptr},
    {"default_threads", get_default_threads, METH_NOARGS, nullptr},
    {"unbind_thread", unbind_thread, METH_NOARGS, nullptr},
    {"set_recorder", set_recorder, METH_O, nullptr},
    {"set_torch", set_torch, METH_VARARGS, nullptr},
    {"dispatch_keys", dispatch_keys, METH_O, nullptr},
    {"call_built", call_built, METH_VARARGS, nullptr},
    {"describe_operands", describe_operands, METH_O, nullptr},
    {"run_procedure", run_procedure, METH_VARARGS, nullptr},
    {"run_host_program", run_host_program, METH_VARARGS, nullptr},
    {"gpu_architecture", gpu_architecture, METH_O, nullptr},
    {"set_memory_type", set_memory_type, METH_O, nullptr},
    {"call_unwatched", call_unwatched, METH_VARARGS, nullptr},
    {"dispatcher_of", dispatcher_of, METH_O, nullptr},
    {"empty", empty, METH_VARARGS, nullptr},
    {"prefetch_pays", get_prefetch_pays, METH_NOARGS, nullptr},
    {"cpu_level", get_cpu_level, METH_NOARGS, nullptr},
    {"cpu_features", get_cpu_features, METH_NOARGS, nullptr},
    {"buffer_runner", buffer_runner, METH_NOARGS, nullptr},
    {"signal_poller", signal_poller, METH_NOARGS, nullptr},
    {"make_ufunc", make_ufunc, METH_VARARGS, nullptr},
    {"add_loop", add_loop, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition{PyModuleDef_HEAD_INIT,
                       "opsmith._core",
                       nullptr,
                       -1,
                       functions,
                       nullptr,
                       nullptr,
                       nullptr,
                       nullptr};

}  // namespace
}  // namespace opsmith

PyMODINIT_FUNC PyInit__core() {
  using namespace opsmith;
  if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0 || !prepare_allocator())
    return nullptr;
  Ref threading(PyImport_ImportModule("threading"));
  Ref thread(threading ? PyObject_CallMethod(threading, "main_thread", nullptr) : nullptr);
  Ref ident(thread ? PyObject_GetAttrString(thread, "ident") : nullptr);
  if (!ident) return nullptr;
  main_thread = PyLong_AsUnsignedLong(ident);
  Unwatched::prepare();
  Ref module(PyModule_Create(&definition));
  auto add_type = [&](const char* name, PyType_Spec& spec, PyObject*& type) {
    type = PyType_FromSpec(&spec);
    return type && PyModule_AddObjectRef(module, name, type) == 0;
  };
  if (!module || !add_type("Dispatcher", dispatcher_spec, dispatcher_type) ||
      !add_type("Handle", handle_spec, handle_type) ||
      !add_type("Guards", guards_spec, guards_type))
    return nullptr;
  absent = PyObject_CallNoArgs((PyObject*)&PyBaseObject_Type);
  if (PyModule_AddObjectRef(module, "ABSENT", absent)) return nullptr;
  return module.release();
}
