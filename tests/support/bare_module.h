#pragma once

#include "rondo/core/module.h"

namespace rondo::test {

/// A module that a test fills from outside.
struct BareModule : Module {
  using Module::add_fused_parameter;
  using Module::add_module;
  using Module::add_parameter;
  using Module::share_parameter;
};

}  // namespace rondo::test
