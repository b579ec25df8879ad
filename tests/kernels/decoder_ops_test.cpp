// The families' ops that have no gradient: choosing experts, the cache, and packed weights.

#include "rondo/kernels/decoder_ops.h"

#include <cmath>

#include "rondo/core/eager.h"
#include "rondo/core/parameter_block.h"
#include "rondo/core/safetensors.h"
#include "rondo/tests/kernels/harness.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

Indices ints_of(const Tensor& tensor) {
  const Tensor copy = download(tensor);
  return {copy.elements<std::int32_t>().begin(), copy.elements<std::int32_t>().end()};
}

class DecoderOps : public InContext {};

TEST_P(DecoderOps, ChooseTheBestExpertsAndTheFirstOfThoseThatTie) {
  for (const std::int32_t experts : {5, 33, 128}) {
    constexpr std::int64_t kTokens = 11;
    std::vector<float> scores(kTokens * experts);
    Indices expected;
    for (std::int64_t token = 0; token < kTokens; ++token) {
      std::vector<std::pair<double, std::int32_t>> order;
      for (std::int32_t expert = 0; expert < experts; ++expert) {
        const bool is_nan = token == 1 || (token == 2 && expert % 2 == 0);
        const double score = token == 0 ? 0 : std::round(9 * noise(token, expert));
        scores[token * experts + expert] = is_nan ? NAN : static_cast<float>(score);
        order.emplace_back(is_nan ? 99 : -score, expert);
      }
      std::ranges::sort(order);
      for (int j = 0; j < 4; ++j) expected.push_back(order[j].second);
    }
    EXPECT_EQ(ints_of(choose_experts(upload(Tensor::from(scores, {kTokens, experts})), 4)),
              expected);
  }
}

TEST_P(DecoderOps, OrderTheCopiesByExpertAndThenByToken) {
  const Routing routing = route(upload(Tensor::from(Indices{3, 0, 0, 1, 1, 3}, {3, 2})), 5);
  EXPECT_EQ(ints_of(routing.offsets), (Indices{0, 2, 4, 4, 6, 6}));
  EXPECT_EQ(ints_of(routing.tokens), (Indices{0, 1, 1, 2, 0, 2}));
  EXPECT_EQ(ints_of(routing.experts), (Indices{0, 0, 1, 1, 3, 3}));
  EXPECT_EQ(ints_of(routing.copies), (Indices{4, 0, 1, 2, 3, 5}));
  EXPECT_EQ(ints_of(to_dtype(routing.mask, DType::int32)),
            (Indices{1, 0, 0, 1, 0, 1, 1, 0, 0, 0, 0, 1, 0, 1, 0}));
}

TEST_P(DecoderOps, AttendToTheCacheAsToTheWholeRow) {
  const Indices offsets = {0, 1, 71};
  const Indices chosen = {0, 1, 8, 70};  // tokens, of which the last sees two turns of keys
  Indices slots(71);
  for (int i = 0; i < 71; ++i) slots[i] = i == 0 ? 75 : i + 1;
  for (const auto& [heads, window, has_sinks] :
       {std::tuple(Heads{4, 2, 6}, 0, false), {{2, 1, 70}, 5, true}, {{1, 1, 256}, 0, true}}) {
    for (const DType dtype : kDtypes) {
      Problem problem{dtype, {random_array({{71, heads.qkv_width()}, 2}, dtype, 0)}};
      if (has_sinks) problem.inputs.push_back(random_array({{heads.query}, 3}, dtype, 1));
      const Array whole = reference::attention(problem, offsets, heads, window).outputs[0];
      Array expected({4, whole.shape[1]});
      for (std::int64_t i = 0; i < expected.size(); ++i)
        expected[i] = whole[chosen[i / whole.shape[1]] * whole.shape[1] + i % whole.shape[1]];

      const Tensor qkv = to_tensor(problem.inputs[0], dtype);
      const Tensor cache = empty({77, 2L * heads.key_value * heads.size}, dtype);
      const auto on_device = [](const Indices& values) { return upload(Tensor::from(values)); };
      store_keys(cache, qkv, on_device(slots), heads);
      on_each_instruction_set([&, heads = heads, window = window] {
        const Tensor out = attend_to_cache(
            index_select(qkv, 0, on_device(chosen)), cache, on_device({75, 2, 9, 71}),
            on_device({0, 0, 7, 69}), heads,
            {window, problem.inputs.size() > 1 ? to_tensor(problem.inputs[1], dtype) : Tensor()});
        EXPECT_TRUE(is_close(download(out), expected, {dtype}));
      });
    }
  }
}

