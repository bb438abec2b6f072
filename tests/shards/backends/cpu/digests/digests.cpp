// Prints a digest of each operation's results, on inputs that are the same on any processor.
// It needs no Python, so it runs under an emulator. Without an argument it lists the builds.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <random>

#include "instruction_sets.h"

using namespace shardline;

namespace {

using Floats = std::vector<float>;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Layout {
  const char* name;
  Format format;
  bool in_blocks;
};
constexpr Layout kLayouts[] = {
    {"float32", Format::float32, false},  // the first three are those of caches too
    {"bfloat16", Format::bfloat16, false},
    {"float16", Format::float16, false},
    {"int8", Format::int8, false},
    {"four_bit", Format::four_bit, true},
    {"fixed_bfloat16", Format::fixed_bfloat16, true},
    {"fixed_four_bit", Format::fixed_four_bit, true},
};

// Between them, these have every kind of code and of factor.
struct Grouped {
  const char* name;
  Values values;
  int bits, zero, group_steps;
  Scale scale_type;
  bool zeros, minimums, supers;
};
constexpr Grouped kGrouped[] = {
    {"2 bits", Values::integer, 2, 0, 1, Scale::uint4, false, true, true},
    {"3 bits", Values::integer, 3, 4, 1, Scale::int8, false, false, true},
    {"4 bits", Values::integer, 4, 0, 4, Scale::float16, true, false, false},
    {"5 bits", Values::integer, 5, 0, 2, Scale::int8, false, true, true},
    {"6 bits", Values::integer, 6, 32, 1, Scale::int8, false, false, true},
    {"8 bits", Values::integer, 8, 128, 2, Scale::bfloat16, false, false, false},
    {"mxfp4", Values::codebook, 4, 0, 2, Scale::float8_e8m0fnu, false, false, false},
    {"nvfp4", Values::codebook, 4, 0, 1, Scale::float8_e4m3fn, false, false, true},
    {"codebook", Values::codebook, 4, 0, 3, Scale::float32, false, false, false},
    {"float8_e4m3fn", Values::float8_e4m3fn, 8, 0, 4, Scale::float32, false, false, false},
    {"float8_e5m2", Values::float8_e5m2, 8, 0, 4, Scale::float32, false, false, false},
};

class Digests {
 public:
  explicit Digests(const InstructionSet& kernels) : kernels_(kernels) {}

  void print() {
    for (const Layout& layout : kLayouts) products(layout);
    for (int i = 0; i < 3; ++i) attention(kLayouts[i]);
    activations();
    norms();
    attention({"float8_e4m3fn", Format::float8_e4m3fn, false});
    attention({"float8_e5m2", Format::float8_e5m2, false});
    for (const Grouped& layout : kGrouped) {
      for (const bool indexed : {false, true}) grouped_products(layout, indexed);
    }
    recurrences();
    attention_options();
    mixtures();
    adapters();
    logits();
    for (const Layout& layout : kLayouts) wide_products(layout);
    for (Grouped layout : kGrouped) {
      layout.group_steps = std::min(layout.group_steps, 2);
      for (const bool indexed : {false, true}) grouped_products(layout, indexed, true);
    }
    for (const auto& [name, digest] : digests_) std::printf("%016llx %s\n", digest, name.c_str());
  }

