#include "instruction_sets.h"

#ifdef HAVE_ARM_BUILDS
#include <sys/auxv.h>
#endif

namespace shardline {

// kernels.cmake compiles kernels/table.cpp into each of these.
namespace avx512_vnni {
extern const InstructionSet kernels;
}
namespace avx512 {
extern const InstructionSet kernels;
}
namespace avx2 {
extern const InstructionSet kernels;
}
namespace neon_dotprod {
extern const InstructionSet kernels;
}
namespace portable {
extern const InstructionSet kernels;
}

std::vector<std::pair<std::string, const InstructionSet*>> instruction_sets() {
  std::vector<std::pair<std::string, const InstructionSet*>> sets;
#ifdef HAVE_X86_BUILDS
  // Every processor with these two has F16C. The checks include the system's support for the state.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) {
    sets.emplace_back("avx512_vnni", &avx512_vnni::kernels);
  }
  if (has_avx512) sets.emplace_back("avx512", &avx512::kernels);
  if (has_avx2) sets.emplace_back("avx2", &avx2::kernels);
#endif
#ifdef HAVE_ARM_BUILDS
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.emplace_back("neon_dotprod", &neon_dotprod::kernels);
#endif
  sets.emplace_back("portable", &portable::kernels);
  return sets;
}

}  // namespace shardline
