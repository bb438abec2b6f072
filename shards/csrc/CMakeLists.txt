cmake_minimum_required(VERSION 3.18...3.30)
project(shardline_kernels LANGUAGES CXX)

include(kernels.cmake)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS module.cpp exchange.cpp)
add_kernels(_kernels)

install(TARGETS _kernels LIBRARY DESTINATION shardline_shards)
