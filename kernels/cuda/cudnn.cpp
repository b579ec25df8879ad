#include "rondo/kernels/cuda/cudnn.h"

#include "rondo/core/check.h"

#if RONDO_CUDNN

#include <cudnn.h>
#include <dlfcn.h>

#include <climits>

#include "rondo/core/cuda/stream.h"
#include "rondo/core/plugin.h"

namespace rondo {
namespace {

// Symbols are looked up in the whole process, so that a preloaded library can stand in for cuDNN as
// it could if the program were linked to it.
void* find_symbol(const char* name) {
  if (const std::string problem = cudnn_problem(); !problem.empty()) throw InputError(problem);
  void* symbol = dlsym(RTLD_DEFAULT, name);
  if (symbol == nullptr) fail<DeviceError>("cuDNN lacks the function {}", name);
  return symbol;
}

#define RONDO_CUDNN_FUNCTION(name)                                            \
  decltype(&::name) name = /* NOLINT(bugprone-macro-parentheses): a member */ \
      reinterpret_cast<decltype(&::name)>(find_symbol(#name))

struct Functions {
  RONDO_CUDNN_FUNCTION(cudnnCreate);
  RONDO_CUDNN_FUNCTION(cudnnDestroy);
  RONDO_CUDNN_FUNCTION(cudnnSetStream);
  RONDO_CUDNN_FUNCTION(cudnnGetErrorString);
  RONDO_CUDNN_FUNCTION(cudnnCreateTensorDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnSetTensor4dDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnDestroyTensorDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnCreateFilterDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnSetFilter4dDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnDestroyFilterDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnCreateConvolutionDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnSetConvolution2dDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnSetConvolutionGroupCount);
  RONDO_CUDNN_FUNCTION(cudnnSetConvolutionMathType);
  RONDO_CUDNN_FUNCTION(cudnnDestroyConvolutionDescriptor);
  RONDO_CUDNN_FUNCTION(cudnnGetConvolutionForwardWorkspaceSize);
  RONDO_CUDNN_FUNCTION(cudnnGetConvolutionBackwardDataWorkspaceSize);
  RONDO_CUDNN_FUNCTION(cudnnGetConvolutionBackwardFilterWorkspaceSize);
  RONDO_CUDNN_FUNCTION(cudnnConvolutionForward);
  RONDO_CUDNN_FUNCTION(cudnnConvolutionBackwardData);
  RONDO_CUDNN_FUNCTION(cudnnConvolutionBackwardFilter);
};

// A stream's own handle, and descriptors that each call fills in again.
class Cudnn : Functions {
 public:
  explicit Cudnn(CudaStream& stream) {
    cudaStream_t queue = stream.handle();
    handle_ = create(cudnnCreate, cudnnDestroy);
    check(cudnnSetStream(handle_.get(), queue));
    x_ = create(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
    y_ = create(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
    filter_ = create(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
    conv_ = create(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
  }

  void describe(const Conv& conv) {
    const cudnnDataType_t type = conv.dtype == DType::fp32   ? CUDNN_DATA_FLOAT
                                 : conv.dtype == DType::bf16 ? CUDNN_DATA_BFLOAT16
                                                             : CUDNN_DATA_HALF;
    const ConvAxis& height = conv.height;
    const ConvAxis& width = conv.width;
    check(cudnnSetTensor4dDescriptor(x_.get(), CUDNN_TENSOR_NHWC, type, conv.images,
                                     conv.in_channels, height.in, width.in));
    check(cudnnSetTensor4dDescriptor(y_.get(), CUDNN_TENSOR_NHWC, type, conv.images,
                                     conv.out_channels, height.out(), width.out()));
    check(cudnnSetFilter4dDescriptor(filter_.get(), type, CUDNN_TENSOR_NHWC, conv.out_channels,
                                     conv.group_in(), height.taps, width.taps));
    check(cudnnSetConvolution2dDescriptor(conv_.get(), height.padding, width.padding, height.stride,
                                          width.stride, height.dilation, width.dilation,
                                          CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    check(cudnnSetConvolutionGroupCount(conv_.get(), conv.groups));
    // Any other math type lets fp32 run as TF32.
    check(cudnnSetConvolutionMathType(
        conv_.get(), conv.dtype == DType::fp32 ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH));
  }

  // The algorithms are the implicit products that use no atomics. Nothing is timed to choose one.
  bool run(const Conv& conv, ConvPass pass, void* x, void* weight, void* y, float beta) const {
    const float alpha = 1;
    std::size_t bytes = 0;
    const auto fits = [&](cudnnStatus_t status) {
      return is_supported(status) && bytes <= static_cast<std::size_t>(conv.workspace_bytes);
    };
    if (pass == ConvPass::backward_data) {
      constexpr auto kAlgorithm = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
      return fits(cudnnGetConvolutionBackwardDataWorkspaceSize(handle_.get(), filter_.get(),
                                                               y_.get(), conv_.get(), x_.get(),
                                                               kAlgorithm, &bytes)) &&
             is_supported(cudnnConvolutionBackwardData(handle_.get(), &alpha, filter_.get(), weight,
                                                       y_.get(), y, conv_.get(), kAlgorithm,
                                                       conv.workspace, bytes, &beta, x_.get(), x));
    }
    if (pass == ConvPass::backward_weight) {
      constexpr auto kAlgorithm = CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;
      return fits(cudnnGetConvolutionBackwardFilterWorkspaceSize(handle_.get(), x_.get(), y_.get(),
                                                                 conv_.get(), filter_.get(),
                                                                 kAlgorithm, &bytes)) &&
             is_supported(cudnnConvolutionBackwardFilter(
                 handle_.get(), &alpha, x_.get(), x, y_.get(), y, conv_.get(), kAlgorithm,
                 conv.workspace, bytes, &beta, filter_.get(), weight));
    }
    const auto forward = [&](cudnnConvolutionFwdAlgo_t algorithm) {
      return fits(cudnnGetConvolutionForwardWorkspaceSize(handle_.get(), x_.get(), filter_.get(),
                                                          conv_.get(), y_.get(), algorithm,
                                                          &bytes)) &&
             is_supported(cudnnConvolutionForward(handle_.get(), &alpha, x_.get(), x, filter_.get(),
                                                  weight, conv_.get(), algorithm, conv.workspace,
                                                  bytes, &beta, y_.get(), y));
    };
    return forward(CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM) ||
           forward(CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM);
  }

 private:
  template <class T>
  std::shared_ptr<T> create(cudnnStatus_t (*make)(T**), cudnnStatus_t (*destroy)(T*)) const {
    T* object = nullptr;
    check(make(&object));
    return {object, destroy};
  }

  void check(cudnnStatus_t status) const {
    if (status != CUDNN_STATUS_SUCCESS)
      fail<DeviceError>("cuDNN: a convolution failed: {}", cudnnGetErrorString(status));
  }

  // A broken installation is an error, and not a reason to run slowly.
  bool is_supported(cudnnStatus_t status) const {
    if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED &&
        status != CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE &&
        status != CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER &&
        status != CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART) {
      return false;
    }
    check(status);
    return true;
  }

  std::shared_ptr<cudnnContext> handle_;
  std::shared_ptr<cudnnTensorStruct> x_, y_;
  std::shared_ptr<cudnnFilterStruct> filter_;
  std::shared_ptr<cudnnConvolutionStruct> conv_;
};

}  // namespace

// The library is never unloaded, and loading it again only counts a reference.
std::string cudnn_problem() {
  const std::string problem =
      load_library(fmt::format("libcudnn.so.{}", CUDNN_MAJOR), RONDO_CUDNN_DIR);
  if (problem.empty()) return {};
  return fmt::format(
      "conv2d on a GPU needs cuDNN {}, which cannot be loaded ({}). Install it, or add its folder "
      "to LD_LIBRARY_PATH.",
      CUDNN_MAJOR, problem);
}

bool convolve_in_cudnn(CudaStream& stream, const Conv& conv, ConvPass pass, const void* x,
                       const void* weight, const void* y, bool accumulate) {
  stream.handle();  // selects the device, and tells the stream that work follows
  Cudnn& cudnn = stream.attachment<Cudnn>();
  const auto is_aligned = [](const void* data) {
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  };
  const std::int64_t largest = std::max(
      {conv.in_pixels() * conv.in_channels, conv.out_pixels() * conv.out_channels, conv.weights()});
  if (largest > INT_MAX || !is_aligned(x) || !is_aligned(y)) return false;
  cudnn.describe(conv);
  return cudnn.run(conv, pass, const_cast<void*>(x), const_cast<void*>(weight),
                   const_cast<void*>(y), accumulate ? 1 : 0);
}

}  // namespace rondo

#else

std::string rondo::cudnn_problem() {
  return "conv2d on a GPU needs cuDNN, and this build has none. Install cuDNN 9 and rebuild with "
         "RONDO_CUDNN=ON, or run on the CPU.";
}

bool rondo::convolve_in_cudnn(CudaStream&, const Conv&, ConvPass, const void*, const void*,
                              const void*, bool) {
  throw InputError(cudnn_problem());
}

#endif
