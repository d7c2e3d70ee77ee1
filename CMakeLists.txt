cmake_minimum_required(VERSION 3.26)
project(opsmith LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule NumPy)
find_package(Threads REQUIRED)

set(native src/opsmith/native)
file(GLOB sources CONFIGURE_DEPENDS ${native}/extension/*.cpp)
Python_add_library(_core MODULE USE_SABI 3.11 WITH_SOABI ${sources})
file(GLOB folders LIST_DIRECTORIES true ${native}/*)
target_include_directories(_core PRIVATE ${folders})
target_include_directories(_core SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_compile_features(_core PRIVATE cxx_std_17)
target_compile_definitions(_core PRIVATE OPSMITH_RUNTIME)
# At exit, Python ends a daemon thread by unwinding it. No destructor may run then, without the GIL.
target_compile_options(_core PRIVATE -O2 -Wall -Wno-psabi -ffp-contract=off -fvisibility=hidden
                       -fno-exceptions -fno-fast-math -fno-plt)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(_core PRIVATE -mno-mmx)  # see targets.py
endif()
# A small call passes through most of the files.
if(NOT DEFINED CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  set_property(TARGET _core PROPERTY INTERPROCEDURAL_OPTIMIZATION TRUE)
endif()
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _core DESTINATION opsmith)
