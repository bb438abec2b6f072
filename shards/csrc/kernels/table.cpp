#include "table.h"

namespace shardline::ISA {

const InstructionSet kernels = {embed, add_norm, linear, attend, read_memory, do_arithmetic};

}  // namespace shardline::ISA
