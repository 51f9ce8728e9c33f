cmake_minimum_required(VERSION 3.24)
project(forerun LANGUAGES CXX)

option(FORERUN_NATIVE_TESTS "Build the C++ tests instead of the Python modules" OFF)
set(FORERUN_SANITIZE "" CACHE STRING "The argument of -fsanitize=, if any")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# MSVC lacks the vector extensions that the kernels are written in, and GCC misaligns AVX vectors on Windows' stack.
if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "On Windows forerun must be compiled with Clang, not ${CMAKE_CXX_COMPILER_ID}. Add \"C++ Clang "
    "tools for Windows\" in the Visual Studio Installer, and set the environment variable CMAKE_ARGS to -TClangCL.")
endif()

# The compiler is asked, since CMAKE_SYSTEM_PROCESSOR has many spellings and names the host in a Mac's cross build.
if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "forerun is built for one architecture at a time, not for ${CMAKE_OSX_ARCHITECTURES}.")
endif()
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FORERUN_X86_64)
check_cxx_symbol_exists(__aarch64__ "" FORERUN_AARCH64)

# A multiplication and an addition are fused only where the source says so, or machines would differ in their bits.
if(MSVC)  # clang-cl, to which -Wall means every warning there is
  add_compile_options(/W4 /clang:-ffp-contract=off /clang:-fno-math-errno)
else()
  add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
endif()
if(WIN32)
  add_compile_definitions(NOMINMAX)
endif()
if(FORERUN_SANITIZE)
  add_compile_options(-fsanitize=${FORERUN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${FORERUN_SANITIZE})
endif()

if(NOT FORERUN_NATIVE_TESTS)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
endif()
add_subdirectory(native)
