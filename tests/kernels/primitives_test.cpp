// The kernels that are not differentiable ops: conversions, sums, matmul and finish_gradient.

#include <bit>
#include <cmath>
#include <thread>

#include "rondo/core/elementwise.h"
#include "rondo/core/launch.h"
#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/relay.h"
#include "rondo/kernels/gradient_norm.h"
#include "rondo/kernels/matmul.h"
#include "rondo/tests/kernels/harness.h"

namespace rondo::test {
namespace {

class Primitive : public InContext {};

constexpr std::int64_t kCounts[] = {0, 1, 7, 1031, 70001};

// What the 16 bits mean, by IEEE 754's definition.
float decode(int bits, DType dtype) {
  const int fraction_bits = dtype == DType::bf16 ? 7 : 10;
  const int top_exponent = 0x7FFF >> fraction_bits;
  const int exponent = (bits & 0x7FFF) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
  double value = std::ldexp(significand, std::max(exponent, 1) - top_exponent / 2 - fraction_bits);
  if (exponent == top_exponent) value = fraction == 0 ? HUGE_VAL : NAN;
  return static_cast<float>(bits >> 15 != 0 ? -value : value);
}

// The tensor's elements, decoded without the code under test.
std::vector<float> decoded(const Tensor& tensor) {
  const Tensor host = download(tensor);
  if (host.dtype() == DType::fp32) return floats_of(host);
  std::vector<float> values(host.numel());
  for (std::int64_t i = 0; i < host.numel(); ++i)
    values[i] = decode(address_of<std::uint16_t>(host)[i], host.dtype());
  return values;
}

void expect_rounded(const Tensor& actual, const std::vector<float>& exact) {
  const std::vector<float> values = decoded(actual);
  ASSERT_EQ(values.size(), exact.size());
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const double expected = rounded(exact[i], actual.dtype());
    const bool same = values[i] == expected && std::signbit(values[i]) == std::signbit(expected);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(values[i]) : same)
        << "element " << i << ": " << exact[i] << " became " << values[i] << " in "
        << to_string(actual.dtype()) << ", expected " << expected;
  }
}

TEST_P(Primitive, CastsEverySixteenBitValue) {
  for (const DType from : {DType::bf16, DType::fp16}) {
    const Tensor all = Tensor::zeros({1 << 16}, from);
    std::vector<float> exact(all.numel());
    for (int bits = 0; bits < all.numel(); ++bits) {
      address_of<std::uint16_t>(all)[bits] = bits;
      exact[bits] = decode(bits, from);
    }
    on_each_instruction_set([&] {
      for (const DType to : kDtypes) expect_rounded(cast(upload(all), to), exact);
    });
  }
}

TEST_P(Primitive, CastRoundsEveryTieToEvenAndKeepsNan) {
  for (const DType to : {DType::bf16, DType::fp16}) {
    // The first two NaNs become infinity and zero if they are rounded like numbers.
    std::vector<float> values{std::bit_cast<float>(0x7F800001U),
                              std::bit_cast<float>(0xFFFFFFFFU),
                              NAN,
                              HUGE_VALF,
                              -HUGE_VALF,
                              1e30F,
                              -1e-30F};
    for (int bits = 1; std::isfinite(decode(bits, to)); ++bits) {
      const float value = decode(bits, to);
      const float half_step = (value - decode(bits - 1, to)) / 2;
      const bool is_last = std::isinf(decode(bits + 1, to));
      for (const float tie : {value - half_step, is_last ? value + half_step : value})
        values.insert(values.end(),
                      {tie, -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, HUGE_VALF)});
    }
    on_each_instruction_set(
        [&] { expect_rounded(cast(upload(Tensor::from(values)), to), values); });
  }
}

TEST_P(Primitive, FillsAnySize) {
  for (const DType dtype : kDtypes) {
    for (const std::int64_t count : kCounts) {
      expect_rounded(full({count}, dtype, 0.3F), std::vector<float>(count, 0.3F));
      expect_rounded(zeros({count}, dtype), std::vector<float>(count, 0));
    }
  }
}

TEST_P(Primitive, SumsMixedDtypesInPlaceAndRoundsOnce) {
  for (const DType a_dtype : kDtypes) {
    for (const DType b_dtype : kDtypes) {
      for (const std::int64_t count : kCounts) {
        const Array a = random_array({{count}}, a_dtype, 1);
        const Array b = random_array({{count}}, b_dtype, 2);
        std::vector<float> sums(count);
        for (std::int64_t i = 0; i < count; ++i)
          sums[i] = static_cast<float>(a[i].value + b[i].value);
        const Tensor out = to_tensor(a, a_dtype);
        sum_into(out, out, to_tensor(b, b_dtype));
        expect_rounded(out, sums);
      }
    }
  }
}

