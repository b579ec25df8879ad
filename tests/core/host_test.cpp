// What core takes from the host: files, JSON, memory limits, threads and random numbers.

#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/core/parallel.h"
#include "rondo/core/random.h"
#include "rondo/core/system.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

TEST(File, CreatesAppendsAndReadsAtOffsets) {
  const TempDir dir;
  write_file(dir / "f", "something longer");
  write_file(dir / "f", "abc");
  File::append(dir / "f").write(std::string_view("d\0e", 3));
  EXPECT_EQ(read_file(dir / "f"), std::string("abcd\0e", 6));

  const File file = File::open(dir / "f");
  std::string part(2, ' ');
  file.read_at(2, part.data(), 2);
  EXPECT_EQ(part, "cd");
  EXPECT_THAT(error_of([&] { file.read_at(5, part.data(), 2); }), HasSubstr("early, at byte 6"));
}

TEST(File, ReadsAPipeToItsEnd) {
  int ends[2];
  ASSERT_EQ(::pipe(ends), 0);
  const std::string text(3000, 'x');
  ASSERT_EQ(::write(ends[1], text.data(), text.size()), 3000);
  ::close(ends[1]);
  EXPECT_EQ(read_file("/proc/self/fd/" + std::to_string(ends[0])), text);
  ::close(ends[0]);
}

TEST(File, ErrorsNameThePathAndTheReason) {
  const TempDir dir;
  EXPECT_THAT(error_of([&] { read_file(dir / "absent"); }),
              AllOf(StartsWith(dir / "absent"), HasSubstr("No such file")));
  EXPECT_THAT(error_of([&] { read_file(dir.path()); }), HasSubstr("this is a folder"));
  EXPECT_THAT(error_of<Error>([&] { write_file(dir / "no/f", ""); }),
              StartsWith((dir / "no/f").string() + ": cannot write"));
}

TEST(Json, KeepsTheOrderOfKeysAndSkipsAByteOrderMark) {
  EXPECT_EQ(parse_json("\xEF\xBB\xBF{\"b\": 1, \"a\": 2}", "text").dump(), R"({"b":1,"a":2})");
}

TEST(Json, ErrorsBeginWithTheOrigin) {
  EXPECT_THAT(error_of([] { parse_json("{\n\"a\": }", "rows.jsonl:7"); }),
              AllOf(StartsWith("rows.jsonl:7: not valid JSON"), HasSubstr("line 2")));
  for (const char* text : {"", "\"\xFF\"", "1e999", "{} {}"}) {
    EXPECT_THAT(error_of([&] { parse_json(text, "here"); }), StartsWith("here: "));
  }
  const TempDir dir;
  write_file(dir / "f.json", "[]");
  EXPECT_THAT(error_of([&] { read_json_object(dir / "f.json"); }),
              HasSubstr("f.json: expected a JSON object, found array"));
}

TEST(Json, RefusesDeepNestingButNotBracketsInStrings) {
  const std::string open(100000, '[');
  EXPECT_THAT(error_of([&] { parse_json(open + std::string(100000, ']'), "here"); }),
              HasSubstr("nested"));
  EXPECT_EQ(parse_json(R"(["\\", "\")" + open + "\"]", "here").size(), 2);
}

TEST(FormatBytes, UsesBinaryUnits) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(3 << 19), "1.5 MiB");
  EXPECT_EQ(format_bytes(2000ULL << 40), "2000.0 TiB");
}

class FakeRoot : public testing::Test {
 protected:
  FakeRoot() { put("proc/meminfo", "MemTotal: 900 kB\nMemFree: 1 kB\nMemAvailable:   100 kB\n"); }

  void put(const std::string& path, std::string_view contents) {
    std::filesystem::create_directories((root_ / path).parent_path());
    write_file(root_ / path, contents);
  }
  std::size_t available() const { return available_host_memory(root_.path()); }

  TempDir root_;
};

TEST_F(FakeRoot, TheTightestCgroupAboveTheProcessLimitsMemory) {
  put("proc/self/cgroup", "0::/outer/inner\n");
  put("sys/fs/cgroup/outer/inner/memory.max", "max\n");
  EXPECT_EQ(available(), 102400);
  put("sys/fs/cgroup/outer/memory.max", "50000\n");
  put("sys/fs/cgroup/outer/memory.stat", "anon_thp 7\nanon 10000\nfile 30000\n");
  EXPECT_EQ(available(), 40000);
  put("sys/fs/cgroup/memory.max", "5000\n");
  put("sys/fs/cgroup/memory.stat", "anon 6000\n");
  EXPECT_EQ(available(), 0);
}

