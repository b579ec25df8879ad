// Hosts as threads of one process, so that ThreadSanitizer sees the exchange. tests/tools has the
// runs over MPI and NCCL.

#include <gmock/gmock.h>

#include <cstring>
#include <deque>
#include <future>
#include <set>

#include "rondo/optim/engine.h"
#include "rondo/runtime/hosts/exchange.h"
#include "rondo/runtime/scheduler.h"
#include "rondo/tests/runtime/toy_model.h"

namespace rondo::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Weights = std::vector<std::vector<float>>;

struct Network {
  static constexpr int kNotes = -1;

  std::mutex mutex;
  // By channel, sender and receiver.
  std::map<std::tuple<int, int, int>, std::deque<std::string>> queues;
};

class ThreadMessenger final : public Messenger {
 public:
  ThreadMessenger(Network& network, int rank, int size)
      : network_(network), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  Test all_to_all(Channel channel, const void* from, const Layout& sent, void* to,
                  const Layout& received) override {
    const auto id = static_cast<int>(channel);
    for (int rank = 0; rank < size_; ++rank) {
      const char* first = static_cast<const char*>(from) + sent.offsets[rank];
      send(id, rank, {first, first + sent.sizes[rank]});
    }
    return [=, this, next = 0]() mutable {
      for (std::optional<std::string> bytes; next < size_ && (bytes = take(id, next)); ++next) {
        EXPECT_EQ(bytes->size(), received.sizes[next]);
        std::ranges::copy(*bytes, static_cast<char*>(to) + received.offsets[next]);
      }
      return next == size_;
    };
  }
  Test all_gather(Channel channel, void* data, const Layout& layout) override {
    const Layout own{std::vector(size_, layout.sizes[rank_]),
                     std::vector(size_, layout.offsets[rank_])};
    return all_to_all(channel, data, own, data, layout);
  }
  void post(int to, const std::string& text) override { send(Network::kNotes, to, text); }
  std::optional<Note> take_note() override {
    for (int rank = 0; rank < size_; ++rank) {
      if (const auto text = take(Network::kNotes, rank)) return Note{rank, *text};
    }
    return std::nullopt;
  }
  void end() override {}

 private:
  void send(int channel, int to, std::string bytes) {
    const std::lock_guard lock(network_.mutex);
    network_.queues[{channel, rank_, to}].push_back(std::move(bytes));
  }
  std::optional<std::string> take(int channel, int from) {
    const std::lock_guard lock(network_.mutex);
    std::deque<std::string>& queue = network_.queues[{channel, from, rank_}];
    if (queue.empty()) return std::nullopt;
    std::string bytes = std::move(queue.front());
    queue.pop_front();
    return bytes;
  }

  Network& network_;
  int rank_, size_;
};

void on_hosts(int hosts, double timeout, const std::function<void(Cluster&)>& run) {
  Network network;
  std::vector<std::jthread> threads(hosts);
  for (int rank = 0; rank < hosts; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      Cluster cluster(std::make_unique<ThreadMessenger>(network, rank, hosts), {timeout});
      run(cluster);
    });
  }
}

struct Setting {
  DType dtype = DType::fp32;
  UpdateMode update = UpdateMode::exact;
  std::size_t bucket_bytes = 1 << 20;
  int steps = 4;
};

// Each host takes two of a step's six micro-batches, on as many devices as its rank and one more.
Weights train(Cluster& cluster, const Setting& setting) {
  ToyModel model({.dtype = setting.dtype, .tied_head = true, .frozen_gates = true});
  const Runtime runtime({.devices = std::string("cpu:0,1,2").substr(0, 5 + 2 * cluster.rank())});
  std::optional<Exchange> exchange;
  Pipeline pipeline(runtime, model.layers, {.update = setting.update});
  if (cluster.size() > 1) {
    exchange.emplace(make_mpi_link(cluster, setting.bucket_bytes),
                     Shards(model.parameters, cluster.size(), false),
                     workers_of(runtime)->threads());
    scheduler_of(pipeline).join_hosts(*exchange);
  }
  AnyOptimizer optimizer({{model.parameters, SGDOptions{.lr = 1e-2, .momentum = 0.9}}}, 1e-2);
  for (int step = 0; step < setting.steps; ++step) {
    std::mt19937 random(step);
    const ToyBatch batch = ToyModel::draw_batch(random, 6);
    ToyBatch own;
    for (int i = cluster.rank(); i < 6; i += cluster.size()) {
      own.inputs.push_back(batch.inputs[i]);
      own.labels.push_back(batch.labels[i]);
    }
    // Rounds widen the last host's gradients, and nobody else's.
    pipeline.forward_backward(own.inputs, own.labels, model.loss,
                              {.round_size = cluster.rank() == 2 ? 1 : 6});
    pipeline.step(optimizer);
  }
  pipeline.synchronize();
  Weights weights;
  for (const Parameter& parameter : model.parameters) {
    const ParameterState& state = state_of(parameter);
    const Tensor own = view(state.block()->weights(), state.offset(), state.shape).to(DType::fp32);
    weights.emplace_back(own.elements<float>().begin(), own.elements<float>().end());
  }
  return weights;
}