TEST_P(Primitive, CastAtAnOddAddressLeavesItsNeighboursAlone) {
  on_each_instruction_set([] {
    for (const DType to : {DType::bf16, DType::fp16}) {
      for (const std::int64_t count : {1, 5, 17, 43}) {
        const Tensor from = full({64}, DType::fp32, 2);
        const Tensor out = full({64}, to, 1);
        launch(Cast{DType::fp32, address_of(view(from, 1, {count})), to,
                    address_of(view(out, 3, {count})), count});
        std::vector<float> expected(64, 1);
        std::fill_n(expected.begin() + 3, count, 2);
        expect_rounded(out, expected);
      }
    }
  });
}

double finished_squares(const Tensor& sum, const Tensor& gradient) {
  const Tensor squares = empty({}, DType::fp64);
  finish_gradient(sum, gradient, squares);
  return download(squares).elements<double>()[0];
}

TEST_P(Primitive, FinishGradientSumsTheSquaresOfWhatItStores) {
  for (const DType dtype : kDtypes) {
    for (const std::int64_t count : kCounts) {
      const Tensor sum = to_tensor(random_array({{count}}, DType::fp32, 1), DType::fp32);
      const std::vector<float> exact = floats_of(sum);
      double expected = 0;
      for (const float value : exact) expected += std::pow(rounded(value, dtype), 2);

      const Tensor gradient = empty({count}, dtype);
      const double squares = finished_squares(sum, gradient);
      EXPECT_NEAR(squares, expected, expected * count * 0x1p-53);
      expect_rounded(gradient, exact);
      if (dtype == DType::fp32) {
        EXPECT_EQ(finished_squares(sum, sum), squares);
      }
      expect_rounded(sum, exact);
    }
  }
}

TEST_P(Primitive, FinishGradientReportsOverflow) {
  const auto squares_with = [](float last, DType dtype) {
    std::vector<float> values(9001, 0);
    values.back() = last;
    return finished_squares(upload(Tensor::from(values)), empty({9001}, dtype));
  };
  for (const DType dtype : kDtypes) {
    EXPECT_TRUE(std::isnan(squares_with(NAN, dtype)));
    EXPECT_EQ(squares_with(-HUGE_VALF, dtype), HUGE_VAL);
    EXPECT_EQ(squares_with(0x1p100F, dtype), dtype == DType::fp16 ? HUGE_VAL : 0x1p200);
  }
}

struct Product {
  std::int64_t m, n, k;
  bool a_transposed, b_transposed;
  DType dtype, c_dtype;
  bool accumulate;
  std::int64_t gap = 3;
};

// Every matrix has a gap after each row, which must not count, and in c must not change.
void check_matmul(const Product& p, int inner_roundings = 0) {
  const auto stored = [&](std::int64_t rows, std::int64_t columns, bool transposed) {
    return Input{transposed ? Shape{columns, rows + p.gap} : Shape{rows, columns + p.gap}};
  };
  const Array a = random_array(stored(p.m, p.k, p.a_transposed), p.dtype, 1);
  const Array b = random_array(stored(p.k, p.n, p.b_transposed), p.dtype, 2);
  Array c = random_array(stored(p.m, p.n, false), p.c_dtype, 3);
  const Tensor tensors[] = {to_tensor(a, p.dtype), to_tensor(b, p.dtype), to_tensor(c, p.c_dtype)};
  matmul({p.dtype,
          p.m,
          p.n,
          p.k,
          {address_of(tensors[0]), a.shape[1], p.a_transposed},
          {address_of(tensors[1]), b.shape[1], p.b_transposed},
          address_of(tensors[2]),
          c.shape[1],
          p.c_dtype,
          p.accumulate});

  for (std::int64_t i = 0; i < p.m; ++i) {
    for (std::int64_t j = 0; j < p.n; ++j) {
      Real sum = p.accumulate ? c[i * c.shape[1] + j] : 0;
      for (std::int64_t k = 0; k < p.k; ++k) {
        sum += a[p.a_transposed ? k * a.shape[1] + i : i * a.shape[1] + k] *
               b[p.b_transposed ? j * b.shape[1] + k : k * b.shape[1] + j];
      }
      c[i * c.shape[1] + j] = sum;
    }
  }
  EXPECT_TRUE(is_close(tensors[2], c, {p.dtype, inner_roundings}))
      << p.m << " x " << p.n << " x " << p.k << " of " << to_string(p.dtype) << " into "
      << to_string(p.c_dtype) << ", transposed " << p.a_transposed << p.b_transposed
      << ", accumulate " << p.accumulate;
}

TEST_P(Primitive, MultipliesInEveryLayout) {
  // The last has whole panels, so on the CPU an fp32 c holds its own sums, over two passes.
  const Shape sizes[] = {{1, 1, 1},   {23, 37, 5},  {401, 9, 3},
                         {2, 531, 4}, {5, 6, 4999}, {55, 64, 260}};
  for (const Shape& size : sizes) {
    for (const DType dtype : kDtypes) {
      for (int flags = 0; flags < 16; ++flags) {
        check_matmul({size[0], size[1], size[2], (flags & 1) != 0, (flags & 2) != 0, dtype,
                      (flags & 4) != 0 ? DType::fp32 : dtype, (flags & 8) != 0});
      }
    }
  }
}

