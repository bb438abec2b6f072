#pragma once

#include <string>
#include <utility>
#include <vector>

#include "operations.h"

namespace shardline {

// The builds of kernels/ that this processor can run, by name, the fastest first.
std::vector<std::pair<std::string, const InstructionSet*>> instruction_sets();

}  // namespace shardline
