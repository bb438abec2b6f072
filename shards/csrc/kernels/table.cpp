#include "table.h"

#include "fixed_point.h"

namespace shardline::ISA {

#ifdef HAVE_FIXED_POINT
constexpr auto kPackFixed = pack_fixed_bfloat16;
#else
constexpr auto kPackFixed = nullptr;
#endif

const InstructionSet kernels = {
    embed,        add_norm,      linear,     attend,     route,         experts_up,
    experts_down, add_gated,     kPackFixed, pack_codes, read_memory,   do_arithmetic,
    recur,        group_squares, gated_norm, add_lora,   multiply_rows, linear_by_head,
    soft_cap,     softmax,       total,      threshold};

}  // namespace shardline::ISA
