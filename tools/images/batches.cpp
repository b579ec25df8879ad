#include "rondo/tools/images/batches.h"

#include <algorithm>
#include <cmath>

#include "rondo/tools/data/batch_order.h"

namespace rondo::images {
namespace {

// A tile moves by up to this fraction of its side: 4 pixels of CIFAR's 32.
constexpr int kSidesPerShift = 8;
// A photograph's crop, as in torchvision's RandomResizedCrop.
constexpr double kLeastArea = 0.08;
constexpr double kWidestAspect = 4.0 / 3;
constexpr int kCropAttempts = 10;

class Dice {
 public:
  explicit Dice(RandomKey key) : key_(key) {}

  /// Both ends included.
  int whole(int least, int most) { return least + static_cast<int>(bits() % (most - least + 1)); }
  double real(double least, double most) {
    return least + (most - least) * static_cast<double>(bits() >> 11) * 0x1p-53;
  }

 private:
  std::uint64_t bits() { return key_.bits(thrown_++); }

  RandomKey key_;
  std::uint64_t thrown_ = 0;
};

// Halves go to the even side, as in Python.
int rounded(double number) { return static_cast<int>(std::lrint(number)); }

Window centre_of(Size whole, Size part) {
  return {rounded((whole.height - part.height) / 2.0), rounded((whole.width - part.width) / 2.0),
          part};
}

Window shifted(Size size, Dice& dice) {
  const int most = std::min(size.height, size.width) / kSidesPerShift;
  return {dice.whole(-most, most), dice.whole(-most, most), size};
}

Window random_part(Size size, Dice& dice) {
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double area = static_cast<double>(size.area()) * dice.real(kLeastArea, 1);
    const double aspect = std::pow(kWidestAspect, dice.real(-1, 1));
    const Size part = {rounded(std::sqrt(area / aspect)), rounded(std::sqrt(area * aspect))};
    if (part.area() > 0 && part.height <= size.height && part.width <= size.width)
      return {dice.whole(0, size.height - part.height), dice.whole(0, size.width - part.width),
              part};
  }
  return centre_of(size, {std::min(size.height, rounded(size.width * kWidestAspect)),
                          std::min(size.width, rounded(size.height * kWidestAspect))});
}

// torchvision's Resize, and then its CenterCrop.
Image centre_crop(const Image& image, const Preprocessing& how) {
  constexpr std::int64_t kLongestSide = 1 << 30;
  const auto height = static_cast<std::int64_t>(how.size.height / how.crop_share);
  const auto width = static_cast<std::int64_t>(how.size.width / how.crop_share);
  const Size covering = {static_cast<int>(std::clamp(width * image.size.height / image.size.width,
                                                     height, kLongestSide)),
                         static_cast<int>(std::clamp(height * image.size.width / image.size.height,
                                                     width, kLongestSide))};
  return resize(image, covering, how.interpolation, centre_of(covering, how.size));
}

}  // namespace

bool are_tiles(const ImageSet& set, Size size) {
  return set.is_uniform && set.image_size.height <= size.height &&
         set.image_size.width <= size.width;
}

Batches::Batches(const ImageSet& set, Preprocessing preprocessing, const BatchOptions& options,
                 ThreadPool& threads)
    : set_(set),
      preprocessing_(std::move(preprocessing)),
      options_(options),
      threads_(threads),
      per_epoch_((set.size() - (options.trains ? 2 : 1)) / options.batch_size + 1),
      levels_(preprocessing_.channels()) {
  for (int channel = 0; channel < preprocessing_.channels(); ++channel) {
    const auto mean = static_cast<float>(preprocessing_.mean[channel]);
    const auto deviation = static_cast<float>(preprocessing_.deviation[channel]);
    for (int level = 0; level < 256; ++level)
      levels_[channel][level] = (static_cast<float>(level) / 255 - mean) / deviation;
  }
}

