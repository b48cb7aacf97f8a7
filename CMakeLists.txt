cmake_minimum_required(VERSION 3.20)
project(kvplug LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "kvplug builds with GCC or Clang on Linux or macOS. On Windows, use WSL.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(plugins)
add_compile_options(-Wall -Wextra -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # False alarms in GCC 12's own string and AVX-512 headers.
  add_compile_options(-Wno-restrict -Wno-stringop-overflow -Wno-maybe-uninitialized -Wno-uninitialized)
endif()

add_library(kvplug_ort MODULE
  plugins/cpu/attention.cpp
  plugins/cpu/attention_plan.cpp
  plugins/cpu/cache_write.cpp
  plugins/cpu/decoder_layer.cpp
  plugins/cpu/dispatch.cpp
  plugins/cpu/matmul/linear.cpp
  plugins/cpu/matmul/matrix.cpp
  plugins/cpu/matmul/rows.cpp
  plugins/cpu/merge.cpp
  plugins/cpu/pipeline.cpp
  plugins/cpu/recurrent/recurrent.cpp
  plugins/cpu/visibility.cpp
  plugins/ort/attributes.cpp
  plugins/ort/call.cpp
  plugins/ort/cpu_op.cpp
  plugins/ort/cuda_driver.cpp
  plugins/ort/cuda_op.cpp
  plugins/ort/custom_op.cpp
  plugins/ort/indices.cpp
  plugins/ort/inference.cpp
  plugins/ort/library.cpp
  plugins/ort/matmul_ops.cpp
  plugins/ort/ops.cpp
  plugins/ort/plan.cpp
  plugins/ort/planner.cpp
  plugins/ort/recurrent_ops.cpp)
target_link_libraries(kvplug_ort PRIVATE ${CMAKE_DL_LIBS})
target_precompile_headers(kvplug_ort PRIVATE <algorithm> <atomic> <cmath> <functional> <map> <memory> <optional>
                          <sstream> <string> <vector>)
if(NOT APPLE)
  # ONNX Runtime unloads the library with the session options, which a session can outlive.
  target_link_options(kvplug_ort PRIVATE "LINKER:-z,nodelete")
endif()

# One source, built for each instruction set. `base` is the one whose vectors it uses.
function(add_build target source isa base)
  string(TOUPPER ${base} upper)
  add_library(${target} OBJECT ${source})
  target_compile_definitions(${target} PRIVATE KVPLUG_ISA=${isa} KVPLUG_${upper})
  target_compile_options(${target} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(kvplug_ort PRIVATE ${target})
endfunction()

function(add_kernels isa)
  add_build(kernels_${isa} plugins/cpu/simd/kernels.cpp ${isa} ${isa} ${ARGN})
  add_build(matmul_${isa} plugins/cpu/matmul/simd/kernels.cpp ${isa} ${isa} ${ARGN})
endfunction()

# The matrix product again, with the instruction for dot products of bytes.
function(add_dot_kernels isa base)
  add_build(matmul_${isa} plugins/cpu/matmul/simd/kernels.cpp ${isa} ${base} -DKVPLUG_DOT ${ARGN})
endfunction()

add_kernels(portable)
option(KVPLUG_PORTABLE_ONLY "Build no kernels but the portable ones" OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT KVPLUG_PORTABLE_ONLY)
  target_compile_definitions(kvplug_ort PRIVATE KVPLUG_X86)
  target_compile_options(kvplug_ort PRIVATE -mprfchw)  # a CPU without it takes it for a no-op
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl ${avx2})
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_dot_kernels(avxvnni avx2 ${avx2})
  add_dot_kernels(avx512vnni avx512 ${avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND NOT KVPLUG_PORTABLE_ONLY)
  target_compile_definitions(kvplug_ort PRIVATE KVPLUG_ARM)
  add_kernels(neon)
  add_dot_kernels(neondot neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS kvplug_ort LIBRARY DESTINATION kvplug)
# The CUDA kernels ship as source, which NVRTC compiles where they run.
install(DIRECTORY plugins/cuda/ DESTINATION kvplug/cuda/kernels)
