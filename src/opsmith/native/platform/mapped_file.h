// Maps a whole file into memory, to be read.
#pragma once
#include <errno.h>
#include <fcntl.h>
#if defined(_WIN32)
#include <io.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "abi.h"
#include "win32.h"

namespace opsmith {

struct MappedFile {
  void* data;  // null if it is empty
  i64 bytes;
  int error;  // an `errno`, or 0
};

#if defined(_WIN32)
// `path` is UTF-8.
inline MappedFile map_file(const char* path) {
  wchar_t wide[4096];
  if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, 4096))
    return {nullptr, 0, GetLastError() == ERROR_INSUFFICIENT_BUFFER ? ENAMETOOLONG : EILSEQ};
  const int file = _wopen(wide, _O_RDONLY | _O_BINARY | _O_NOINHERIT);
  if (file < 0) return {nullptr, 0, errno};
  MappedFile found{nullptr, _filelengthi64(file), 0};
  const auto handle = (HANDLE)_get_osfhandle(file);
  if (const HANDLE mapping = CreateFileMappingW(handle, nullptr, PAGE_READONLY, 0, 0, nullptr)) {
    found.data = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0);
    CloseHandle(mapping);
  }
  if (found.bytes && !found.data) found.error = ENOMEM;
  _close(file);
  return found;
}

inline void unmap_file(const void* data, size_t) { UnmapViewOfFile(data); }
#else
inline MappedFile map_file(const char* path) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  // `fstat` would need glibc 2.33. Reading nothing fails for a folder.
  char none;
  const off_t size = file < 0 || read(file, &none, 0) ? -1 : lseek(file, 0, SEEK_END);
  void* data = size < 0 ? MAP_FAILED
               : size   ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0)
                        : nullptr;
  const int error = data == MAP_FAILED ? errno : 0;
  if (file >= 0) close(file);
  return {data, size, error};
}

inline void unmap_file(const void* data, size_t bytes) { munmap((void*)data, bytes); }
#endif

}  // namespace opsmith
