cmake_minimum_required(VERSION 3.26)
project(opsmith LANGUAGES NONE)

set(native ${CMAKE_CURRENT_SOURCE_DIR}/src/opsmith/native)
file(GLOB sources CONFIGURE_DEPENDS ${native}/extension/*.cpp)
file(GLOB folders LIST_DIRECTORIES true ${native}/*)
# At exit, Python ends a daemon thread by unwinding it. No destructor may run then, without the GIL.
set(options -O2 -Wall -Wno-psabi -ffp-contract=off -fvisibility=hidden -fno-exceptions
            -fno-fast-math -DOPSMITH_RUNTIME)

# MSVC lacks the vector extensions, so Windows needs zig. With it, a Mac needs no Xcode either.
# A cross build sets ZIG_TARGET itself, and HEADERS to the folders of its Python's and its NumPy's.
if(WIN32)
  set(ZIG_TARGET x86_64-windows-gnu)
elseif(APPLE)
  string(REPLACE arm64 aarch64 ZIG_TARGET ${CMAKE_SYSTEM_PROCESSOR}-macos.12.0)
endif()

if(ZIG_TARGET)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  function(ask_python variable expression)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import numpy, sys, sysconfig; print(${expression})"
                    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    cmake_path(CONVERT "${answer}" TO_CMAKE_PATH_LIST answer)
    set(${variable} ${${variable}} ${answer} PARENT_SCOPE)
  endfunction()
  if(NOT HEADERS)
    ask_python(HEADERS "sysconfig.get_path('include')")
    ask_python(HEADERS "numpy.get_include()")
  endif()
  set(module _core.abi3.so)
  if(WIN32)
    set(module _core.pyd)
    ask_python(prefix "sys.base_prefix")
    list(APPEND options -DMS_WIN64 ${prefix}/libs/python3.lib)
  elseif(ZIG_TARGET MATCHES macos)
    list(APPEND options -undefined dynamic_lookup)
  endif()
  file(GLOB headers ${native}/*/*.h)
  list(TRANSFORM folders PREPEND -I)
  list(TRANSFORM HEADERS PREPEND "-isystem;")
  add_custom_command(
    OUTPUT ${module} DEPENDS ${sources} ${headers} VERBATIM
    COMMAND ${Python_EXECUTABLE} -m ziglang c++ -target ${ZIG_TARGET} -mcpu=baseline -std=c++17
            -shared -s -DPy_LIMITED_API=0x030B0000 ${options} ${folders} ${HEADERS} ${sources} -o ${module})
  add_custom_target(core ALL DEPENDS ${module})
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/${module} DESTINATION opsmith)
  return()
endif()

enable_language(CXX)
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule NumPy)
find_package(Threads REQUIRED)
Python_add_library(_core MODULE USE_SABI 3.11 WITH_SOABI ${sources})
target_include_directories(_core PRIVATE ${folders})
target_include_directories(_core SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_compile_features(_core PRIVATE cxx_std_17)
target_compile_options(_core PRIVATE ${options} -fno-plt)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(_core PRIVATE -mno-mmx)  # see targets.py
endif()
# A small call passes through most of the files, and many short functions.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(_core PRIVATE --param=max-inline-insns-auto=60 --param=inline-unit-growth=100)
endif()
if(NOT DEFINED CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  set_property(TARGET _core PROPERTY INTERPROCEDURAL_OPTIMIZATION TRUE)
endif()
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _core DESTINATION opsmith)
