cmake_minimum_required(VERSION 3.20)
project(bnnrt LANGUAGES CXX)

set(BNNRT_TENSORRT_INCLUDE "" CACHE STRING "Include folders of a TensorRT SDK and its CUDA, in place of tensorrt_abi.h")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(native ${PROJECT_SOURCE_DIR}/plugins/native)
include_directories(${native})

add_library(bnnrt SHARED
  ${native}/cpu/attention_cores.cpp
  ${native}/cpu/binary_core.cpp
  ${native}/cpu/cpu_layer.cpp
  ${native}/cpu/few_bit_cores.cpp
  ${native}/cpu/float_cores.cpp
  ${native}/cpu/kernels.cpp
  ${native}/cpu/layer.cpp
  ${native}/cpu/simd/avx2.cpp
  ${native}/cpu/simd/avx512.cpp
  ${native}/cpu/simd/neon.cpp
  ${native}/cpu/simd/portable.cpp
  ${native}/cpu/tiling.cpp
  ${native}/cpu/weightless_cores.cpp
  ${native}/executor/driver.cpp
  ${native}/executor/executor.cpp
  ${native}/executor/program.cpp
  ${native}/executor/replay.cpp
  ${native}/executor/sizes.cpp
  ${native}/hosts/c_api.cpp
  ${native}/hosts/onnxruntime_ops.cpp
  ${native}/hosts/tensorrt_plugins.cpp
  ${native}/staging/copy.cpp)
# No fused multiply-add: the CPU, the GPU and the reference must round each epilogue step alike.
target_compile_options(bnnrt PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math)
# On aarch64 GCC schedules before it allocates registers, and would spill the products' sums.
set_source_files_properties(${native}/cpu/simd/neon.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
find_package(Threads REQUIRED)
target_link_libraries(bnnrt PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
target_link_options(bnnrt PRIVATE LINKER:--version-script=${native}/exports.map LINKER:--no-undefined)
if(BNNRT_TENSORRT_INCLUDE)
  target_include_directories(bnnrt SYSTEM PRIVATE ${BNNRT_TENSORRT_INCLUDE})
  target_compile_definitions(bnnrt PRIVATE BNNRT_TENSORRT_SDK)
endif()

add_library(bnnrt_loader MODULE ${native}/hosts/tensorrt_loader.cpp)
target_link_libraries(bnnrt_loader PRIVATE ${CMAKE_DL_LIBS})

# TensorRT-RTX's ONNX parser opens "libtensorrt_rtx.so", a name that its wheel lacks. This empty library takes that
# name and depends on the real one, which the stub stands in for at link time.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(rtx_stub MODULE ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_options(rtx_stub PRIVATE LINKER:-soname,libtensorrt_rtx.so.1)
add_library(bnnrt_rtx_alias MODULE ${PROJECT_BINARY_DIR}/empty.cpp)
add_dependencies(bnnrt_rtx_alias rtx_stub)
target_link_options(bnnrt_rtx_alias PRIVATE
  LINKER:-soname,libtensorrt_rtx.so LINKER:--no-as-needed $<TARGET_FILE:rtx_stub>)

install(TARGETS bnnrt bnnrt_loader bnnrt_rtx_alias LIBRARY DESTINATION bnnrt/lib)
