# Give the folders of TensorRT, of version 10 or later, and of CUDA as CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.20)
project(run_engine LANGUAGES CXX)

list(APPEND CMAKE_PREFIX_PATH /usr/local/cuda)
find_path(NVINFER_INCLUDE NvInferRuntime.h REQUIRED)
find_path(CUDART_INCLUDE cuda_runtime_api.h REQUIRED)
find_library(NVINFER nvinfer REQUIRED)
find_library(CUDART cudart PATH_SUFFIXES lib64 REQUIRED)

add_executable(run_engine run_engine.cpp)
target_compile_features(run_engine PRIVATE cxx_std_17)
target_include_directories(run_engine SYSTEM PRIVATE ${NVINFER_INCLUDE} ${CUDART_INCLUDE})
target_link_libraries(run_engine PRIVATE ${NVINFER} ${CUDART})
