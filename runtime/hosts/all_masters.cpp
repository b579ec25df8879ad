#include "rondo/runtime/hosts/all_masters.h"

#include <algorithm>

namespace rondo {

void read_all_masters(Cluster& cluster, const Shards& shards,
                      const std::vector<NamedParameter>& parameters,
                      const std::function<void(const WeightReader&)>& use) {
  std::vector<std::byte> own;
  const auto answer = [&](const Json& request, void* out) {
    const Parameter& parameter = parameters.at(request[0]).parameter;
    const ParameterState& state = state_of(parameter);
    const Range wanted{request[1], request[2]};
    const DType dtype = request[3];
    const auto width = static_cast<std::int64_t>(size_of(dtype));
    const std::vector<int> zeros(cluster.size());
    Messenger::Layout sent{zeros, zeros};
    Messenger::Layout received = sent;
    for (int rank = 0; rank < cluster.size(); ++rank) {
      const Range part =
          shards.range_of(*state.block(), rank).moved_by(-state.offset()).within(wanted);
      const auto bytes = static_cast<int>(part.size() * width);
      received.offsets[rank] = static_cast<int>((part.begin - wanted.begin) * width);
      received.sizes[rank] = cluster.is_lead() ? bytes : 0;
      if (rank != cluster.rank() || bytes == 0) continue;
      own.resize(sent.sizes.front() = bytes);
      read_weights(parameter, part.begin, part.size(), own.data(), dtype);
    }
    cluster.all_to_all(Channel::control, own.data(), sent, out, received);
  };

  if (!cluster.is_lead()) {
    std::byte nothing{};
    for (Json request; !(request = cluster.from_lead({})).is_null();) answer(request, &nothing);
    return;
  }
  try {
    use([&](const Parameter& parameter, std::int64_t first, std::int64_t count, void* out,
            DType dtype) {
      const auto found = std::ranges::find(parameters, parameter, &NamedParameter::parameter);
      answer(cluster.from_lead({found - parameters.begin(), first, first + count, dtype}), out);
    });
  } catch (...) {
    cluster.from_lead({});
    throw;
  }
  cluster.from_lead({});
}

}  // namespace rondo