TEST_P(Primitive, MultipliesDeepProductsOfSeveralTiles) {
  check_matmul({3, 260, 4100, false, false, DType::bf16, DType::bf16, false});
  check_matmul({200, 5, 6200, true, true, DType::fp16, DType::fp32, true});
}

TEST_P(Primitive, Fp16AccumulationTouchesOnlyFp16ResultsOnACard) {
  const Context& outer = Context::current();
  const Context context(outer.stream(), outer.allocator(), {.fp16_accumulation = true});
  for (const DType dtype : kDtypes) {
    for (int flags = 0; flags < 16; ++flags) {
      const DType c_dtype = (flags & 4) != 0 ? DType::fp32 : dtype;
      // A tensor core rounds the sum after 8 terms or more, and 36 such errors add up like 6.
      // With strides that are no multiples of 8, cuBLAS may do without, and round after each term.
      check_matmul(
          {24, 40, 288, (flags & 1) != 0, (flags & 2) != 0, dtype, c_dtype, (flags & 8) != 0, 8},
          on_cuda() && c_dtype == DType::fp16 ? 6 : 0);
    }
  }
}

INSTANTIATE_ON_EACH_DEVICE(Primitive);

// Six tiles, of which some or all are cut into pieces. The lower ones are the shorter.
TEST(MatmulOnTheCpu, HasTheSameBitsForAnyNumberOfThreads) {
  constexpr std::int64_t kRows = 1543, kColumns = 528, kDepth = 7;
  const Array a = random_array({{kRows, kDepth}}, DType::fp32, 1);
  const Array b = random_array({{kDepth, kColumns}}, DType::fp32, 2);
  Array expected = random_array({{kRows, kColumns}}, DType::fp32, 3);
  const Array before = expected;
  for (std::int64_t i = 0; i < kRows * kColumns; ++i) {
    for (std::int64_t k = 0; k < kDepth; ++k)
      expected[i] += a[i / kColumns * kDepth + k] * b[k * kColumns + i % kColumns];
  }
  const auto floats = [](const Array& array) {
    std::vector<float> values;
    for (const Real& real : array.values) values.push_back(static_cast<float>(real.value));
    return values;
  };
  std::vector<float> first;
  for (const int threads : {1, 2, 4, 64}) {
    ThreadPool pool(threads);
    const ThreadPool::Scope scope(pool);
    const std::vector<float> left = floats(a), right = floats(b);
    std::vector<float> c = floats(before);
    Matmul{
        DType::fp32, kRows,    kColumns,    kDepth, {left.data(), kDepth}, {right.data(), kColumns},
        c.data(),    kColumns, DType::fp32, true}
        .cpu();
    if (first.empty()) first = c;
    EXPECT_TRUE(c == first) << threads << " threads";
  }
  EXPECT_TRUE(is_close(Tensor::from(first, expected.shape), expected, {DType::fp32}));
}

// The first task is the slowest, and each later one has a slot fewer, as in attention.
TEST(Relay, KeepsTheTasksInOrderAtEverySlot) {
  constexpr int kTasks = 4;
  Relay relay(kTasks);
  const auto run_leg = [&](int task) {
    const Relay::Leg leg(relay, task);
    float* digits = leg.sums(16);
    for (int slot = 0; slot < kTasks - task; ++slot) {
      leg.move_to(slot);
      std::this_thread::sleep_for(std::chrono::milliseconds(kTasks - task));
      digits[slot] = (task == 0 ? 0 : 10 * digits[slot]) + static_cast<float>(task + 1);
    }
  };
  {
    std::jthread threads[kTasks];
    for (int task = 0; task < kTasks; ++task) threads[task] = std::jthread(run_leg, task);
  }
  const float* digits = Relay::Leg(relay, 0).sums(16);
  EXPECT_EQ(std::vector(digits, digits + kTasks), (std::vector<float>{1234, 123, 12, 1}));
}

TEST(CpuDevices, RunKernelsAtTheSameTime) {
  const auto run_some = [](std::vector<Results>& results) {
    Bench bench("cpu");
    for (const Case& test : all_cases())
      results.push_back(run(test, make_problem(test, DType::bf16), bench));
  };
  std::vector<Results> alone;
  run_some(alone);
  std::vector<std::vector<Results>> together(3);
  {
    std::vector<std::jthread> threads;
    threads.reserve(together.size());
    for (auto& results : together) threads.emplace_back([&] { run_some(results); });
  }
  for (const auto& results : together) {
    for (std::size_t i = 0; i < alone.size(); ++i) {
      EXPECT_TRUE(same_bits(results[i].outputs[0], alone[i].outputs[0])) << all_cases()[i].name;
      EXPECT_TRUE(same_bits(results[i].gradients[0], alone[i].gradients[0])) << all_cases()[i].name;
    }
  }
}

}  // namespace
}  // namespace rondo::test
