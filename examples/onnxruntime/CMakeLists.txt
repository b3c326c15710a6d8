# Give ONNX Runtime's folder, of version 1.24 or later, as CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.20)
project(run_model LANGUAGES CXX)

find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME onnxruntime REQUIRED)
cmake_path(GET ONNXRUNTIME PARENT_PATH libraries)

add_executable(run_model run_model.cpp)
target_compile_features(run_model PRIVATE cxx_std_17)
target_include_directories(run_model SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_directories(run_model PRIVATE ${libraries})  # conda-forge's build has the libstdc++ that it needs there
target_link_libraries(run_model PRIVATE ${ONNXRUNTIME})
