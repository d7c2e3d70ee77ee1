// Words of CPython's own objects. While they stay the same, a guard that held still holds, and
// comparing them takes a tenth of the time that the stable ABI's calls would.
#pragma once
#include <vector>

#include "core.h"

namespace opsmith {

class Probes {
 public:
  // In order, since one word may show that the next can still be read.
  bool hold() const {
    for (const Probe& probe : probes_)
      if (*probe.at != probe.word) return false;
    return true;
  }

  // Each of these adds nothing, and gives false, where it does not know the layout. The caller
  // keeps the objects alive. A null `value` stands for a key that is absent.
  bool add_item(PyObject* dict, PyObject* key, PyObject* value) {
    const Dict& own = *(const Dict*)dict;
    if (!is_known_python() || !PyDict_CheckExact(dict) || own.values || own.keys->kind != kStrings)
      return false;
    const Keys& keys = *own.keys;
    auto* entries = (PyObject* const*)((const char*)(&keys + 1) + (1ull << keys.log2_index_bytes));
    Py_ssize_t k = 0;
    while (k < keys.count && (value ? entries[2 * k] != key : !is_namespace(entries[2 * k]))) k++;
    if (k == keys.count || (value && entries[2 * k + 1] != value)) return false;
    add(&own.keys), add(&keys.log2_size);
    if (value) add(entries + 2 * k), add(entries + 2 * k + 1);
    else add(&keys.usable);  // each new key takes one
    return true;
  }

  // For a function's code, or a cell's content.
  bool add_field(PyObject* owner, PyObject* descriptor, PyObject* value) {
    Ref name(PyObject_GetAttrString(descriptor, "__name__"));
    if (!name) return ignore_error();
    const auto is = [&](const char* text) { return !PyUnicode_CompareWithASCIIString(name, text); };
    const int word = is("cell_contents") ? 2 : is("__code__") ? 6 : 0;
    if (!is_known_python() || !word || ((PyObject**)owner)[word] != value) return false;
    add((PyObject**)owner + word);
    return true;
  }

 private:
  static constexpr u8 kStrings = 1;
  struct Keys {
    Py_ssize_t references;
    u8 log2_size, log2_index_bytes, kind;
    u32 version;
    Py_ssize_t usable, count;
  };
  struct Dict {
    PyObject_HEAD Py_ssize_t used;
    u64 tag;
    const Keys* keys;
    const void* values;
  };
  struct Probe {
    const u64 __attribute__((may_alias)) * at;
    u64 word;
  };

  static bool is_known_python() { return sizeof(void*) == 8 && Py_Version < 0x03100000; }

  // A module's or a class's dict is never cleared and filled again, which could hide a new key.
  static bool is_namespace(PyObject* key) {
    return key && !PyUnicode_CompareWithASCIIString(key, "__doc__");
  }

  void add(const void* address) {
    const Probe probe{(const u64*)address, *(const u64*)address};
    for (const Probe& known : probes_)
      if (known.at == probe.at) return;
    probes_.push_back(probe);
  }

  std::vector<Probe> probes_;
};

}  // namespace opsmith
