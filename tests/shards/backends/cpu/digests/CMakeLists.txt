cmake_minimum_required(VERSION 3.18...3.30)
project(digests LANGUAGES CXX)

include(../../../../../shards/csrc/kernels.cmake)
add_executable(digests digests.cpp)
add_kernels(digests)
