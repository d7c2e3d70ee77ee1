// Shared libraries, and the symbols in them.
#pragma once
#include "win32.h"
#if !defined(_WIN32)
#include <dlfcn.h>
#endif

namespace opsmith {

#if defined(_WIN32)
inline void* open_library(const char* name) { return LoadLibraryA(name); }

inline void* symbol_in(void* library, const char* name) {
  return (void*)GetProcAddress((HMODULE)library, name);
}

inline void* library_with(const void* address, DWORD flags = 0) {
  HMODULE found = nullptr;
  GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags, (const char*)address, &found);
  return found;
}

inline void keep_this_code_loaded() {
  library_with((void*)keep_this_code_loaded, GET_MODULE_HANDLE_EX_FLAG_PIN);
}
#else
inline void* open_library(const char* name) { return dlopen(name, RTLD_NOW); }
inline void* symbol_in(void* library, const char* name) { return dlsym(library, name); }

// Where to look for the other symbols of the library that has this address.
inline void* library_with(const void*) { return RTLD_DEFAULT; }

// The pool's threads outlive a `dlclose`, so their code must too. On Linux the linker sees to it.
inline void keep_this_code_loaded() {
#if defined(__APPLE__)
  if (Dl_info own; dladdr((void*)keep_this_code_loaded, &own))
    dlopen(own.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
#endif
}
#endif

}  // namespace opsmith