TEST_P(DecoderOps, MultiplyAFewRowsWhileDecoding) {
  for (const DType dtype : kDtypes) {
    const Problem problem{dtype,
                          {random_array({{3, 37}}, dtype, 0), random_array({{263, 37}}, dtype, 1),
                           random_array({{263}}, dtype, 2)}};
    const Context decoding(Context::current().stream(), Context::current().allocator(),
                           {.is_decoding = true});
    on_each_instruction_set([&] {
      const Tensor y =
          linear(to_tensor(problem.inputs[0], dtype), to_tensor(problem.inputs[1], dtype),
                 to_tensor(problem.inputs[2], dtype));
      EXPECT_TRUE(is_close(download(y), reference::linear(problem).outputs[0], {dtype}));
    });
  }
}

// Frozen matrices that are fused, packed, and bound on the current device.
class Packed final : public Module {
 public:
  static std::shared_ptr<Packed> make(const std::vector<Shape>& shapes, WeightFormat format,
                                      DType dtype) {
    auto packed = std::make_shared<Packed>();
    std::vector<std::pair<std::string, Shape>> parts;
    parts.reserve(shapes.size());
    for (const Shape& shape : shapes) parts.emplace_back(std::to_string(parts.size()), shape);
    packed->whole = packed->add_fused_parameter(parts, {.stddev = 1});
    pack(packed->parameters(), format);
    lay_out({packed}, dtype);
    return packed;
  }

  template <class Body>
  void bound(const Body& body) const {
    ParameterBlock& block = *state_of(whole).block();
    const Binding binding{&block, upload(block.weights())};
    const Context context(Context::current().stream(), Context::current().allocator(),
                          {.bindings = {&binding, 1}});
    body();
  }

  Parameter whole;
};

TEST_P(DecoderOps, ExpandNf4ToTorchaosValues) {
  const auto file = SafetensorsReader::open_file(fixtures_dir() / "nf4.safetensors");
  const std::vector<float> weights = floats_of(file.read(*file.find("weights")));
  const std::vector<float> expected = floats_of(file.read(*file.find("expanded")));
  const auto packed = Packed::make({{64, 512}}, WeightFormat::nf4, DType::fp32);
  const Parameter part = packed->parameters()[0];
  write_packed(part, [&](std::int64_t first, std::int64_t count, float* out) {
    std::copy_n(&weights[first], count, out);
  });
  EXPECT_LT(packed_bytes(part).size(), 0.517 * 64 * 512);
  packed->bound([&] {
    const std::vector<float> found = floats_of(part);
    for (std::size_t i = 0; i < expected.size(); ++i) ASSERT_NEAR(found[i], expected[i], 1e-6) << i;
  });
}

TEST(Nf4, KeepsZerosAndOneScaleAndShowsNaN) {
  const auto packed = Packed::make({{2, 64}}, WeightFormat::nf4, DType::fp32);
  const Parameter part = packed->parameters()[0];
  for (const float value : {0.0F, -3.0F, NAN}) {
    write_packed(part, [&](std::int64_t, std::int64_t count, float* out) {
      std::fill_n(out, count, value);
    });
    for (const float found : floats_of(part.read()))
      ASSERT_TRUE(std::isnan(value) ? std::isnan(found) : found == value) << found;
  }
  EXPECT_THROW(part.set_trainable(true), InputError);
  EXPECT_THROW(part.write(part.read()), InputError);
}

