#include "table.h"

namespace shardline::ISA {

const InstructionSet kernels = {embed, add_norm, linear, attend};

}  // namespace shardline::ISA
