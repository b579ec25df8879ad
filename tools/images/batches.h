#pragma once

#include <future>
#include <optional>

#include "rondo/core/parallel.h"
#include "rondo/core/random.h"
#include "rondo/core/value.h"
#include "rondo/tools/images/image_set.h"
#include "rondo/tools/train/trainer.h"

namespace rondo::images {

/// How an image becomes a model's input, in timm's terms. The defaults are torchvision's.
struct Preprocessing {
  Size size = {224, 224};
  /// The image is resized to cover `size` over this share, and its centre is cut out.
  double crop_share = 0.875;
  Interpolation interpolation = Interpolation::bilinear;
  /// One for each channel, of values from 0 to 1.
  std::vector<double> mean = {0.485, 0.456, 0.406};
  std::vector<double> deviation = {0.229, 0.224, 0.225};

  int channels() const { return static_cast<int>(mean.size()); }
};

/// Whether the images all have one size, of at most `size`, as CIFAR's and MNIST's have. They are
/// taken to be framed already, so they are shifted and never zoomed.
bool are_tiles(const ImageSet& set, Size size);

struct BatchOptions {
  std::int64_t batch_size = 0;
  int micro_batches = 1;
  /// Then no micro-batch has a lone image, which batch norm cannot take: at an epoch's end, one
  /// joins the batch before it.
  bool trains = false;
  bool shuffle = false;
  Augment augment = Augment::none;
  std::uint64_t seed = 0;
};

struct ImageBatch {
  /// Each is fp32 [images, height, width, channels].
  MicroBatches inputs;
  /// Each is a map of its int32 "classes", and of how many "images" the whole batch has.
  MicroBatches labels;
  std::int64_t images = 0;
};

/// A set's images in batches, epoch after epoch. What is done to an image depends only on the seed,
/// the epoch and its place in the set. The set and the threads must outlive this.
class Batches {
 public:
  Batches(const ImageSet& set, Preprocessing preprocessing, const BatchOptions& options,
          ThreadPool& threads);
  Batches(const Batches&) = delete;
  Batches& operator=(const Batches&) = delete;

  std::int64_t per_epoch() const { return per_epoch_; }
  /// The most images in a batch.
  std::int64_t largest() const;
  /// Zeros, in the shapes of the largest.
  ImageBatch example() const { return blank(largest()); }

  /// The batch after it is then made in the background. Throws InputError for an unreadable image.
  ImageBatch next();
  /// Before the first `next`.
  void skip(std::int64_t batches) { started_ = batches; }

 private:
  std::int64_t size_of_batch(std::int64_t index) const;
  ImageBatch blank(std::int64_t images) const;
  ImageBatch make(std::int64_t number);
  Image frame(const Image& image, RandomKey key) const;
  void write(Image image, RandomKey key, float* out) const;

  const ImageSet& set_;
  Preprocessing preprocessing_;
  BatchOptions options_;
  ThreadPool& threads_;
  std::int64_t per_epoch_;
  /// For each channel, what each of the 256 levels becomes.
  std::vector<std::array<float, 256>> levels_;
  std::vector<std::int64_t> order_;
  std::int64_t started_ = 0;
  /// Last, since its end waits for the thread that uses the others.
  std::future<ImageBatch> coming_;
};

}  // namespace rondo::images
