// Words of CPython's own objects. While they stay the same, a guard that held still holds, and
// comparing them takes a tenth of the time that the stable ABI's calls would.
#pragma once
#include <vector>

#include "core.h"

namespace opsmith {

class Probes {
 public:
  // A word that points to an object, or is null.
  using Slot = PyObject* const*;

  // In order, since one word may show that the next can still be read.
  bool hold() const {
    for (const Probe& probe : probes_)
      if (*probe.at != probe.word) return false;
    return true;
  }

  void add(const void* address) {
    const Probe probe{(const u64*)address, *(const u64*)address};
    for (const Probe& known : probes_)
      if (known.at == probe.at) return;
    probes_.push_back(probe);
  }

  // Each of these finds the slot that has `value`, and adds the probes that show it to be still the
  // right one. Where it does not know the layout, it gives null. The caller keeps `key` alive.

  // A null `value` stands for a key that is absent.
  Slot item(PyObject* dict, PyObject* key, PyObject* value) {
    static PyObject* const nothing = nullptr;
    if (!is_known_python() || !PyDict_CheckExact(dict) || !PyUnicode_CheckExact(key))
      return nullptr;
    const Dict& own = *(const Dict*)dict;
    const Keys& keys = *own.keys;
    if (keys.kind != (own.values ? kShared : kStrings)) return nullptr;
    const Slot entries = Slot((const char*)(&keys + 1) + (1ull << keys.log2_index_bytes));
    Py_ssize_t k = 0;
    bool is_namespace = false;  // which is never cleared and filled again, to hide a new key
    for (; k < keys.count; k++) {
      if (!entries[2 * k]) continue;
      if (!PyUnicode_Compare(entries[2 * k], key)) break;
      is_namespace |= !PyUnicode_CompareWithASCIIString(entries[2 * k], "__doc__");
    }
    // The instances of a class share their keys, and each has an array of values.
    const Slot slot = k == keys.count ? &nothing
                      : own.values    ? own.values + k + (Py_Version >= 0x030d0000)
                                      : entries + 2 * k + 1;
    if (*slot != value || (k == keys.count ? !is_namespace && !own.values : entries[2 * k] != key))
      return nullptr;
    add(&own.keys), add(&keys.log2_size);
    if (own.values) add(&own.values);
    if (k < keys.count) add(entries + 2 * k);
    else add(own.values ? &keys.count : &keys.usable);  // each new key changes both
    return slot;
  }

  // A function's code, or a cell's content.
  static Slot field(PyObject* owner, PyObject* descriptor, PyObject* value) {
    Ref name(PyObject_GetAttrString(descriptor, "__name__"));
    if (!name) return ignore_error(), nullptr;
    const auto is = [&](const char* text) { return !PyUnicode_CompareWithASCIIString(name, text); };
    return word(owner, is("cell_contents") ? 2 : is("__code__") ? 6 : 0, value);
  }

  // An instance's `__dict__`.
  static Slot attribute(PyObject* owner, PyObject* name, PyObject* value) {
    if (PyUnicode_CompareWithASCIIString(name, "__dict__")) return nullptr;
    constexpr unsigned long kManagedDict = 1 << 4;
    if (PyType_GetFlags(Py_TYPE(owner)) & kManagedDict) return word(owner, -3, value);
    Ref offset(PyObject_GetAttrString((PyObject*)Py_TYPE(owner), "__dictoffset__"));
    if (!offset || !PyLong_CheckExact(offset)) return ignore_error(), nullptr;
    return word(owner, max<long>(PyLong_AsLong(offset), 0) / sizeof owner, value);
  }

 private:
  static constexpr u8 kStrings = 1, kShared = 2;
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
    Slot values;
  };
  struct Probe {
    const u64 __attribute__((may_alias)) * at;
    u64 word;
  };

  static bool is_known_python() { return sizeof(void*) == 8 && Py_Version < 0x03100000; }

  static Slot word(PyObject* owner, long index, PyObject* value) {
    const Slot slot = Slot(owner) + index;
    return is_known_python() && index && value && *slot == value ? slot : nullptr;
  }

  std::vector<Probe> probes_;
};

}  // namespace opsmith
