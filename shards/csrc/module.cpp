// The Python face of the kernels; shardline_shards/_kernels.pyi describes it.
// Memory is passed by address, and its owner keeps it alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <memory>

#include "exchange.h"
#include "instruction_sets.h"
#include "operations.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace shardline {
namespace {

// An integer from Python that converts to whichever pointer is wanted.
struct Pointer {
  uintptr_t address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};
Pointer at(uintptr_t address) { return {address}; }

// A kernel bound to its buffers. It can be run many times, on any number of rows that they hold.
struct Operation {
  std::function<void(Index rows, const Batch* batch)> run;
};

struct Parts {
  std::vector<Matrix> parts;
  bool gated;
  Stack stack() const { return {parts.data(), static_cast<Index>(parts.size()), gated}; }
};

// Holds what an Experts points into.
struct BoundExperts {
  BoundExperts(std::vector<Parts> ups, const std::vector<Parts>& downs, Activation activation,
               bool scales_inputs)
      : matrices(std::move(ups)), experts{nullptr, nullptr, 0, activation, scales_inputs} {
    experts.count = matrices.size();
    matrices.insert(matrices.end(), downs.begin(), downs.end());
    for (const Parts& matrix : matrices) stacks.push_back(matrix.stack());
    experts.ups = stacks.data();
    experts.downs = experts.ups + experts.count;
  }
  BoundExperts(const BoundExperts&) = delete;

  std::vector<Parts> matrices;
  std::vector<Stack> stacks;
  Experts experts;
};

class Kernels {
 public:
  Kernels(const std::string& instruction_set, int threads, double spin_seconds)
      : pool_(std::make_shared<Pool>(threads, spin_seconds)) {
    for (const auto& [name, set] : instruction_sets()) {
      if (name == instruction_set) set_ = set;
    }
    if (!set_) throw std::invalid_argument("this processor cannot run " + instruction_set);
  }