 private:
  // FNV-1a.
  void record(const std::string& name, const void* data, std::size_t size) {
    auto& digest = digests_.try_emplace(name, 0xcbf29ce484222325).first->second;
    for (std::size_t i = 0; i < size; ++i) {
      digest = (digest ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
    }
  }

  // Processors give a NaN different signs and payloads.
  void record(const std::string& name, Floats values) {
    for (float& value : values) value = std::isnan(value) ? NAN : value;
    record(name, values.data(), values.size() * sizeof(float));
  }

  // The standard fixes the engine's output, but not that of its distributions.
  Floats floats(Index count, float size = 1) {
    Floats values(count);
    for (float& value : values) {
      const float unit = static_cast<int32_t>(random_()) * 0x1p-31f;
      value = size * unit / (1 << random_() % 4);
    }
    return values;
  }

  std::vector<uint16_t> bfloat16s(Index count) {
    std::vector<uint16_t> values(count);
    for (uint16_t& value : values) value = (random_() & 0x87ff) + 0x3700;  // over 16 powers of two
    return values;
  }

  std::vector<std::byte> panels_of(Format format, Index panels, Index inputs) {
    std::vector<std::byte> bytes;
    const auto append = [&](const auto& values) {
      const auto* first = reinterpret_cast<const std::byte*>(values.data());
      bytes.insert(bytes.end(), first, first + values.size() * sizeof values[0]);
    };
    const auto append_codes = [&](Index count) {
      while (count--) bytes.push_back(static_cast<std::byte>(random_()));
    };
    const Index weights = panels * kPanelWidth * inputs, blocks = panels * inputs / kScaleBlock;
    switch (format) {
      case Format::float32:
        append(floats(weights));
        break;
      case Format::bfloat16:
      case Format::float16:  // the same bits are moderate numbers in both
        append(bfloat16s(weights));
        break;
      case Format::int8:
        append_codes(weights);
        break;
      case Format::four_bit:
      case Format::fixed_four_bit:
        for (Index block = 0; block < blocks; ++block) {
          append_codes(kPanelWidth * kScaleBlock / 2);
          append(floats(kPanelWidth));
        }
        break;
      case Format::fixed_bfloat16: {
        auto rows = bfloat16s(weights);
        rows[3 * inputs] = 0x7f80, rows[12 * inputs + 1] = 0xffc0;  // an infinity and a NaN
        std::fill_n(&rows[5 * inputs], kScaleBlock, 0x0003);        // subnormal numbers
        bytes.resize(blocks * kPanelWidth * (kScaleBlock * 12 / 8 + 2));
        kernels_.pack_fixed_bfloat16(rows.data(), panels, inputs, bytes.data());
        record("pack fixed_bfloat16", bytes.data(), bytes.size());
        break;
      }
      default:
        break;
    }
    return bytes;
  }

  void products(const Layout& layout) {
    int turn = 0;
    for (const Index blocks : {1, 3, 13}) {
      for (const Index outputs : {15, 32, 49}) {
        const bool gated = ++turn % 2;
        const Index inputs = blocks * kScaleBlock - (layout.in_blocks ? 0 : 7 * turn % 64);
        const Index pair = gated ? kPanelWidth : 2 * kPanelWidth;
        const Index panels = (outputs + pair - 1) / pair * 2;
        const auto weights = panels_of(layout.format, panels, inputs);
        const Floats bias = floats(panels * kPanelWidth), codebook = floats(16);
        const Floats scales = floats(panels * kPanelWidth, 0.01f);
        const Matrix matrix{layout.format,
                            outputs,
                            inputs,
                            gated,
                            weights.data(),
                            turn % 3 ? bias.data() : nullptr,
                            layout.format == Format::int8 ? scales.data() : nullptr,
                            codebook.data()};
        for (const Index rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 21, 32, 101}) {
          Floats x = floats(rows * inputs), out(rows * outputs);
          const float unusual[] = {300, 1e-41f, 3e38f, kInfinity, NAN};
          if (rows > 4) x[random_() % x.size()] = unusual[rows % 5];
          if (rows > 8) std::fill_n(&x[inputs], inputs, rows % 2 ? 0 : 1e-39f);
          const auto activation = static_cast<Activation::Function>((rows + turn) % 4);
          kernels_.linear(pool_, {&matrix, 1, false}, activation, x.data(), out.data(), rows);
          record(std::string("linear ") + layout.name, out);
        }
        std::vector<int32_t> ids(outputs + 4);
        std::iota(ids.begin(), ids.end(), 0);
        Floats out(ids.size() * inputs);
        kernels_.embed(pool_, {&matrix, 1, false}, 2, ids.data(), out.data(), ids.size());
        record(std::string("embed ") + layout.name, out);
      }
    }
  }

  // Moderate numbers of that type.
  void fill_factors(Scale type, std::byte* to, Index count) {
    if (type == Scale::float32) {
      std::memcpy(to, floats(count).data(), count * sizeof(float));
    } else if (type == Scale::float16 || type == Scale::bfloat16) {
      std::memcpy(to, bfloat16s(count).data(), count * sizeof(uint16_t));
    } else {
      const bool is_float = type == Scale::float8_e4m3fn || type == Scale::float8_e8m0fnu;
      while (count--) *to++ = static_cast<std::byte>(is_float ? 110 + random_() % 16 : random_());
    }
  }

