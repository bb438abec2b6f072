#include "table.h"

namespace shardline::ISA {

#if defined(__AVX2__)
constexpr auto kPackFixed = pack_fixed_bfloat16;
#else
constexpr auto kPackFixed = nullptr;
#endif

const InstructionSet kernels = {embed,      add_norm,    linear,       attend,
                                kPackFixed, read_memory, do_arithmetic};

}  // namespace shardline::ISA
