#include "rondo/runtime/trace.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <future>

#include "rondo/core/device.h"
#include "rondo/core/json.h"
#include "rondo/runtime/timeline.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Timelines : public OnEachDevice {};
INSTANTIATE_ON_EACH_DEVICE(Timelines);

TEST_P(Timelines, SpansLieOnTheHostsClockInStreamOrder) {
  const auto device = make_device(GetParam());
  Stream &first = device->add_stream(), &second = device->add_stream();
  const auto block = device->allocate(1 << 20, first);
  Timeline timeline(true), disabled(false);
  const double before = steady_seconds();
  {
    Timeline::Span span(timeline, first, "first", Activity::forward, 3, 1, 5);
    const Timeline::Span ignored(disabled, first, "first", Activity::forward, 3, 1);
    first.zero(block->data(), 1 << 20);
    span.set_flops(7);
  }
  second.wait(first.record(Waiter::stream));
  {
    Timeline::Span span(timeline, second, "second", Activity::gradients_down, 4, -1, 9);
    second.zero(block->data(), 1 << 20);
  }
  second.synchronize();
  const double after = steady_seconds();

  const std::vector<Timing> timings = timeline.collect();
  ASSERT_EQ(timings.size(), 2);
  const auto fields = [](const Timing& t) {
    return std::tuple(t.track, t.activity, t.layer, t.micro_batch, t.bytes, t.flops);
  };
  EXPECT_EQ(fields(timings[0]), std::tuple("first", Activity::forward, 3, 1, 5UL, 7.0));
  EXPECT_EQ(fields(timings[1]), std::tuple("second", Activity::gradients_down, 4, -1, 9UL, 0.0));
  EXPECT_LE(before, timings[0].begin);
  EXPECT_LT(timings[0].begin, timings[0].end);
  EXPECT_LE(timings[0].end, timings[1].begin);
  // A GPU's clock may be late by as long as it took to read, which was part of the time measured.
  EXPECT_LE(timings[1].end, after + (on_cuda() ? after - before : 0));
  EXPECT_TRUE(timeline.collect().empty());
  EXPECT_TRUE(disabled.collect().empty());
}

TEST(Timeline, TimesTheWorkAndNotItsQueueingAndLeavesOutWhatFailed) {
  const auto device = make_device("cpu");
  auto& stream = static_cast<CpuStream&>(device->add_stream());
  HostStream host;
  Timeline timeline(true);
  std::promise<void> queued;
  double ran = 0;
  stream.run([opened = queued.get_future().share()] { opened.wait(); });
  {
    const Timeline::Span span(timeline, stream, "device", Activity::forward, 0, 0);
    stream.run([&] { ran = steady_seconds(); });
  }
  {
    const Timeline::Span span(timeline, stream, "device", Activity::forward, 1, 0);
    stream.run([] { throw Error("broken"); });
  }
  { const Timeline::Span span(timeline, host, "host", Activity::update, 0, -1); }
  queued.set_value();
  EXPECT_THROW(stream.synchronize(), Error);

  const std::vector<Timing> timings = timeline.collect();
  ASSERT_EQ(timings.size(), 2);
  EXPECT_EQ(timings[0].track, "host");
  EXPECT_LE(timings[0].end, timings[1].begin);
  EXPECT_LE(timings[1].begin, ran);
  EXPECT_LE(ran, timings[1].end);
}

TEST(TimingTable, SumsEachLayersMilliseconds) {
  const auto of = [](Activity activity, int layer, double milliseconds) {
    return Timing{.activity = activity, .layer = layer, .begin = 8, .end = 8 + milliseconds / 1e3};
  };
  const Timing timings[] = {
      of(Activity::update, 10, 7),         of(Activity::forward, 2, 1),
      of(Activity::forward, 2, 0.5),       of(Activity::recompute, 2, 2),
      of(Activity::backward, 2, 3),        of(Activity::weights_up, 10, 4),
      of(Activity::gradients_up, 10, 1),   of(Activity::gradients_down, 10, 6),
      of(Activity::activations_up, -1, 8), of(Activity::combine, 10, 1)};
  EXPECT_EQ(
      timing_table(timings),
      "layer (ms)      forward    recompute     backward    copies up  copies down       update\n"
      "         2        1.500        2.000        3.000        0.000        0.000        0.000\n"
      "        10        0.000        0.000        0.000        5.000        6.000        8.000\n"
      "     other        0.000        0.000        0.000        8.000        0.000        0.000\n"
      "     total        1.500        2.000        3.000       13.000        6.000        8.000\n");
}