  void grouped_products(const Grouped& layout, bool indexed, bool int8 = false) {
    constexpr Index kPanels = 4, kOutputs = 50, kSteps = 41, kInputs = kSteps * kGroupStep - 8;
    constexpr Index kRoom = kSteps * kPanelWidth * sizeof(float);  // for one kind of factor
    std::vector<Run> runs;
    for (int32_t step = 0, group = 0; step < kSteps; step += layout.group_steps, ++group) {
      runs.push_back(
          {step, std::min<int32_t>(layout.group_steps, kSteps - step), group, group / 8});
    }
    std::vector<int32_t> order(kSteps * kGroupStep, -1);
    for (Index i = 0; i < kInputs; ++i) order[i] = i * 5 % kInputs;
    const Index start = kSteps * kGroupStep * kPanelWidth * layout.bits / 8;
    const auto place = [&](bool present, int kind) { return present ? start + kind * kRoom : 0; };
    const Grouping grouping{layout.values,
                            layout.bits,
                            layout.zero,
                            layout.scale_type,
                            Scale::float16,
                            layout.supers && indexed,
                            start + 5 * kRoom,
                            start,
                            place(layout.zeros, 1),
                            place(layout.minimums, 2),
                            place(layout.supers, 3),
                            place(layout.supers && layout.minimums, 4),
                            static_cast<Index>(runs.size()),
                            kSteps,
                            runs.data(),
                            indexed ? order.data() : nullptr};

    std::vector<std::byte> panels(kPanels * grouping.panel_bytes);
    std::vector<uint8_t> codes(2 * kPanelWidth * kInputs);
    int64_t source_rows[kPanelWidth];
    std::iota(source_rows, source_rows + kPanelWidth, 0);
    const bool floats8 = layout.bits == 8 && layout.values != Values::integer;
    for (Index panel = 0; panel < kPanels; ++panel) {
      std::byte* to = &panels[panel * grouping.panel_bytes];
      for (uint8_t& code : codes) code = random_() & (floats8 ? 0xbf : 0xff);  // finite
      kernels_.pack_codes(grouping, codes.data(), &codes[codes.size() / 2], source_rows, kInputs,
                          grouping.order, to);
      to += start;
      for (const Scale type :
           {layout.scale_type, Scale::int8, layout.scale_type, Scale::float16, Scale::float16}) {
        fill_factors(type, to, kSteps * kPanelWidth);
        to += kRoom;
      }
    }
    if (!int8) record("pack grouped", panels.data(), panels.size());

    const Floats fp4 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const Floats codebook = layout.scale_type == Scale::float32 ? floats(16) : fp4;
    const Matrix exact{Format::grouped, kOutputs, kInputs,         false,    panels.data(),
                       nullptr,         nullptr,  codebook.data(), &grouping};
    Matrix parts[] = {exact, exact};
    parts[1].format = int8 ? Format::grouped_a8 : Format::fixed_grouped;
    for (const Index rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 32}) {
      Floats x = floats(rows * kInputs), out(rows * 2 * kOutputs);
      const float unusual[] = {300, 1e-41f, 3e38f, kInfinity, NAN};
      if (rows > 4) x[random_() % x.size()] = unusual[rows % 5];
      if (rows > 8) std::fill_n(&x[kInputs], kInputs, rows % 2 ? 0 : 1e-39f);
      const bool gated = rows == 32;
      kernels_.linear(pool_, {parts, 2, gated}, gated ? Activation::silu : Activation::none,
                      x.data(), out.data(), rows);
      record(std::string(int8 ? "linear int8 " : "linear grouped ") + layout.name, out);
    }
    if (int8) return;
    const int32_t ids[] = {0, 7, 29, 49, 50, 99, 100};
    Floats out(std::size(ids) * kInputs);
    kernels_.embed(pool_, {parts, 2, false}, 0, ids, out.data(), std::size(ids));
    record("embed grouped", out);
  }

  void activations() {
    Floats x = floats(4000, 130), weights(2 * kPanelWidth, 1), out(x.size() + 5);
    x.insert(x.end(), {0.0f, 1e-40f, kInfinity, -kInfinity, NAN});
    const auto* panels = reinterpret_cast<const std::byte*>(weights.data());
    const Matrix matrix{Format::float32, 1, 1, false, panels, nullptr, nullptr, nullptr};
    for (const auto activation : {Activation::silu, Activation::gelu, Activation::gelu_tanh}) {
      kernels_.linear(pool_, {&matrix, 1, false}, activation, x.data(), out.data(), x.size());
      record("activations", out);
    }
  }

