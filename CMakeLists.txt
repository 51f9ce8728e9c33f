cmake_minimum_required(VERSION 3.24)
project(forerun LANGUAGES CXX)

option(FORERUN_NATIVE_TESTS "Build the C++ tests instead of the Python modules" OFF)
set(FORERUN_SANITIZE "" CACHE STRING "The argument of -fsanitize=, if any")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# A multiplication and an addition are fused only where the source says so, or machines would differ in their bits.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
if(FORERUN_SANITIZE)
  add_compile_options(-fsanitize=${FORERUN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${FORERUN_SANITIZE})
endif()

if(NOT FORERUN_NATIVE_TESTS)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
endif()
add_subdirectory(native)