  Operation embed(const Parts& table, Index first_id, uintptr_t ids, uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->embed(*pool_, table.stack(), first_id, at(ids), at(out), rows);
    }};
  }

  Operation add_norm(const Norm& norm, Index width, uintptr_t x, uintptr_t residual,
                     uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->add_norm(*pool_, norm, width, at(x), at(residual), at(out), rows);
    }};
  }

  Operation linear(const Parts& matrix, Activation activation, uintptr_t x, uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->linear(*pool_, matrix.stack(), activation, at(x), at(out), rows);
    }};
  }

  Operation attend(const Attention& attention, const Cache& cache, uintptr_t qkv,
                   uintptr_t out) const {
    return {[=, *this](Index rows, const Batch* batch) {
      if (!batch) throw std::invalid_argument("attention needs a batch");
      set_->attend(*pool_, attention, cache, *batch, at(qkv), at(out), rows);
    }};
  }

  Operation recur(const Recurrence& layer, const States& states, uintptr_t x, uintptr_t out) const {
    return {[=, *this](Index rows, const Batch* batch) {
      if (!batch) throw std::invalid_argument("a recurrence needs a batch");
      set_->recur(*pool_, layer, states, *batch, at(x), at(out), rows);
    }};
  }

  Operation group_squares(const GatedNorm& norm, uintptr_t y, uintptr_t x, uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->group_squares(*pool_, norm, at(y), at(x), at(out), rows);
    }};
  }

  Operation gated_norm(const GatedNorm& norm, uintptr_t y, uintptr_t x, uintptr_t squares,
                       uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->gated_norm(*pool_, norm, at(y), at(x), at(squares), at(out), rows);
    }};
  }

  Operation route(const Routing& routing, uintptr_t logits, const Routes& routes) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->route(*pool_, routing, at(logits), routes, rows);
    }};
  }

  Operation experts_up(const BoundExperts* bound, const Routes& routes, uintptr_t x,
                       uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->experts_up(*pool_, bound->experts, routes, at(x), at(out), rows);
    }};
  }

  Operation experts_down(const BoundExperts* bound, const Routes& routes, uintptr_t x,
                         uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->experts_down(*pool_, bound->experts, routes, at(x), at(out), rows);
    }};
  }

  Operation add_gated(Index width, uintptr_t x, uintptr_t y, uintptr_t gates) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->add_gated(*pool_, width, at(x), at(y), at(gates), rows);
    }};
  }

  Operation add_lora(const Lora& lora, Activation activation, uintptr_t slots, uintptr_t x,
                     uintptr_t y, uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->add_lora(*pool_, lora, activation, at(slots), at(x), at(y), at(out), rows);
    }};
  }

  Operation multiply_rows(Index width, uintptr_t x, uintptr_t factors, float factor) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->multiply_rows(*pool_, width, at(x), at(factors), factor, rows);
    }};
  }

  Operation linear_by_head(const std::vector<Parts>& heads, uintptr_t x, uintptr_t out) const {
    std::vector<Matrix> matrices;
    for (const Parts& head : heads) matrices.push_back(head.parts.at(0));
    return {[=, *this](Index rows, const Batch*) {
      set_->linear_by_head(*pool_, matrices.data(), matrices.size(), at(x), at(out), rows);
    }};
  }

  Operation soft_cap(Index width, float cap, uintptr_t x) const {
    return {
        [=, *this](Index rows, const Batch*) { set_->soft_cap(*pool_, width, cap, at(x), rows); }};
  }

  Operation softmax(Index width, bool log, uintptr_t x, uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->softmax(*pool_, width, log, at(x), at(out), rows);
    }};
  }

  Operation total(Index width, uintptr_t x, uintptr_t out) const {
    return {
        [=, *this](Index rows, const Batch*) { set_->total(*pool_, width, at(x), at(out), rows); }};
  }

  Operation threshold(Index width, uintptr_t merits, uintptr_t weights, uintptr_t shares,
                      uintptr_t out) const {
    return {[=, *this](Index rows, const Batch*) {
      set_->threshold(*pool_, width, at(merits), at(weights), at(shares), at(out), rows);
    }};
  }

  int threads() const { return pool_->threads(); }
  bool has_fixed_point() const { return set_->pack_fixed_bfloat16; }
  void pack_fixed_bfloat16(uintptr_t rows, Index panels, Index inputs, uintptr_t out) const {
    if (!has_fixed_point()) throw std::invalid_argument("these kernels have no fixed point");
    set_->pack_fixed_bfloat16(at(rows), panels, inputs, at(out));
  }

  void pack_codes(const Grouping& grouping, uintptr_t codes, uintptr_t high_codes, uintptr_t rows,
                  Index panels, Index inputs, uintptr_t order, uintptr_t out) const {
    for (Index panel = 0; panel < panels; ++panel) {
      set_->pack_codes(grouping, at(codes), at(high_codes),
                       at(rows + panel * kPanelWidth * sizeof(int64_t)), inputs, at(order),
                       at(out + panel * grouping.panel_bytes));
    }
  }

  void read_memory(uintptr_t data, Index bytes) const {
    set_->read_memory(*pool_, at(data), bytes);
  }
  void do_arithmetic(Index operations) const { set_->do_arithmetic(*pool_, operations); }

 private:
  const InstructionSet* set_ = nullptr;
  std::shared_ptr<Pool> pool_;
};

