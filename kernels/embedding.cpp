#include "rondo/kernels/embedding.h"

#include "rondo/core/sparse_gradient.h"
#include "rondo/kernels/operands.h"
#include "rondo/kernels/ops.h"

namespace rondo {
namespace {

void embedding_backward(Gradients& gradients, const Tensor& table, const Tensor& ids,
                        std::int32_t padding_id) {
  const Tensor& dy = gradients.of_output();
  const std::int64_t width = table.size(1);
  if (const Variable& variable = *gradients.variable(0); variable.sparse_sink != nullptr) {
    const std::span<const std::int32_t> rows = ids.elements<std::int32_t>();
    for (std::int64_t i = 0; i < ids.numel(); ++i) {
      if (rows[i] == padding_id) continue;
      variable.sparse_sink->add(variable.sparse_offset + rows[i] * width,
                                element_at(address_of(dy), dy.dtype(), i * width), dy.dtype(),
                                width);
    }
    return;
  }
  const Tensor dtable = gradients.sink(0, table);
  launch(EmbeddingBackward{dy.dtype(), address_of(dy), address_of<std::int32_t>(ids),
                           address_of<float>(dtable), ids.numel(), table.size(0), width,
                           padding_id});
}

}  // namespace

Tensor embedding(const Tensor& table, const Tensor& ids, std::int32_t padding_id) {
  check_floats("embedding", table);
  check_indices("embedding", "ids", ids);
  RONDO_CHECK(table.rank() == 2, "embedding: the table has the shape {}, expected two dimensions",
              to_string(table.shape()));
  if (ids.on_host()) {
    for (const std::int32_t id : ids.elements<std::int32_t>()) {
      RONDO_CHECK(id >= 0 && id < table.size(0),
                  "embedding: the id {} is outside the table's {} rows", id, table.size(0));
    }
  }
  Shape shape = ids.shape();
  shape.push_back(table.size(1));
  Tensor out = empty(std::move(shape), table.dtype());
  record({&table}, {&out},
         [=](Gradients& gradients) { embedding_backward(gradients, table, ids, padding_id); });
  launch(GatherRows{table.dtype(), address_of(table), address_of<std::int32_t>(ids),
                    address_of(out), ids.numel(), table.size(0), table.size(1)});
  return out;
}

}  // namespace rondo
