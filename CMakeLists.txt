cmake_minimum_required(VERSION 3.18)
project(leadout LANGUAGES CXX)

option(LEADOUT_WERROR "Treat compiler warnings as errors" OFF)
option(LEADOUT_CHECK "Build the stand-alone kernel check instead of the Python module" OFF)
option(LEADOUT_THIS_CPU "Leave out the x86 kernels that this CPU cannot run, to build sooner" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)

# A multiply-add that the compiler fused on one CPU and not on another would change the text.
add_library(strict INTERFACE)
target_compile_options(strict INTERFACE -ffp-contract=off -fno-fast-math -fno-math-errno
  -Wall -Wextra $<$<BOOL:${LEADOUT_WERROR}>:-Werror>)

add_library(kernels STATIC csrc/batch.cpp csrc/dispatch.cpp csrc/experts.cpp csrc/flat_batch.cpp
  csrc/matrix.cpp
  csrc/memory.cpp csrc/products.cpp csrc/program.cpp csrc/recurrence.cpp csrc/sampling.cpp
  csrc/thread_pool.cpp)
target_link_libraries(kernels PUBLIC strict Threads::Threads)

function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  target_compile_definitions(kernels PRIVATE LEADOUT_WITH_${upper})
  add_library(${name} OBJECT csrc/isa/matmul.cpp csrc/isa/kernel_set.cpp)
  target_compile_definitions(${name} PRIVATE LEADOUT_ISA=${name} LEADOUT_${upper})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE strict)
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# `macro` is the compiler's own mark of the instructions that the set needs.
function(add_x86_set name macro)
  if(LEADOUT_THIS_CPU)
    set(CMAKE_REQUIRED_FLAGS -march=native)
    check_cxx_symbol_exists(${macro} "" CPU_RUNS_${name})
  endif()
  if(CPU_RUNS_${name} OR NOT LEADOUT_THIS_CPU)
    add_instruction_set(${name} ${ARGN})
  endif()
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  check_cxx_compiler_flag(-mavxvnni COMPILER_HAS_AVXVNNI)
  if(COMPILER_HAS_AVXVNNI)
    add_x86_set(avxvnni __AVXVNNI__ -mavx2 -mavxvnni -mfma -mf16c -DLEADOUT_AVX2)
  endif()
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_x86_set(avx512bw __AVX512BW__ ${AVX512} -DLEADOUT_AVX512)
  add_x86_set(avx512 __AVX512VNNI__ ${AVX512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduling spills a tile's sums, which adds up to half to its instructions.
  set(NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(neon -march=armv8.2-a+dotprod ${NEON})
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm COMPILER_HAS_I8MM)
  if(COMPILER_HAS_I8MM)
    add_instruction_set(i8mm -march=armv8.2-a+dotprod+i8mm ${NEON} -DLEADOUT_NEON)
  endif()
endif()

if(LEADOUT_CHECK)
  add_executable(kernel_check tests/kernels/kernel_check.cpp)
  target_include_directories(kernel_check PRIVATE csrc)
  target_link_libraries(kernel_check PRIVATE kernels)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE kernels)
  install(TARGETS _native LIBRARY DESTINATION leadout/kernels)
  # The CUDA kernels are compiled on the user's machine, and include these headers too.
  install(DIRECTORY csrc/shared DESTINATION leadout/kernels)

  # Draft trees, the planner's arithmetic and the drafters that need no model.
  file(GLOB DRAFTING_SOURCES CONFIGURE_DEPENDS csrc/drafting/*.cpp)
  nanobind_add_module(_drafting NOMINSIZE NB_SUPPRESS_WARNINGS ${DRAFTING_SOURCES})
  target_link_libraries(_drafting PRIVATE strict)
  install(TARGETS _drafting LIBRARY DESTINATION leadout/kernels)
endif()
