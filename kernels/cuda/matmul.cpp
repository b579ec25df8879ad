#include "rondo/kernels/matmul.h"

#include <cublas_v2.h>
#include <cuda_fp16.h>

#include <limits>

#include "rondo/core/check.h"
#include "rondo/core/cuda/stream.h"

namespace rondo {
namespace {

void check_cublas(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail<DeviceError>("cuBLAS: {} failed: {}", what, cublasGetStatusString(status));
}

// A stream's own handle: sharing one between streams would forfeit cuBLAS's reproducibility.
class Cublas {
 public:
  explicit Cublas(CudaStream& stream) {
    cudaStream_t queue = stream.handle();
    cublasHandle_t handle = nullptr;
    check_cublas(cublasCreate(&handle), "creating a handle");
    handle_.reset(handle);
    check_cublas(cublasSetStream(handle, queue), "setting the stream");
    check_cublas(cublasSetAtomicsMode(handle, CUBLAS_ATOMICS_NOT_ALLOWED), "forbidding atomics");
    // Beside this flag the mode is the default one, which uses no TF32.
    check_cublas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
                 "setting the math mode");
  }

  cublasHandle_t handle() const { return handle_.get(); }

 private:
  std::unique_ptr<cublasContext, decltype(&cublasDestroy)> handle_{nullptr, cublasDestroy};
};

cudaDataType data_type(DType dtype) {
  return dtype == DType::bf16 ? CUDA_R_16BF : dtype == DType::fp16 ? CUDA_R_16F : CUDA_R_32F;
}

cublasOperation_t operation(const MatrixOperand& operand) {
  return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

int dimension(std::int64_t size) {
  RONDO_CHECK(size <= std::numeric_limits<int>::max(),
              "matmul: a dimension of {} is too large for cuBLAS", size);
  return static_cast<int>(size);
}

// 0 or 1, in the type of the sums: that is how cuBLAS reads alpha and beta.
const void* zero_or_one(bool is_one, bool in_fp16) {
  static constexpr float kFloats[] = {0, 1};
  static constexpr __half_raw kHalves[] = {{0x0000}, {0x3C00}};
  const int index = is_one ? 1 : 0;
  return in_fp16 ? static_cast<const void*>(&kHalves[index]) : &kFloats[index];
}

}  // namespace

void Matmul::cuda(CudaStream& stream) const {
  stream.handle();  // selects the device, and tells the stream that work follows
  cublasHandle_t handle = stream.attachment<Cublas>().handle();
  check_cublas(cublasSetWorkspace(handle, workspace, workspace_bytes), "setting the workspace");
  const void* alpha = zero_or_one(true, sums_in_fp16);
  const void* beta = zero_or_one(accumulate, sums_in_fp16);
  // cuBLAS is column-major, and so sees every matrix transposed: it computes c' = b' a'.
  if (batch > 1) {
    return check_cublas(
        cublasGemmStridedBatchedEx(
            handle, operation(b), operation(a), dimension(n), dimension(m), dimension(k), alpha,
            b.data, data_type(dtype), dimension(b.stride), k * n, a.data, data_type(dtype),
            dimension(a.stride), m * k, beta, c, data_type(c_dtype), dimension(c_stride), m * n,
            dimension(batch), sums_in_fp16 ? CUBLAS_COMPUTE_16F : CUBLAS_COMPUTE_32F,
            CUBLAS_GEMM_DEFAULT),
        "a batch of matrix products");
  }
  check_cublas(
      cublasGemmEx(handle, operation(b), operation(a), dimension(n), dimension(m), dimension(k),
                   alpha, b.data, data_type(dtype), dimension(b.stride), a.data, data_type(dtype),
                   dimension(a.stride), beta, c, data_type(c_dtype), dimension(c_stride),
                   sums_in_fp16 ? CUBLAS_COMPUTE_16F : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
      "a matrix product");
}

}  // namespace rondo
