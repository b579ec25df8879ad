#pragma once

#include <memory>

namespace rondo {

class Update;

/// Updates parameters in host memory, on the CPU, when it is given to `Pipeline::step`. It may be
/// changed or destroyed while a step is under way.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  double lr() const { return lr_; }
  /// For the steps asked for from now on.
  void set_lr(double lr);

 protected:
  explicit Optimizer(double lr) { set_lr(lr); }

 private:
  friend std::shared_ptr<Update> next_update(Optimizer& optimizer);
  virtual std::shared_ptr<Update> make_update() = 0;

  double lr_ = 0;
};

}  // namespace rondo