void bind_arguments(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("int8", Format::int8)
      .value("four_bit", Format::four_bit)
      .value("fixed_bfloat16", Format::fixed_bfloat16)
      .value("fixed_four_bit", Format::fixed_four_bit)
      .value("float8_e4m3fn", Format::float8_e4m3fn)
      .value("float8_e5m2", Format::float8_e5m2)
      .value("grouped", Format::grouped)
      .value("fixed_grouped", Format::fixed_grouped)
      .value("grouped_a8", Format::grouped_a8);
  nb::enum_<Values>(m, "Values")
      .value("integer", Values::integer)
      .value("codebook", Values::codebook)
      .value("float8_e4m3fn", Values::float8_e4m3fn)
      .value("float8_e5m2", Values::float8_e5m2);
  nb::enum_<Scale>(m, "Scale")
      .value("float32", Scale::float32)
      .value("float16", Scale::float16)
      .value("bfloat16", Scale::bfloat16)
      .value("float8_e4m3fn", Scale::float8_e4m3fn)
      .value("float8_e8m0fnu", Scale::float8_e8m0fnu)
      .value("int8", Scale::int8)
      .value("uint4", Scale::uint4);
  nb::enum_<Activation::Function>(m, "Function")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("clamped_swiglu", Activation::clamped_swiglu);

  nb::class_<Activation>(m, "Activation").def(nb::init<Activation::Function, float, float>());
  nb::class_<Grouping>(m, "Grouping")
      .def("__init__",
           [](Grouping* self, Values values, int bits, int zero, Scale scale_type, Scale super_type,
              bool super_divides, Index panel_bytes, std::array<Index, 5> starts, Index run_count,
              Index steps, uintptr_t runs, uintptr_t order) {
             *self = {values,      bits,      zero,      scale_type, super_type, super_divides,
                      panel_bytes, starts[0], starts[1], starts[2],  starts[3],  starts[4],
                      run_count,   steps,     at(runs),  at(order)};
           });
  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Format format, Index outputs, Index inputs, bool gated, uintptr_t panels,
             uintptr_t bias, uintptr_t scales, uintptr_t codebook, const Grouping* grouping) {
            *self = {format,   outputs,    inputs,       gated,   at(panels),
                     at(bias), at(scales), at(codebook), grouping};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg().none());
  nb::class_<Parts>(m, "Stack").def(nb::init<std::vector<Matrix>, bool>());
  nb::class_<Norm>(m, "Norm").def(
      "__init__", [](Norm* self, uintptr_t weight, uintptr_t bias, float eps, bool centered) {
        *self = {at(weight), at(bias), eps, centered};
      });
  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, Format format, Index blocks, Index kv_heads, Index head_size,
              uintptr_t data) { *self = {format, blocks, kv_heads, head_size, at(data)}; });
  nb::class_<Rotary>(m, "Rotary")
      .def("__init__", [](Rotary* self, uintptr_t cos, uintptr_t sin, Index positions, Index half) {
        *self = {at(cos), at(sin), positions, half};
      });
  nb::enum_<Attention::Sight>(m, "Sight")
      .value("past", Attention::past)
      .value("span", Attention::span)
      .value("after_span", Attention::after_span)
      .value("only_span", Attention::only_span);
  nb::class_<Attention>(m, "Attention")
      .def("__init__", [](Attention* self, std::array<Index, 3> sizes, float scale, float soft_cap,
                          Rotary rotary, Norm query_norm, Norm key_norm, Norm value_norm,
                          bool chunked, bool stores, uintptr_t sinks, uintptr_t gains,
                          Index gain_count, Attention::Sight sees, uintptr_t bias, Index farthest) {
        const auto [heads, window, latent] = sizes;
        *self = {heads,     scale,      window,  soft_cap, rotary,  query_norm,
                 key_norm,  value_norm, chunked, stores,   latent,  at(sinks),
                 at(gains), gain_count, sees,    at(bias), farthest};
      });
  nb::class_<Recurrence>(m, "Recurrence")
      .def("__init__", [](Recurrence* self, bool delta_rule, std::array<Index, 5> sizes,
                          uintptr_t filter, uintptr_t filter_bias, uintptr_t rate,
                          uintptr_t step_bias, uintptr_t skip, std::array<float, 2> limits) {
        const auto [heads, groups, key_size, value_size, taps] = sizes;
        *self = {delta_rule, heads,      groups,          key_size, value_size,
                 taps,       at(filter), at(filter_bias), at(rate), at(step_bias),
                 at(skip),   limits[0],  limits[1]};
      });
  nb::class_<GatedNorm>(m, "GatedNorm")
      .def("__init__", [](GatedNorm* self, uintptr_t weight, float eps, bool gate_first,
                          std::array<Index, 5> sizes) {
        const auto [width, inputs, group_size, group, groups] = sizes;
        *self = {at(weight), eps, gate_first, width, inputs, group_size, group, groups};
      });
  nb::class_<States>(m, "States")
      .def("__init__", [](States* self, Index blocks, uintptr_t tails, uintptr_t heads) {
        *self = {blocks, at(tails), at(heads)};
      });
  nb::class_<Routing>(m, "Routing")
      .def("__init__", [](Routing* self, std::array<Index, 4> sizes, bool renormalize, bool sigmoid,
                          float scale, uintptr_t correction, uintptr_t scales) {
        const auto [count, chosen, groups, chosen_groups] = sizes;
        *self = {count,   chosen, groups,         chosen_groups, renormalize,
                 sigmoid, scale,  at(correction), at(scales)};
      });
  nb::class_<Routes>(m, "Routes")
      .def("__init__", [](Routes* self, Index chosen, uintptr_t experts, uintptr_t weights) {
        *self = {chosen, at(experts), at(weights)};
      });
  nb::class_<BoundExperts>(m, "Experts")
      .def(nb::init<std::vector<Parts>, const std::vector<Parts>&, Activation, bool>());
  nb::class_<Lora>(m, "Lora").def(
      "__init__", [](Lora* self, Format format, Index inputs, bool gated, Index slots,
                     Index slot_bytes, Index most_rank, Index piece_count, uintptr_t pieces,
                     uintptr_t ranks, uintptr_t scales, uintptr_t data) {
        *self = {format,      inputs,     gated,     slots,      slot_bytes, most_rank,
                 piece_count, at(pieces), at(ranks), at(scales), at(data)};
      });
  nb::class_<Batch>(m, "Batch")
      .def("__init__",
           [](Batch* self, Index sequences, Index table_width, uintptr_t positions, uintptr_t slots,
              uintptr_t starts, uintptr_t lengths, uintptr_t tables, uintptr_t span_ends) {
             *self = {sequences,  table_width, at(positions), at(slots),
                      at(starts), at(lengths), at(tables),    at(span_ends)};
           });
}