class Traces : public testing::Test {
 protected:
  // From `begin` to `end` microseconds, on the thirtieth day of a run.
  Timing span(const std::string& track, double begin, double end) const {
    return {Activity::backward, 2, 1, 64, 1e9, later_ + begin / 1e6, later_ + end / 1e6, track};
  }
  std::vector<Json> events(const char* phase) const {
    std::vector<Json> found;
    for (const Json& event : parse_json(read_file(path_), "the trace")) {
      if (event.at("ph") == phase) found.push_back(event);
    }
    return found;
  }

  double later_ = steady_seconds() + 30 * 86400;
  TempDir folder_;
  std::filesystem::path path_ = folder_ / "trace.json";
};

TEST_F(Traces, AreWholeAfterEachCallWithNamedTracksAndNoPartialOverlap) {
  Trace trace(path_);
  EXPECT_TRUE(events("X").empty());
  trace.add(std::vector{span("cuda:0 compute", 0, 10), span("optimizer", 5, 6)}, "a\"}\\\n\xFF", 7);
  EXPECT_EQ(events("X").size(), 2);
  trace.add(std::vector{span("cuda:0 compute", 8, 20), span("cuda:0 compute", 12, 13)}, "b", 8);

  const std::vector<Json> spans = events("X");
  ASSERT_EQ(spans.size(), 4);
  EXPECT_EQ(spans[0].at("name"), "backward 2");
  EXPECT_EQ(spans[0].at("args"), (Json{{"pipeline", "a\"}\\\n\uFFFD"},
                                       {"step", 7},
                                       {"layer", 2},
                                       {"micro_batch", 1},
                                       {"bytes", 64},
                                       {"flops", 1e9}}));
  const double expected[][2] = {{0, 10}, {5, 1}, {10, 10}, {12, 1}};
  for (std::size_t i = 0; i < spans.size(); ++i) {
    const double begin = spans[i].at("ts").get<double>() - spans[0].at("ts").get<double>();
    EXPECT_NEAR(begin, expected[i][0], 0.126);
    EXPECT_NEAR(spans[i].at("dur").get<double>(), expected[i][1], 0.126);
  }
  const auto names_of = [&](const Json& span) {
    std::string names;
    for (const Json& event : events("M")) {
      const char* key = event.at("name") == "process_name" ? "pid" : "tid";
      if (event.at(key) == span.at(key))
        names += '/' + event.at("args").at("name").get<std::string>();
    }
    return names;
  };
  EXPECT_EQ(names_of(spans[1]), "/host/optimizer");
  EXPECT_EQ(names_of(spans[3]), "/cuda:0/cuda:0 compute");
}

TEST_F(Traces, EndWithAWarningAndStayWholeWhenTheDiskFills) {
  Trace trace(path_);
  trace.add(std::vector{span("optimizer", 0, 1)}, "", 1);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tight{std::filesystem::file_size(path_) + 50, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  trace.add(std::vector{span("optimizer", 1, 2)}, "", 2);
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  trace.add(std::vector{span("optimizer", 2, 3)}, "", 3);

  EXPECT_EQ(events("X").size(), 1);
  EXPECT_THAT(trace.take_warning(), AllOf(HasSubstr(path_.string()), HasSubstr("too large")));
  EXPECT_EQ(trace.take_warning(), "");
}

TEST_F(Traces, ReplaceOnlyAnOlderTraceAndRefuseABadPathAtOnce) {
  Trace(path_).add(std::vector{span("optimizer", 0, 1)}, "", 1);
  Trace(path_).flush();
  EXPECT_TRUE(events("X").empty());

  write_file(path_, "[1]");
  EXPECT_THAT(error_of([&] { Trace{path_}.flush(); }), HasSubstr("will not be overwritten"));
  EXPECT_EQ(read_file(path_), "[1]");
  EXPECT_THAT(error_of([&] { Trace(folder_ / "absent/t.json").flush(); }),
              AllOf(HasSubstr("absent/t.json"), HasSubstr("No such file")));
  EXPECT_THAT(error_of([&] { Trace(folder_.path()).flush(); }), HasSubstr("Is a directory"));
}

}  // namespace
}  // namespace rondo::test
