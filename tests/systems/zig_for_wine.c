/* Stands in for zig.exe, which does not run under Wine 8. It runs the Linux zig that $LINUX_ZIG
 * names, with the same arguments, folder, output and exit status. */
#include <direct.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

static char* (*unix_name)(const wchar_t*);

/* A path is a word's end, from its drive's letter, as in -IC:/include. */
static char* translated(const wchar_t* word) {
  const wchar_t* colon = wcschr(word, L':');
  const int has_path = colon && colon > word && (colon[1] == L'\\' || colon[1] == L'/');
  char* text = calloc(1, 32768);
  WideCharToMultiByte(CP_UTF8, 0, word, has_path ? colon - 1 - word : -1, text, 16384, 0, 0);
  return has_path ? strcat(text, unix_name(colon - 1)) : text;
}

static void pass_on(const wchar_t* path, FILE* to) {
  FILE* from = _wfopen(path, L"rb");
  for (int letter; (letter = getc(from)) != EOF;) putc(letter, to);
  fclose(from);
  _wremove(path);
}

int wmain(int count, wchar_t** words) {
  unix_name = (void*)GetProcAddress(GetModuleHandleA("kernel32"), "wine_get_unix_file_name");
  int (*spawn)(char**, int) =
      (void*)GetProcAddress(GetModuleHandleA("ntdll"), "__wine_unix_spawnvp");
  /* Wine's pipes are not Linux's, so the output goes through files. */
  wchar_t temporary[MAX_PATH], out[MAX_PATH], err[MAX_PATH];
  GetTempPathW(MAX_PATH, temporary);
  GetTempFileNameW(temporary, L"out", 0, out);
  GetTempFileNameW(temporary, L"err", 0, err);
  char* command[1024] = {
      "/bin/sh",
      "-c",
      "cd \"$0\" && exec >\"$1\" 2>\"$2\" && shift 2 && exec \"$LINUX_ZIG\" \"$@\"",
      unix_name(_wgetcwd(NULL, 0)),
      unix_name(out),
      unix_name(err)};
  for (int k = 1; k < count; k++) command[5 + k] = translated(words[k]);
  const int status = spawn(command, 1);
  pass_on(out, stdout);
  pass_on(err, stderr);
  return status;
}
