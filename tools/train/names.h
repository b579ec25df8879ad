#pragma once

#include <cstddef>
#include <string_view>
#include <utility>

#include "rondo/core/dtype.h"
#include "rondo/core/host_memory.h"
#include "rondo/optim/schedule.h"
#include "rondo/runtime/plan.h"
#include "rondo/tools/train/trainer.h"

// How options are spelt in flags and in a run's settings.

namespace rondo {

template <class Enum>
using Name = std::pair<std::string_view, Enum>;

constexpr Name<TrainOn> kTrainOnNames[] = {
    {"assistant", TrainOn::assistant}, {"last", TrainOn::last}, {"all", TrainOn::all}};
constexpr Name<DataFormat> kDataFormatNames[] = {{"auto", DataFormat::automatic},
                                                 {"json", DataFormat::json},
                                                 {"csv", DataFormat::csv},
                                                 {"tsv", DataFormat::tsv},
                                                 {"text", DataFormat::text}};
constexpr Name<Document> kDocumentNames[] = {
    {"paragraph", Document::paragraph}, {"line", Document::line}, {"file", Document::file}};
constexpr Name<Augment> kAugmentNames[] = {{"none", Augment::none},
                                           {"crop", Augment::crop},
                                           {"flip", Augment::flip},
                                           {"crop,flip", Augment::crop_and_flip}};
constexpr Name<Decay> kDecayNames[] = {
    {"constant", Decay::constant}, {"cosine", Decay::cosine}, {"linear", Decay::linear}};
constexpr Name<Quantize> kQuantizeNames[] = {{"none", Quantize::none}, {"nf4", Quantize::nf4}};
constexpr Name<UpdateMode> kUpdateNames[] = {{"exact", UpdateMode::exact},
                                             {"async", UpdateMode::async}};
constexpr Name<Collectives> kCollectivesNames[] = {
    {"auto", Collectives::automatic}, {"nccl", Collectives::nccl}, {"mpi", Collectives::mpi}};
constexpr Name<LossKind> kLossNames[] = {{"cross-entropy", LossKind::cross_entropy},
                                         {"dpo", LossKind::dpo}};
constexpr Name<GgufType> kGgufTypeNames[] = {{"bf16", GgufType::bf16}, {"q8_0", GgufType::q8_0}};
constexpr Name<DType> kDTypeNames[] = {
    {"bf16", DType::bf16}, {"fp16", DType::fp16}, {"fp32", DType::fp32}};
constexpr Name<HostMemory> kHostMemoryNames[] = {{"auto", HostMemory::automatic},
                                                 {"pinned", HostMemory::pinned},
                                                 {"registered", HostMemory::registered},
                                                 {"staged", HostMemory::staged}};

template <class Enum, std::size_t kCount>
constexpr std::string_view name_in(const Name<Enum> (&names)[kCount], Enum value) {
  for (const auto& [name, named] : names) {
    if (named == value) return name;
  }
  return {};
}

}  // namespace rondo