TEST(Hosts, TakeTheStepsOfOneWithAllTheMicroBatches) {
  for (const UpdateMode update : {UpdateMode::exact, UpdateMode::async}) {
    const Weights first = train(Cluster::alone(), {.update = update, .steps = 1});
    const Weights expected = train(Cluster::alone(), {.update = update});
    ASSERT_THAT(first[0], testing::Not(testing::Pointwise(testing::FloatNear(1e-4), expected[0])));
    on_hosts(3, 60, [&](Cluster& cluster) {
      const Weights found = train(cluster, {.update = update});
      for (std::size_t i = 0; i < expected.size(); ++i)
        EXPECT_THAT(found[i], testing::Pointwise(testing::FloatNear(1e-5), expected[i])) << i;
    });
  }
}

TEST(Hosts, EndWithTheSameBitsWhateverTheBuckets) {
  for (const auto& [dtype, update] :
       {std::pair(DType::bf16, UpdateMode::async), {DType::fp16, UpdateMode::exact}}) {
    std::mutex mutex;
    std::set<Weights> results;
    for (const std::size_t bucket_bytes : {1 << 10, 5 << 10, 1 << 20}) {
      on_hosts(3, 60, [&, setting = Setting{dtype, update, bucket_bytes}](Cluster& cluster) {
        Weights weights = train(cluster, setting);
        const std::lock_guard lock(mutex);
        results.insert(std::move(weights));
      });
    }
    EXPECT_EQ(results.size(), 1) << to_string(dtype);
  }
}

TEST(Hosts, ShareAnErrorAndGoOn) {
  on_hosts(3, 60, [](Cluster& cluster) {
    const auto refuse = [&] { RONDO_CHECK(cluster.rank() != 1, "no such file"); };
    EXPECT_THAT([&] { cluster.together(refuse); },
                ThrowsMessage<InputError>(testing::MatchesRegex("host 1 .*: no such file")));
    EXPECT_THAT(cluster.sum({1, 0.5 * cluster.rank()}), testing::ElementsAre(3, 1.5));
  });
}

TEST(Hosts, DoNotWaitForEverForOneThatIsStuckBetweenSteps) {
  std::promise<void> given_up;
  on_hosts(2, 0.15, [&](Cluster& cluster) {
    cluster.set_stepping(true);
    if (cluster.rank() == 1) return given_up.get_future().wait();
    EXPECT_THROW(cluster.any(false), Error);
    given_up.set_value();
  });
}

TEST(Hosts, AreStoppedAndNotFailedWhenOneIsCancelled) {
  on_hosts(2, 60, [](Cluster& cluster) {
    if (cluster.rank() == 1) return cluster.fail(std::make_exception_ptr(Cancelled("cancelled")));
    EXPECT_THROW(cluster.any(false), Cancelled);
  });
}

TEST(Hosts, GiveUpTheirStepsWhenOneFailsOrFallsSilent) {
  for (const bool tells : {true, false}) {
    on_hosts(3, tells ? 60 : 2, [&](Cluster& cluster) {
      if (cluster.rank() == 1) {
        if (tells) cluster.fail(std::make_exception_ptr(Error("its card is on fire")));
        return;
      }
      EXPECT_THAT([&] { train(cluster, {}); },
                  ThrowsMessage<Error>(testing::AllOf(
                      HasSubstr("host 1"), HasSubstr(tells ? "on fire" : "has not answered"))));
    });
  }
}

}  // namespace
}  // namespace rondo::test
