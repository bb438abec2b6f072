# add_kernels(target) adds every build of the kernels, and the pool that runs them. It needs no Python.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)
set(csrc ${CMAKE_CURRENT_LIST_DIR})

# The compiler may not fuse a product with a sum: it would do so in some loops and not in others,
# and a row's rounding would depend on its place in the batch.
set(flags -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
if("$ENV{SHARDLINE_STRICT_BUILD}" STREQUAL "1")
  list(APPEND flags -Werror)
endif()
# On Arm, GCC orders instructions before it assigns registers, and then spills a tile's sums.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND flags -fno-schedule-insns)
endif()

# Compiles kernels/ once more, into the namespace shardline::${name}.
function(add_instruction_set target name)
  set(sources attention.cpp codes.cpp fixed_point.cpp grouped.cpp int8.cpp linear.cpp probes.cpp
    rows.cpp stack.cpp recurrence.cpp mixture.cpp routing.cpp lora.cpp logits.cpp table.cpp)
  list(TRANSFORM sources PREPEND ${csrc}/kernels/)
  add_library(${name} OBJECT ${sources})
  set_target_properties(${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE ${csrc})
  target_compile_definitions(${name} PRIVATE ISA=${name})
  target_compile_options(${name} PRIVATE ${flags} -O3 ${ARGN})
  target_link_libraries(${target} PRIVATE ${name})
endfunction()

function(add_kernels target)
  target_sources(${target} PRIVATE ${csrc}/instruction_sets.cpp ${csrc}/pool.cpp)
  target_include_directories(${target} PRIVATE ${csrc})
  target_compile_options(${target} PRIVATE ${flags})
  target_link_libraries(${target} PRIVATE Threads::Threads)

  # The least demanding comes first, so that the linker keeps its copy of any shared inline function.
  add_instruction_set(${target} portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # The few processors with AVX2 that lack PREFETCHW take it as no operation.
    set(avx2 -mavx2 -mfma -mf16c -mprfchw)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_instruction_set(${target} avx2 ${avx2})
    add_instruction_set(${target} avx512 ${avx512})
    add_instruction_set(${target} avx512_vnni ${avx512} -mavx512vnni)
    target_compile_definitions(${target} PRIVATE HAVE_X86_BUILDS)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
    add_instruction_set(${target} neon_dotprod -march=armv8.2-a+dotprod)
    target_compile_definitions(${target} PRIVATE HAVE_ARM_BUILDS)
  endif()
endfunction()
