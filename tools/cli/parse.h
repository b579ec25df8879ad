#pragma once

#include <CLI/CLI.hpp>

#include <optional>

namespace rondo::cli {

/// Parses the command line, after the flags of its --config file that it does not give itself.
/// Returns a status if there is nothing more to do, as after --help. A mistake is an InputError.
std::optional<int> parse(CLI::App& app, int argc, char** argv);

}  // namespace rondo::cli