void bind_kernels(nb::module_& m) {
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : instruction_sets()) names.push_back(set.first);
    return names;
  });
  nb::class_<Operation>(m, "Operation")
      .def(
          "run",
          [](const Operation& self, Index rows, const Batch* batch) { self.run(rows, batch); },
          "rows"_a, "batch"_a = nb::none(), nb::call_guard<nb::gil_scoped_release>());
  m.def("chain", [](const std::vector<Operation>& operations) {
    return Operation{[operations](Index rows, const Batch* batch) {
      for (const Operation& operation : operations) operation.run(rows, batch);
    }};
  });
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&, int, double>())
      .def("embed", &Kernels::embed)
      .def("add_norm", &Kernels::add_norm)
      .def("linear", &Kernels::linear)
      .def("attend", &Kernels::attend)
      .def("recur", &Kernels::recur)
      .def("group_squares", &Kernels::group_squares)
      .def("gated_norm", &Kernels::gated_norm)
      .def("route", &Kernels::route)
      .def("experts_up", &Kernels::experts_up)
      .def("experts_down", &Kernels::experts_down)
      .def("add_gated", &Kernels::add_gated)
      .def("add_lora", &Kernels::add_lora)
      .def("multiply_rows", &Kernels::multiply_rows)
      .def("linear_by_head", &Kernels::linear_by_head)
      .def("soft_cap", &Kernels::soft_cap)
      .def("softmax", &Kernels::softmax)
      .def("total", &Kernels::total)
      .def("threshold", &Kernels::threshold)
      .def_prop_ro("threads", &Kernels::threads)
      .def_prop_ro("has_fixed_point", &Kernels::has_fixed_point)
      .def("pack_fixed_bfloat16", &Kernels::pack_fixed_bfloat16,
           nb::call_guard<nb::gil_scoped_release>())
      .def("pack_codes", &Kernels::pack_codes)
      .def("read_memory", &Kernels::read_memory, nb::call_guard<nb::gil_scoped_release>())
      .def("do_arithmetic", &Kernels::do_arithmetic, nb::call_guard<nb::gil_scoped_release>());
}

void bind_exchange(nb::module_& m) {
  nb::exception<DeadlinePassed>(m, "DeadlinePassed", PyExc_TimeoutError);
  nb::class_<Exchange>(m, "Exchange")
      .def_static("region_bytes", &Exchange::region_bytes)
      .def("__init__",
           [](Exchange* self, uintptr_t region, int rank, int size, double timeout, double spin) {
             new (self) Exchange(at(region), rank, size, timeout, spin);
           })
      .def_rw("timeout", &Exchange::timeout)
      .def("sum",
           [](Exchange* self, uintptr_t x, Index width) {
             return Operation{[=](Index rows, const Batch*) { self->sum(at(x), rows * width); }};
           })
      .def("gather_columns",
           [](Exchange* self, uintptr_t x, std::size_t stride, uintptr_t out,
              std::vector<std::size_t> widths, Index groups) {
             return Operation{[=](Index rows, const Batch*) {
               self->gather_columns(at(x), stride, at(out), widths, rows * groups);
             }};
           })
      .def(
          "gather",
          [](Exchange& self, uintptr_t x, uintptr_t out, std::size_t bytes) {
            self.gather(at(x), at(out), bytes);
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def(
          "broadcast",
          [](Exchange& self, uintptr_t x, std::size_t bytes) { self.broadcast(at(x), bytes); },
          nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace shardline

NB_MODULE(_kernels, m) {
  nb::set_leak_warnings(false);  // a model lives until its process ends
  shardline::bind_arguments(m);
  shardline::bind_kernels(m);
  shardline::bind_exchange(m);
}