  void norms() {
    for (const Index width : {1, 4, 7, 8, 12, 16, 24, 31, 64, 579, 2048}) {
      for (const bool centered : {false, true}) {
        const Floats weight = floats(width), bias = floats(width), x = floats(9 * width);
        Floats residual = floats(9 * width), out(9 * width);
        const Norm norm{weight.data(), centered ? bias.data() : nullptr, 1e-5f, centered};
        kernels_.add_norm(pool_, norm, width, x.data(), residual.data(), out.data(), 9);
        record("add_norm", out);
        record("add_norm", residual);
      }
    }
  }

  // One sequence, through a cache of that shape which starts out full of NaNs.
  void attend_in_chunks(const std::string& name, const Attention& settings, Cache cache,
                        const int32_t* table, const std::vector<int32_t>& chunks) {
    const Index kv_heads = cache.kv_heads, size = cache.head_size;
    const Index floats_of_block = kPanelWidth * kv_heads * (2 * size + kPanelWidth);
    std::vector<std::byte> data(cache.blocks * floats_of_block * sizeof(float), std::byte{0xff});
    cache.data = data.data();
    int32_t context = 0;
    for (const int32_t rows : chunks) {
      std::vector<int32_t> positions, slots, span_ends(rows, context + rows / 2);
      for (int32_t row = 0; row < rows; ++row, ++context) {
        positions.push_back(context);
        slots.push_back(table[context / kPanelWidth] * kPanelWidth + context % kPanelWidth);
      }
      const int32_t starts[] = {0, rows};
      const Batch batch{1,      cache.blocks, positions.data(), slots.data(),
                        starts, &context,     table,            span_ends.data()};
      Floats qkv = floats(rows * (settings.heads + (settings.latent ? 1 : 2) * kv_heads) * size, 4);
      Floats out(rows * settings.heads * (settings.latent ? settings.latent : size));
      kernels_.attend(pool_, settings, cache, batch, qkv.data(), out.data(), rows);
      record(name, out);
    }
  }

  void attention(const Layout& layout) {
    struct Shape {
      Index heads, kv_heads, size, half, window;
      float soft_cap;
      bool normed;
    };
    constexpr Shape kShapes[] = {{9, 3, 64, 32, 0, 0, false},
                                 {2, 2, 48, 0, 0, 0, false},
                                 {5, 1, 21, 5, 0, 50, true},
                                 {4, 2, 128, 64, 21, 0, true},
                                 {13, 1, 2, 1, 32, 0.5, false}};
    constexpr Index kBlocks = 10, kTokens = kBlocks * kPanelWidth;
    constexpr int32_t kTable[kBlocks] = {7, 2, 9, 0, 4, 5, 1, 8, 3, 6};
    for (const Shape& shape : kShapes) {
      const Floats cos = floats(kTokens * shape.half), sin = floats(kTokens * shape.half);
      const Floats weight = floats(shape.size, 3);
      const Norm norm{shape.normed ? weight.data() : nullptr, nullptr, 1e-6f, false};
      const Rotary rotary{cos.data(), sin.data(), kTokens, shape.half};
      const Attention settings{shape.heads, 0.3f, shape.window, shape.soft_cap, rotary, norm, norm};
      attend_in_chunks(std::string("attend ") + layout.name, settings,
                       {layout.format, kBlocks, shape.kv_heads, shape.size, nullptr}, kTable,
                       {1, 37, 2, 3, 1, 4, 5, 6, 7, 8, 1, 9, 10, 11, 12, 30, 1});
    }
  }

  // One sequence, in chunks of several lengths, with whole panels and a narrow one.
  void recurrences() {
    random_.seed(0);
    constexpr Index kHeads = 4, kGroups = 2, kKey = 22, kValue = 37, kTaps = 4;
    constexpr Index kWidth = kHeads * kValue, kChannels = 2 * kGroups * kKey + kWidth;
    for (const bool delta_rule : {false, true}) {
      const Floats filter = floats(kTaps * kChannels), bias = floats(kChannels);
      const Floats rate{-0.01f, -0.3f, -1, -40}, scalars = floats(2 * kHeads, 3);
      const Recurrence layer{delta_rule,  kHeads,      kGroups,          kKey,
                             kValue,      kTaps,       filter.data(),    bias.data(),
                             rate.data(), &scalars[0], &scalars[kHeads], 0,
                             kInfinity};
      const Index inputs = kWidth + kChannels + kHeads * (delta_rule ? 2 : 1);
      const GatedNorm norm{bias.data(), 1e-5f, !delta_rule, kWidth, inputs, kWidth / kGroups, 0, 1};
      Floats tails((kTaps - 1) * kChannels), heads(kWidth * kKey);
      int32_t read = -1;
      for (const int32_t rows : {2, 37, 1, 1, 5}) {
        std::vector<int32_t> writes(rows, -1);
        writes.back() = 0;
        const int32_t starts[] = {0, rows};
        const Batch batch{1, 1, nullptr, writes.data(), starts, nullptr, &read};
        Floats x = floats(rows * inputs, 6), y(rows * kWidth), out(rows * kWidth);
        kernels_.recur(pool_, layer, {1, tails.data(), heads.data()}, batch, x.data(), y.data(),
                       rows);
        kernels_.gated_norm(pool_, norm, y.data(), x.data(), nullptr, out.data(), rows);
        record(delta_rule ? "recur by the delta rule" : "recur as Mamba-2", out);
        read = 0;
      }
    }
  }