TEST_P(DecoderOps, ExpandFusedPartsOfAnySizeAsTheHostReadsThem) {
  for (const WeightFormat format : {WeightFormat::bf16, WeightFormat::fp16, WeightFormat::nf4}) {
    for (const DType dtype : kDtypes) {
      const auto packed = Packed::make({{8, 24}, {704, 24}, {16, 24}, {16, 24}}, format, dtype);
      initialize({packed}, dtype, 0);
      packed->bound([&] {
        EXPECT_TRUE(same_bits(download(packed->whole), packed->whole.read().to(dtype)));
        const Parameter last = packed->parameters().back();
        EXPECT_TRUE(same_bits(download(last), last.read().to(dtype)));
      });
    }
  }
}

TEST_P(DecoderOps, ExpandMxfp4AsItIsPublished) {
  for (const DType dtype : kDtypes) {
    const auto packed = Packed::make({{3, 32, 5}}, WeightFormat::mxfp4, dtype);
    const std::span bytes = packed_bytes(packed->parameters()[0]);
    std::vector<float> expected;
    for (int i = 0; i < 480; ++i) {
      const int code = i * 7 % 17 % 16;
      const int exponent = 120 + i / 32;
      bytes[i / 2] |= code << i % 2 * 4;
      bytes[240 + i / 32] = exponent;
      // One bit of sign, two of exponent and one of mantissa.
      const float size =
          code % 8 < 2 ? code % 2 * 0.5F : std::ldexp(1 + code % 2 * 0.5F, code % 8 / 2 - 1);
      expected.push_back(std::ldexp(code < 8 ? size : -size, exponent - 127));
    }
    packed->bound([&] {
      const Weights weights(packed->whole);
      EXPECT_EQ(floats_of(weights.expand(1, 2)),
                std::vector(expected.begin() + 160, expected.end()));
      EXPECT_EQ(floats_of(transpose(weights.expand(0, 3), 1, 2)), floats_of(packed->whole.read()));
      // Bench's new tensors are NaN.
      const Tensor offsets = upload(Tensor::from(Indices{0, 4, 4, 5}));
      const std::vector<float> some =
          floats_of(weights.expand(0, 3, {address_of<std::int32_t>(offsets), 160}));
      for (int i = 0; i < 480; ++i)
        ASSERT_TRUE(i / 160 == 1 ? std::isnan(some[i]) : some[i] == expected[i]) << i;
    });
  }
}

TEST(PackedExperts, AreExpandedAFewAtATimeWhenTheyAreLarge) {
  constexpr std::int64_t kIn = 8192;
  constexpr std::int64_t kOut = 4097;
  const auto packed = Packed::make({{kOut, kIn}, {kOut, kIn}}, WeightFormat::nf4, DType::bf16);
  float value = 0;
  for (const Parameter& part : packed->parameters()) {
    ++value;
    write_packed(part, [&](std::int64_t, std::int64_t count, float* out) {
      std::fill_n(out, count, value);
    });
  }
  const Eager eager({packed});
  const Routing routing = route(Tensor::from(Indices{1, 0, 1}, {3, 1}), 2);
  const Tensor bias = Tensor::from(std::vector<float>{0, 128}, {2, 1}).to(DType::bf16);
  const std::vector<float> y =
      floats_of(expert_linear(full({3, kIn}, DType::bf16, 1), routing, Weights(packed->whole),
                              {.bias = expand(bias, {2, kOut})}));
  for (std::int64_t i = 0; i < 3 * kOut; ++i) ASSERT_EQ(y[i], i < kOut ? kIn : 2 * kIn + 128) << i;
}

INSTANTIATE_ON_EACH_DEVICE(DecoderOps);

}  // namespace
}  // namespace rondo::test