std::int64_t Batches::size_of_batch(std::int64_t index) const {
  return index + 1 < per_epoch_ ? options_.batch_size : set_.size() - index * options_.batch_size;
}

std::int64_t Batches::largest() const {
  return std::max(size_of_batch(0), size_of_batch(per_epoch_ - 1));
}

ImageBatch Batches::next() {
  const auto start = [this] {
    return std::async(std::launch::async, &Batches::make, this, started_++);
  };
  if (!coming_.valid()) coming_ = start();
  ImageBatch batch = coming_.get();
  coming_ = start();
  return batch;
}

ImageBatch Batches::blank(std::int64_t images) const {
  const std::int64_t pieces =
      std::min<std::int64_t>(options_.micro_batches, options_.trains ? images / 2 : images);
  const auto [height, width] = preprocessing_.size;
  ImageBatch batch{.images = images};
  for (std::int64_t piece = 0; piece < pieces; ++piece) {
    const std::int64_t count = images / pieces + (piece < images % pieces ? 1 : 0);
    batch.inputs.push_back(
        Tensor::zeros({count, height, width, preprocessing_.channels()}, DType::fp32));
    const Value labels = Value::Map{{"images", images}};
    batch.labels.push_back(labels.with("classes", Tensor::zeros({count}, DType::int32)));
  }
  return batch;
}

ImageBatch Batches::make(std::int64_t number) {
  const std::int64_t epoch = number / per_epoch_;
  const std::int64_t index = number % per_epoch_;
  if (index == 0 || order_.empty()) {
    order_ = epoch_order(set_.size(),
                         options_.shuffle ? std::optional(options_.seed) : std::nullopt, epoch);
  }
  ImageBatch batch = blank(size_of_batch(index));
  const std::int64_t* chosen = &order_[index * options_.batch_size];
  const std::int64_t floats = preprocessing_.size.area() * preprocessing_.channels();
  std::vector<float*> places;
  for (std::size_t piece = 0; piece < batch.inputs.size(); ++piece) {
    float* place = batch.inputs[piece].tensor().elements<float>().data();
    for (std::int32_t& label : batch.labels[piece]["classes"].tensor().elements<std::int32_t>()) {
      label = set_.labels[chosen[places.size()]];
      places.push_back(std::exchange(place, place + floats));
    }
  }
  const RandomKey key = RandomKey(options_.seed).child("augment").child(epoch);
  const ThreadPool::Scope scope(threads_);
  parallel_for(batch.images, 1, [&](std::int64_t i, std::int64_t /*end*/) {
    write(set_.read(chosen[i]), key.child(chosen[i]), places[i]);
  });
  return batch;
}

Image Batches::frame(const Image& image, RandomKey key) const {
  const Size size = preprocessing_.size;
  if (options_.augment != Augment::crop && options_.augment != Augment::crop_and_flip)
    return centre_crop(image, preprocessing_);
  Dice dice(key);
  if (are_tiles(set_, size))
    return centre_crop(crop(image, shifted(image.size, dice)), preprocessing_);
  return resize(crop(image, random_part(image.size, dice)), size, preprocessing_.interpolation,
                {0, 0, size});
}

void Batches::write(Image image, RandomKey key, float* out) const {
  const int channels = preprocessing_.channels();
  if (channels == 1) image = to_grey(std::move(image));
  const Image framed = frame(image, key.child("crop"));
  const bool flips =
      (options_.augment == Augment::flip || options_.augment == Augment::crop_and_flip) &&
      key.bits(0) % 2 == 1;
  const auto [height, width] = framed.size;
  for (int row = 0; row < height; ++row) {
    for (int column = 0; column < width; ++column) {
      const std::uint8_t* pixel = framed.at(row, flips ? width - 1 - column : column);
      for (int channel = 0; channel < channels; ++channel)
        *out++ = levels_[channel][pixel[framed.channels == 1 ? 0 : channel]];
    }
  }
}

}  // namespace rondo::images
