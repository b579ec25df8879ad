#include "rondo/kernels/arithmetic.h"
#include "rondo/kernels/reduce.h"
#include "rondo/kernels/select.h"
#include "rondo/kernels/slice.h"
#include "rondo/kernels/softmax.h"
#include "rondo/tools/bench/kernel_cases.h"

// On matrices of the residual stream's size.

namespace rondo::bench {
namespace {

std::uint8_t* mask(Operands& o, std::int64_t count, bool is_written) {
  float* words = is_written ? o.floats_out(ceil_div(count, 4)) : o.floats_in(ceil_div(count, 4));
  return reinterpret_cast<std::uint8_t*>(words);
}

ClassRows class_rows(Operands& o, std::int64_t rows, std::int64_t width) {
  return {o.dtype,
          o.in(rows * width),
          o.indices(rows, 7919, width),
          nullptr,
          reinterpret_cast<ClassRows::Summary*>(o.floats_in(3 * rows)),
          rows,
          width,
          -100,
          0};
}

}  // namespace

void add_op_cases(Cases& cases, const Shapes& shapes) {
  const auto add = [&](const std::string& name, std::function<void(Operands&)> prepare) {
    cases.push_back({name, std::move(prepare)});
  };
  const std::int64_t rows = shapes.tokens;
  const std::int64_t width = shapes.hidden;
  const std::int64_t count = rows * width;
  const Shape all{rows, width};

  // With no second shape, b is a number.
  const auto add_formula = [&](const std::string& name, Formula formula, const Shape& second = {}) {
    add("MapElements/" + name, [=](Operands& o) {
      o.time(MapElements{formula,
                         o.dtype,
                         {o.in(count), second.empty() ? nullptr : o.in(numel(second))},
                         {0, 0.5F},
                         o.out(count),
                         walk_of(all, {all, second})});
    });
  };
  add_formula("difference", Formula::difference, all);
  add_formula("product", Formula::product, all);
  add_formula("scaled", Formula::product);
  add_formula("sum_with_row", Formula::sum, {width});
  add_formula("quotient_by_column", Formula::quotient, {rows, 1});
  add_formula("relu", Formula::relu);
  add_formula("gelu", Formula::gelu);
  add_formula("gelu_gradient", Formula::gelu_gradient, all);
  add_formula("log_sigmoid", Formula::log_sigmoid);
  add_formula("log_sigmoid_gradient", Formula::log_sigmoid_gradient, all);

  add("SelectElements", [=](Operands& o) {
    o.time(SelectElements{o.dtype,
                          {o.in(count)},
                          {o.in(count)},
                          mask(o, count, false),
                          o.out(count),
                          walk_of(all, {all, all, all})});
  });
  add("CompareElements", [=](Operands& o) {
    o.time(CompareElements{{.less = true},
                           o.dtype,
                           {o.in(count)},
                           {o.in(count)},
                           mask(o, count, true),
                           walk_of(all, {all, all})});
  });
  add("ConvertElements", [=](Operands& o) {
    o.time(ConvertElements{DType::uint8, mask(o, count, false), o.dtype, o.out(count), count});
  });
  add("TransposeMatrices", [=](Operands& o) {
    o.time(TransposeMatrices{o.dtype, o.in(count), width, o.out(count), rows, rows, width, {}});
  });
  add("CountElements", [=](Operands& o) {
    o.time(CountElements{reinterpret_cast<std::int32_t*>(o.floats_out(count)), 0, 1, count});
  });
  // Rows of a matrix, and of each of many small ones.
  add("GatherElements", [=](Operands& o) {
    const Picks picks{o.indices(rows, 7919, rows), true, 1, rows, rows, width};
    o.time(GatherElements{o.dtype, o.in(count), o.out(count), picks});
  });
  add("GatherBackward", [=](Operands& o) {
    const Picks picks{o.indices(8, 3, 8), true, rows / 8, 8, 8, width};
    o.time(GatherBackward{o.floats_in(count), o.sums(count), picks});
  });

  const auto add_reduction = [&](const std::string& name, Reducer reducer, bool along_rows) {
    add("ReduceParts/" + name, [=](Operands& o) {
      ReduceParts pass{reducer,
                       o.dtype,
                       o.in(count),
                       nullptr,
                       nullptr,
                       nullptr,
                       along_rows ? rows : 1,
                       along_rows ? width : rows,
                       along_rows ? 1 : width};
      const std::int64_t results = pass.outer * pass.parts() * pass.inner;
      pass.out = o.floats_out(results);
      pass.indices = o.workspace<std::int32_t>(results);
      o.time(pass);
    });
  };
  add_reduction("sum_of_each_row", Reducer::sum, true);
  add_reduction("sum_of_each_column", Reducer::sum, false);
  add_reduction("max_of_each_row", Reducer::max, true);

  add("SoftmaxForward", [=](Operands& o) {
    o.time(SoftmaxForward{o.dtype, false, o.in(count), o.out(count), rows, width});
  });
  add("SoftmaxBackward", [=](Operands& o) {
    o.time(SoftmaxBackward{o.dtype, false, o.in(count), o.in(count), o.out(count), rows, width});
  });
  add("ClassLossForward", [=](Operands& o) {
    o.time(ClassLossForward{class_rows(o, rows, width), o.floats_out(rows), o.floats_out(rows)});
  });
  add("ClassLossBackward", [=](Operands& o) {
    o.time(ClassLossBackward{class_rows(o, rows, width), o.floats_in(rows), o.out(count)});
  });
}

}  // namespace rondo::bench