  // One sequence, as a prompt in two chunks and then a decode.
  void attention_options() {
    constexpr Index kHeads = 5, kSize = 40, kHalf = 4, kBlocks = 3, kTokens = kBlocks * kPanelWidth;
    constexpr Index kFarthest = 9;
    constexpr int32_t kTable[kBlocks] = {2, 0, 1};
    const Floats cos = floats(kTokens * kHalf), sin = floats(kTokens * kHalf);
    const Floats weight = floats(kSize, 3), sinks = floats(kHeads, 3), gains = floats(kTokens, 2);
    const Floats distance_bias = floats(kHeads * (2 * kFarthest + 1), 3);
    const Attention plain{kHeads, 0.3f, 0, 0, {cos.data(), sin.data(), kTokens, kHalf}, {}, {}};
    std::map<std::string, Attention> cases;
    const auto with = [&](const char* name) -> Attention& { return cases[name] = plain; };
    with("a latent").latent = kSize - 2 * kHalf;
    with("sinks").sinks = sinks.data();
    with("a norm of values").value_norm = {weight.data(), nullptr, 1e-6f, false};
    with("spans").sees = Attention::span;
    Attention &chunks = with("chunks"), &gained = with("gains"), &biased = with("a distance bias");
    chunks.chunked = true, chunks.window = 12;
    gained.gains = gains.data(), gained.gain_count = kTokens;
    biased.distance_bias = distance_bias.data(), biased.farthest = kFarthest;

    for (const auto& [name, settings] : cases) {
      attend_in_chunks("attend with " + name, settings,
                       {Format::bfloat16, kBlocks, 1, kSize, nullptr}, kTable, {21, 13, 1});
    }
  }

  void mixtures() {
    constexpr Index kCount = 6, kChosen = 2, kWidth = 64, kInner = 21;
    const Floats up_weights = floats(kCount * 4 * kPanelWidth * kWidth);
    const Floats down_weights = floats(kCount * kWidth * kInner);
    const auto matrix = [&](const Floats& all, Index i, Index outputs, Index inputs, bool gated) {
      const auto* panels = reinterpret_cast<const std::byte*>(&all[i * all.size() / kCount]);
      return Matrix{Format::float32, outputs, inputs, gated, panels, nullptr, nullptr, nullptr};
    };
    Matrix up_matrices[kCount], down_matrices[kCount];
    Stack ups[kCount], downs[kCount];
    for (Index i = 0; i < kCount; ++i) {
      up_matrices[i] = matrix(up_weights, i, kInner, kWidth, true);
      down_matrices[i] = matrix(down_weights, i, kWidth, kInner, false);
      ups[i] = {&up_matrices[i], 1, false}, downs[i] = {&down_matrices[i], 1, false};
    }
    const Floats correction = floats(kCount), scales = floats(kCount);
    const std::pair<Routing, Activation> cases[] = {
        {{kCount, kChosen, 1, 1, true, false, 1, nullptr, scales.data()}, Activation::relu2},
        {{kCount, kChosen, 3, 2, false, true, 2.5f, correction.data(), nullptr},
         {Activation::clamped_swiglu, 1.702f, 2}}};
    for (const auto& [routing, activation] : cases) {
      for (const Index rows : {1, 3, 50}) {
        const Floats logits = floats(rows * kCount, 5), gates = floats(rows, 5);
        Floats x = floats(rows * kWidth), weights(rows * kChosen);
        Floats inner(rows * kChosen * kInner), out(rows * kWidth);
        std::vector<int32_t> chosen(rows * kChosen);
        const Routes routes{kChosen, chosen.data(), weights.data()};
        kernels_.route(pool_, routing, logits.data(), routes, rows);
        record("route", chosen.data(), chosen.size() * sizeof(int32_t));
        record("route", weights);
        const Experts experts{ups, downs, kCount, activation, routing.sigmoid};
        kernels_.experts_up(pool_, experts, routes, x.data(), inner.data(), rows);
        kernels_.experts_down(pool_, experts, routes, inner.data(), out.data(), rows);
        record("experts", out);
        kernels_.add_gated(pool_, kWidth, x.data(), out.data(), gates.data(), rows);
        kernels_.multiply_rows(pool_, kWidth, x.data(), out.data(), 1, rows);
        record("add_gated and multiply_rows", x);
        out.resize(rows * kChosen * kWidth);
        kernels_.linear_by_head(pool_, down_matrices, kChosen, inner.data(), out.data(), rows);
        record("linear_by_head", out);
      }
    }
  }

