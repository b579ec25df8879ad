#include "rondo/kernels/swiglu.h"

#include "rondo/kernels/operands.h"
#include "rondo/kernels/ops.h"

namespace rondo {

Tensor swiglu(const Tensor& gate_up) {
  check_floats("swiglu", gate_up);
  RONDO_CHECK(gate_up.size(-1) % 2 == 0, "swiglu: the last dimension of {} must be even",
              to_string(gate_up.shape()));
  const std::int64_t rows = rows_of(gate_up);
  const std::int64_t width = gate_up.size(-1) / 2;

  Tensor y = empty(with_width(gate_up, width), gate_up.dtype());
  record({&gate_up}, {&y}, [=](Gradients& gradients) {
    Tensor dgate_up = empty(gate_up.shape(), gate_up.dtype());
    launch(SwigluBackward{gate_up.dtype(), address_of(gate_up), address_of(gradients.of_output()),
                          address_of(dgate_up), rows, width});
    gradients.add(0, std::move(dgate_up));
  });
  launch(SwigluForward{gate_up.dtype(), address_of(gate_up), address_of(y), rows, width});
  return y;
}

}  // namespace rondo
