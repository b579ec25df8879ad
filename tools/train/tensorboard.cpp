#include "rondo/tools/train/tensorboard.h"

#include <limits>

namespace rondo::tensorboard {
namespace {

// The fields' numbers in event.proto and summary.proto.
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
constexpr int kSessionStatus = 1, kStart = 1, kSummaryValue = 1, kTag = 1, kSimpleValue = 2;

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// Protocol Buffers' wire format.
std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}
std::string integer_field(int number, std::uint64_t value) {
  return varint(number << 3) + varint(value);
}
std::string field(int number, double value) { return varint(number << 3 | 1) + bytes_of(value); }
std::string field(int number, float value) { return varint(number << 3 | 5) + bytes_of(value); }
std::string field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

// Followed by their CRC-32C, as TFRecord masks it.
std::string with_checksum(const std::string& bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82F63B78U;
  }
  return bytes + bytes_of((~crc >> 15 | ~crc << 17) + 0xA282EAD8U);
}

std::string record_of(double wall_time, std::int64_t step, const std::string& content) {
  const std::string event = field(kWallTime, wall_time) + integer_field(kStep, step) + content;
  return with_checksum(bytes_of(std::uint64_t{event.size()})) + with_checksum(event);
}

}  // namespace

std::string file_start(double wall_time, std::int64_t first_step) {
  return record_of(wall_time, 0, field(kFileVersion, "brain.Event:2")) +
         record_of(wall_time, first_step,
                   field(kSessionLog, integer_field(kSessionStatus, kStart)));
}

std::string scalars_of(const Json& line, double wall_time) {
  constexpr std::string_view kEval = "eval_";
  std::string summary;
  for (const auto& [key, value] : line.items()) {
    if (key == "step" || !(value.is_number() || value.is_null())) continue;
    const std::string tag =
        key.starts_with(kEval) ? "eval/" + key.substr(kEval.size()) : "train/" + key;
    const float number =
        value.is_null() ? std::numeric_limits<float>::quiet_NaN() : value.get<float>();
    summary += field(kSummaryValue, field(kTag, tag) + field(kSimpleValue, number));
  }
  return record_of(wall_time, line.at("step"), field(kSummary, summary));
}

}  // namespace rondo::tensorboard