  // Two adapters of a gated matrix, one of which leaves the gates alone.
  void adapters() {
    constexpr Index kInputs = 37, kOutputs = 21, kRank = 32, kRows = 12;
    constexpr Index kPieceBytes = kRank * (kInputs + 2 * kPanelWidth) * sizeof(uint16_t);
    constexpr LoraPiece kPieces[] = {{0, kOutputs, 0}, {kOutputs, kOutputs, kPieceBytes}};
    constexpr int32_t kRanks[] = {32, 5, 0, 17};
    constexpr int32_t kSlots[kRows] = {1, -1, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0};
    const Floats scales = floats(4), x = floats(kRows * kInputs);
    const auto weights = bfloat16s(4 * kPieceBytes / sizeof(uint16_t));
    const auto* data = reinterpret_cast<const std::byte*>(weights.data());
    const Lora lora{Format::bfloat16, kInputs, true,          2,   2 * kPieceBytes, kRank, 2,
                    kPieces,          kRanks,  scales.data(), data};
    Floats y = floats(kRows * 2 * kOutputs), out(kRows * kOutputs);
    kernels_.add_lora(pool_, lora, Activation::silu, kSlots, x.data(), y.data(), out.data(), kRows);
    record("add_lora", out);
  }

  // Their rows are taken in slices, and a task has several pairs of panels.
  void wide_products(const Layout& layout) {
    constexpr Index kPanels = 66, kOutputs = kPanels * kPanelWidth - 5;
    const Index inputs = 33 * kScaleBlock + (layout.in_blocks ? 0 : 3);
    const auto weights = panels_of(layout.format, kPanels, inputs);
    const Floats codebook = floats(16);
    const Matrix matrix{layout.format,  kOutputs, inputs,  false,
                        weights.data(), nullptr,  nullptr, codebook.data()};
    for (const Index rows : {1, 61}) {
      Floats x = floats(rows * inputs), out(rows * kOutputs);
      kernels_.linear(pool_, {&matrix, 1, false}, Activation::none, x.data(), out.data(), rows);
      record("wide linear", out);
    }
  }

  void logits() {
    constexpr Index kRows = 3;
    constexpr float kShares[kRows] = {0, 0.5f, 0.99f};
    for (const Index width : {1, 7, 16, 300, 5003}) {
      Floats x = floats(kRows * width, 60), out(x.size()), each(kRows);
      kernels_.soft_cap(pool_, width, 30, x.data(), kRows);
      record("soft_cap", x);
      if (width > 1) x[1] = -kInfinity;
      for (const bool log : {true, false}) {
        kernels_.softmax(pool_, width, log, x.data(), out.data(), kRows);
        record("softmax", out);
      }
      kernels_.total(pool_, width, out.data(), each.data(), kRows);
      record("total", each);
      kernels_.threshold(pool_, width, x.data(), out.data(), kShares, each.data(), kRows);
      record("threshold", each);
    }
  }

  const InstructionSet& kernels_;
  Pool pool_{2, 0};
  std::mt19937 random_;
  std::map<std::string, unsigned long long> digests_;
};

}  // namespace

int main(int count, char** arguments) {
  for (const auto& [name, kernels] : instruction_sets()) {
    // The one build without fixed point, for x86-64 without FMA, has results of its own.
    if (!kernels->pack_fixed_bfloat16) continue;
    if (count == 1) {
      std::puts(name.c_str());
    } else if (name == arguments[1]) {
      Digests(*kernels).print();
    }
  }
}
