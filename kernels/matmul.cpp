#include "rondo/kernels/matmul.h"

#include <algorithm>

#include "rondo/kernels/broadcast.h"

namespace rondo {
namespace {

// cuBLAS picks its algorithm by the workspace's size, so that depends on the shape alone. The
// bounds are the least that cuBLAS documents as safe, and what it recommends for Hopper.
std::int64_t workspace_bytes(const Matmul& product) {
  return static_cast<std::int64_t>(std::clamp(product.flops() / 256, 16.0 * 1024, 32.0 * 1048576));
}

// Of [batch, ., .] tensors, either of which may be stored transposed.
Tensor product_of(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b,
                  Tensor c = {}) {
  const std::int64_t m = a.size(transpose_a ? 2 : 1);
  const std::int64_t n = b.size(transpose_b ? 1 : 2);
  if (!c.defined()) c = empty({a.size(0), m, n}, a.dtype());
  matmul({.dtype = a.dtype(),
          .m = m,
          .n = n,
          .k = a.size(transpose_a ? 1 : 2),
          .a = {address_of(a), a.size(2), transpose_a},
          .b = {address_of(b), b.size(2), transpose_b},
          .c = address_of(c),
          .c_stride = n,
          .c_dtype = a.dtype(),
          .batch = a.size(0)});
  return c;
}

// [batch, m, k] times [batch, k, n].
Tensor batched_product(const Tensor& a, const Tensor& b) {
  Tensor c = empty({a.size(0), a.size(1), b.size(2)}, a.dtype());
  // Each input is kept only for the other's gradient.
  const std::array kept{requires_grad(b) ? a : Tensor(), requires_grad(a) ? b : Tensor()};
  record({&a, &b}, {&c}, [kept](Gradients& gradients) {
    const Tensor& dc = gradients.of_output();
    if (gradients.wants(0)) gradients.add(0, product_of(dc, false, kept[1], true));
    if (gradients.wants(1)) gradients.add(1, product_of(kept[0], true, dc, false));
  });
  return product_of(a, false, b, false, c);
}

Shape joined(Shape first, const Shape& last) {
  first.insert(first.end(), last.begin(), last.end());
  return first;
}

}  // namespace

void matmul(Matmul product) {
  if (product.batch == 0 || product.m == 0 || product.n == 0) return;
  Context& context = Context::current();
  Stream& stream = context.stream();
  if (product.k == 0) {
    if (!product.accumulate)
      stream.zero(product.c, product.batch * product.m * product.n * size_of(product.c_dtype));
    return;
  }
  const Tensor workspace = empty({workspace_bytes(product)}, DType::uint8);
  product.is_decoding = context.options().is_decoding;
  product.workspace = address_of(workspace);
  product.workspace_bytes = workspace.bytes();
  // Weights' gradients are fp32 results, so this never takes them in.
  if (product.c_dtype == DType::fp16) {
    product.sums_in_fp16 |= context.options().fp16_accumulation;
    if (!context.skips_kernels()) context.count_flops({.fp16 = product.flops()});
  }
  launch(product);
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  check_present("matmul", b);
  check_elements("matmul", a, {&b});
  const auto batch_of = [](const Tensor& x) {
    return Shape(x.shape().begin(), x.shape().end() - std::min(x.rank(), 2));
  };
  const auto broadcasts = [](std::int64_t x, std::int64_t y) { return x == y || x == 1 || y == 1; };
  const Shape a_batch = batch_of(a);
  const Shape b_batch = batch_of(b);
  const auto shared = static_cast<std::int64_t>(std::min(a_batch.size(), b_batch.size()));
  RONDO_CHECK(
      a.rank() > 0 && b.rank() > 0 && a.size(-1) == b.size(b.rank() > 1 ? -2 : 0) &&
          std::equal(a_batch.end() - shared, a_batch.end(), b_batch.end() - shared, broadcasts),
      "matmul: the shapes {} and {} cannot be multiplied", to_string(a.shape()),
      to_string(b.shape()));
  const std::int64_t m = a.rank() > 1 ? a.size(-2) : 1;
  const std::int64_t k = a.size(-1);
  const std::int64_t n = b.rank() > 1 ? b.size(-1) : 1;
  const Shape batch = broadcast_shapes("matmul", a_batch, b_batch);
  const std::int64_t count = numel(batch);
  Shape shape = batch;
  if (a.rank() > 1) shape.push_back(m);
  if (b.rank() > 1) shape.push_back(n);

  // With one matrix on the right, all of a's rows go through one product.
  if (numel(b_batch) == 1) {
    const Tensor rows = reshape(a, {1, count * m, k});
    return reshape(batched_product(rows, reshape(b, {1, k, n})), shape);
  }
  const Tensor left = reshape(expand(a, joined(batch, {m, k})), {count, m, k});
  const Tensor right = reshape(expand(b, joined(batch, {k, n})), {count, k, n});
  return reshape(batched_product(left, right), shape);
}

}  // namespace rondo
