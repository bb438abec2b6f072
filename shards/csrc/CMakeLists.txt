cmake_minimum_required(VERSION 3.18...3.30)
project(shardline_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The compiler may not fuse a product with a sum: it would do so in some loops and not in others,
# and a row's rounding would depend on its place in the batch.
set(flags -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
if("$ENV{SHARDLINE_STRICT_BUILD}" STREQUAL "1")
  list(APPEND flags -Werror)
endif()

nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS module.cpp exchange.cpp pool.cpp)
target_compile_options(_kernels PRIVATE ${flags})
target_link_libraries(_kernels PRIVATE Threads::Threads)

# Compiles kernels/ once more, into the namespace shardline::${name}.
function(add_instruction_set name)
  add_library(${name} OBJECT
    kernels/attention.cpp kernels/fixed_point.cpp kernels/linear.cpp kernels/probes.cpp
    kernels/rows.cpp kernels/table.cpp)
  set_target_properties(${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE ISA=${name})
  target_compile_options(${name} PRIVATE ${flags} -O3 ${ARGN})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

# Portable comes first, so that the linker keeps its copy of any shared inline function.
add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # The few processors with AVX2 that lack PREFETCHW take it as no operation.
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  target_compile_definitions(_kernels PRIVATE HAVE_AVX2)
endif()

install(TARGETS _kernels LIBRARY DESTINATION shardline_shards)