TEST_F(FakeRoot, AVersion1CgroupLimitsMemory) {
  put("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/job\n");
  put("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "8192\n");
  put("sys/fs/cgroup/memory/job/memory.stat", "rss 1\ntotal_rss 192\ntotal_rss_huge 0\n");
  EXPECT_EQ(available(), 8000);
}

TEST_F(FakeRoot, ACgroupsNameMayHoldColons) {
  put("proc/self/cgroup", "0::/pod.slice:cri-containerd:abc\n");
  put("sys/fs/cgroup/pod.slice:cri-containerd:abc/memory.max", "4096\n");
  EXPECT_EQ(available(), 4096);
}

TEST_F(FakeRoot, OnlyAnNvidiaDisplayControllerIsACard) {
  EXPECT_FALSE(has_nvidia_card(root_.path()));
  put("sys/bus/pci/devices/a/vendor", "0x10de\n");
  put("sys/bus/pci/devices/a/class", "0x040300\n");
  put("sys/bus/pci/devices/b/vendor", "0x8086\n");
  put("sys/bus/pci/devices/b/class", "0x030000\n");
  EXPECT_FALSE(has_nvidia_card(root_.path()));
  put("sys/bus/pci/devices/a/class", "0x030200\n");
  EXPECT_TRUE(has_nvidia_card(root_.path()));
}

TEST_F(FakeRoot, WslShowsACardByItsDriver) {
  put("usr/lib/wsl/lib/libcuda.so.1", "");
  EXPECT_TRUE(has_nvidia_card(root_.path()));
}

TEST(ParallelFor, CutsTheSamePiecesForAnyThreadsAndRethrows) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    const ThreadPool::Scope scope(pool);
    std::vector<std::int64_t> ends(4);
    parallel_for(35, 10, [&](std::int64_t begin, std::int64_t end) { ends[begin / 10] += end; });
    EXPECT_THAT(ends, ElementsAre(10, 20, 30, 35));
    parallel_for(0, 10, [](std::int64_t, std::int64_t) { ADD_FAILURE(); });
    const auto body = [](std::int64_t begin, std::int64_t) { RONDO_CHECK(begin != 3, "three"); };
    EXPECT_EQ(error_of([&] { parallel_for(9, 1, body); }), "three");
  }
}

// The known answers that come with Random123.
TEST(Philox, GivesThePublishedAnswers) {
  EXPECT_THAT(philox(0, 0, 0), ElementsAre(0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8));
  EXPECT_THAT(philox(UINT64_MAX, UINT64_MAX, UINT64_MAX),
              ElementsAre(0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD));
  EXPECT_THAT(philox(0x299F31D0A4093822, 0x85A308D3243F6A88, 0x0370734413198A2E),
              ElementsAre(0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1));
}

TEST(RandomKey, ChildrenAndDrawsAllDiffer) {
  const RandomKey key(1);
  const std::set<std::uint64_t> draws = {key.bits(0),
                                         key.bits(1),
                                         RandomKey(2).bits(0),
                                         RandomKey(key.bits(0)).bits(0),
                                         key.child(0).bits(0),
                                         key.child(1).child(2).bits(0),
                                         key.child(2).child(1).bits(0),
                                         key.child("ab").bits(0),
                                         key.child("a").child("b").bits(0)};
  EXPECT_EQ(draws.size(), 9);
}

TEST(RandomKey, AnyPartOfANormalSequenceCanBeDrawnAlone) {
  std::vector<float> whole(16), part(6);
  RandomKey(3).normal(0, whole);
  for (int first = 0; first < 9; ++first) {
    RandomKey(3).normal(first, part);
    EXPECT_TRUE(std::equal(part.begin(), part.end(), whole.begin() + first)) << first;
  }
}

TEST(RandomKey, NormalNumbersAreNormalAndUncorrelated) {
  constexpr int kCount = 200000;
  std::vector<float> values(kCount);
  RandomKey(4).normal(0, values);
  const auto mean_of = [&](const auto& term) {
    double sum = 0;
    for (int i = 0; i < kCount; ++i) sum += term(i);
    return sum / kCount;
  };
  const auto four_errors = [](double variance) { return 4 * std::sqrt(variance / kCount); };
  EXPECT_NEAR(mean_of([&](int i) { return values[i]; }), 0, four_errors(1));
  EXPECT_NEAR(mean_of([&](int i) { return std::pow(values[i], 2); }), 1, four_errors(2));
  EXPECT_NEAR(mean_of([&](int i) { return std::pow(values[i], 4); }), 3, four_errors(96));
  for (int lag = 1; lag <= 4; ++lag) {
    EXPECT_NEAR(mean_of([&](int i) { return values[i] * values[(i + lag) % kCount]; }), 0,
                four_errors(1));
  }
  for (const double x : {-3.0, -1.0, 0.0, 0.5, 2.0}) {
    const double share = std::erfc(-x / std::sqrt(2)) / 2;
    EXPECT_NEAR(mean_of([&](int i) { return values[i] < x; }), share,
                four_errors(share * (1 - share)));
  }
}

}  // namespace
}  // namespace rondo::test
