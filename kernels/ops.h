#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "rondo/core/tensor.h"
#include "rondo/kernels/head_layout.h"

// The differentiable ops, for use inside a layer's or a loss's `forward`, or while an Eager or a
// Graph lives. They do what PyTorch's of the same names do, unless a comment says otherwise.
//
// Floating-point arguments of one call share one dtype: fp32, bf16 or fp16. Arithmetic is in fp32,
// and each result is rounded once. A mask is a uint8 tensor, true where it is not 0. Indices are
// int32. A negative dimension counts from the last. Wrong shapes or dtypes throw InputError.

namespace rondo {

// New tensors, on the device that is running the ops.

Tensor zeros(Shape shape, DType dtype);
/// In fp32, bf16 or fp16.
Tensor full(Shape shape, DType dtype, float value);
/// 0, 1, ..., count - 1, in int32.
Tensor arange(std::int64_t count);
/// A copy of a host tensor, through which no gradient flows. It waits for the device.
Tensor to_device(const Tensor& tensor);

// Arithmetic, element by element. Shapes broadcast, and a number is rounded to fp32.

Tensor add(const Tensor& a, const Tensor& b);
Tensor add(const Tensor& x, double number);
Tensor sub(const Tensor& a, const Tensor& b);
Tensor sub(const Tensor& x, double number);
Tensor sub(double number, const Tensor& x);
Tensor mul(const Tensor& a, const Tensor& b);
Tensor mul(const Tensor& x, double number);
Tensor div(const Tensor& a, const Tensor& b);
Tensor div(const Tensor& x, double number);
Tensor div(double number, const Tensor& x);
Tensor pow(const Tensor& base, const Tensor& exponent);
Tensor pow(const Tensor& base, double exponent);
Tensor pow(double base, const Tensor& exponent);
Tensor neg(const Tensor& x);
/// NaN if either is. Where they are equal, each gets half of the gradient.
Tensor maximum(const Tensor& a, const Tensor& b);
Tensor minimum(const Tensor& a, const Tensor& b);

inline Tensor operator+(const Tensor& a, const Tensor& b) { return add(a, b); }
inline Tensor operator+(const Tensor& a, double b) { return add(a, b); }
inline Tensor operator+(double a, const Tensor& b) { return add(b, a); }
inline Tensor operator-(const Tensor& a, const Tensor& b) { return sub(a, b); }
inline Tensor operator-(const Tensor& a, double b) { return sub(a, b); }
inline Tensor operator-(double a, const Tensor& b) { return sub(a, b); }
inline Tensor operator*(const Tensor& a, const Tensor& b) { return mul(a, b); }
inline Tensor operator*(const Tensor& a, double b) { return mul(a, b); }
inline Tensor operator*(double a, const Tensor& b) { return mul(b, a); }
inline Tensor operator/(const Tensor& a, const Tensor& b) { return div(a, b); }
inline Tensor operator/(const Tensor& a, double b) { return div(a, b); }
inline Tensor operator/(double a, const Tensor& b) { return div(a, b); }
inline Tensor operator-(const Tensor& x) { return neg(x); }

// Functions of each element.

Tensor abs(const Tensor& x);
Tensor square(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tanh(const Tensor& x);
/// The bounds are rounded to x's dtype. An element that lies on one gets its gradient.
Tensor clamp(const Tensor& x, double min, double max);
Tensor clamp_min(const Tensor& x, double min);
Tensor clamp_max(const Tensor& x, double max);

Tensor relu(const Tensor& x);
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
enum class GeluApproximation { none, tanh };
Tensor gelu(const Tensor& x, GeluApproximation approximate = GeluApproximation::none);
Tensor silu(const Tensor& x);
Tensor sigmoid(const Tensor& x);
/// log(1 + exp(x)), accurate for any x.
Tensor softplus(const Tensor& x);
/// log(1 / (1 + exp(-x))), accurate for any x.
Tensor log_sigmoid(const Tensor& x);

/// In training, zeroes each element with probability p and divides the others by 1 - p. Otherwise
/// returns x. A recomputation drops the same elements, and so does any kind of device.
Tensor dropout(const Tensor& x, double p = 0.5);

// Comparisons, which give masks. They and `where` broadcast, and also take uint8, int32 and int64.
// A number is rounded to a floating-point tensor's dtype, and compared exactly with integers.

Tensor eq(const Tensor& a, const Tensor& b);
Tensor eq(const Tensor& a, double b);
Tensor ne(const Tensor& a, const Tensor& b);
Tensor ne(const Tensor& a, double b);
Tensor lt(const Tensor& a, const Tensor& b);
Tensor lt(const Tensor& a, double b);
Tensor le(const Tensor& a, const Tensor& b);
Tensor le(const Tensor& a, double b);
Tensor gt(const Tensor& a, const Tensor& b);
Tensor gt(const Tensor& a, double b);
Tensor ge(const Tensor& a, const Tensor& b);
Tensor ge(const Tensor& a, double b);

inline Tensor operator==(const Tensor& a, const Tensor& b) { return eq(a, b); }
inline Tensor operator==(const Tensor& a, double b) { return eq(a, b); }
inline Tensor operator!=(const Tensor& a, const Tensor& b) { return ne(a, b); }
inline Tensor operator!=(const Tensor& a, double b) { return ne(a, b); }
inline Tensor operator<(const Tensor& a, const Tensor& b) { return lt(a, b); }
inline Tensor operator<(const Tensor& a, double b) { return lt(a, b); }
inline Tensor operator<=(const Tensor& a, const Tensor& b) { return le(a, b); }
inline Tensor operator<=(const Tensor& a, double b) { return le(a, b); }
inline Tensor operator>(const Tensor& a, const Tensor& b) { return gt(a, b); }
inline Tensor operator>(const Tensor& a, double b) { return gt(a, b); }
inline Tensor operator>=(const Tensor& a, const Tensor& b) { return ge(a, b); }
inline Tensor operator>=(const Tensor& a, double b) { return ge(a, b); }

Tensor logical_not(const Tensor& mask);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);

/// a where the mask is true, and b elsewhere.
Tensor where(const Tensor& mask, const Tensor& a, const Tensor& b);
Tensor where(const Tensor& mask, const Tensor& a, double b);
Tensor where(const Tensor& mask, double a, const Tensor& b);
/// `value` where the mask is true, and x elsewhere.
Tensor masked_fill(const Tensor& x, const Tensor& mask, double value);

// Reductions.

/// One dimension, or a list of them. An empty list means all.
struct Dims {
  Dims(int dim) : list{dim} {}
  Dims(std::initializer_list<int> dims) : list(dims) {}
  Dims(std::vector<int> dims) : list(std::move(dims)) {}

  std::vector<int> list;
};

/// Of all the elements, as one fp32 number with no dimension. The mean of none is NaN.
Tensor sum(const Tensor& x);
Tensor mean(const Tensor& x);
/// In x's dtype. With `keepdim`, the reduced dimensions stay, with size 1.
Tensor sum(const Tensor& x, const Dims& dims, bool keepdim = false);
Tensor mean(const Tensor& x, const Dims& dims, bool keepdim = false);

/// NaN if any element is. Elements that tie share the gradient equally.
Tensor max(const Tensor& x);
Tensor min(const Tensor& x);
Tensor amax(const Tensor& x, const Dims& dims, bool keepdim = false);
Tensor amin(const Tensor& x, const Dims& dims, bool keepdim = false);

struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};

/// The first NaN, or else the first of those that tie. It alone gets the gradient.
ValuesAndIndices max(const Tensor& x, int dim, bool keepdim = false);
ValuesAndIndices min(const Tensor& x, int dim, bool keepdim = false);
/// A fraction would pass for a dimension. For a bound, use clamp_min or clamp_max.
void max(const Tensor& x, std::floating_point auto bound) = delete;
void min(const Tensor& x, std::floating_point auto bound) = delete;
Tensor argmax(const Tensor& x, int dim, bool keepdim = false);
Tensor argmin(const Tensor& x, int dim, bool keepdim = false);
/// Among all the elements, in row-major order.
Tensor argmax(const Tensor& x);
Tensor argmin(const Tensor& x);

Tensor softmax(const Tensor& x, int dim);
Tensor log_softmax(const Tensor& x, int dim);

// Shapes, for any dtype. Tensors are always row-major: the first four ops share x's elements, and
// the others copy them.

/// One size may be -1, for whatever is left.
Tensor reshape(const Tensor& x, Shape shape);
Tensor flatten(const Tensor& x, int start_dim = 0, int end_dim = -1);
/// Drops those of `dims` that have size 1.
Tensor squeeze(const Tensor& x, const Dims& dims = {});
Tensor unsqueeze(const Tensor& x, int dim);

/// The result's dimension i is x's `dims[i]`.
Tensor permute(const Tensor& x, std::vector<int> dims);
Tensor transpose(const Tensor& x, int dim0, int dim1);
/// Broadcasts x. A size of -1 stays as it is.
Tensor expand(const Tensor& x, Shape shape);

/// Python's x[begin:end:step] along `dim`: negative bounds count from the end, and both are
/// clipped. The step is positive.
Tensor slice(const Tensor& x, int dim, std::int64_t begin,
             std::int64_t end = std::numeric_limits<std::int64_t>::max(), std::int64_t step = 1);
/// x[index] along `dim`, without that dimension.
Tensor select(const Tensor& x, int dim, std::int64_t index);
/// Pieces of `size`, the last of which may be smaller.
std::vector<Tensor> split(const Tensor& x, std::int64_t size, int dim = 0);
std::vector<Tensor> split_with_sizes(const Tensor& x, const Shape& sizes, int dim = 0);
/// At most `chunks` pieces, as `split` makes them.
std::vector<Tensor> chunk(const Tensor& x, std::int64_t chunks, int dim = 0);
Tensor cat(const std::vector<Tensor>& tensors, int dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, int dim = 0);

/// For dim 1, y[i][j][k] = x[i][index[i][j][k]][k]. An index out of range is an error on the host.
/// On a device it gives an element with all bits set, which is NaN or -1.
Tensor gather(const Tensor& x, int dim, const Tensor& index);
/// The same with one list of indices: y[i][j][k] = x[i][index[j]][k].
Tensor index_select(const Tensor& x, int dim, const Tensor& index);

/// Converts between fp32, bf16, fp16, uint8, int32 and int64. A gradient is converted back, and
/// ends at integers. Fractions are dropped, NaN becomes 0, and a float saturates an integer.
Tensor to_dtype(const Tensor& x, DType dtype);
/// The same elements, of any dtype, through which no gradient flows.
Tensor detach(const Tensor& x);

// Losses. Their floating-point arguments may differ in dtype, and their results are fp32.

enum class Reduction { none, mean, sum };

struct CrossEntropyLossOptions {
  /// One for each class. It gets no gradient.
  Tensor weight = {};
  std::int32_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0;
};

/// `logits` is [classes], [n, classes] or [n, classes, ...]. `targets` is int32, in that shape
/// without the classes, or holds probabilities, in that shape. A target out of range is an error on
/// the host, and gives NaN on a device.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets,
                     const CrossEntropyLossOptions& options = {});

struct MseLossOptions {
  Reduction reduction = Reduction::mean;
};

/// The two have one shape, here and in the binary cross-entropies.
Tensor mse_loss(const Tensor& input, const Tensor& target, const MseLossOptions& options = {});

struct BceLossOptions {
  /// Multiplies each element's loss, and is broadcast to them.
  Tensor weight = {};
  Reduction reduction = Reduction::mean;
};

/// Logarithms stop at -100. An input outside [0, 1] gives NaN.
Tensor binary_cross_entropy(const Tensor& input, const Tensor& target,
                            const BceLossOptions& options = {});

struct BceWithLogitsLossOptions {
  Tensor weight = {};
  Reduction reduction = Reduction::mean;
  /// Multiplies the positive targets' term, and is broadcast too.
  Tensor pos_weight = {};
};

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BceWithLogitsLossOptions& options = {});

/// `batchmean` divides the sum by the first dimension, which gives the divergence itself.
enum class KlDivReduction { none, mean, sum, batchmean };

struct KlDivLossOptions {
  KlDivReduction reduction = KlDivReduction::mean;
  bool log_target = false;
};

/// target * (log(target) - input), where `input` holds log-probabilities. The shapes broadcast.
Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivLossOptions& options = {});

// Products, and the fused ops of a transformer.

/// [..., m, k] times [..., k, n], with the leading dimensions broadcast. A vector counts as one row
/// of a or one column of b, which the result then lacks.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x [..., in] times weight [out, in] transposed, plus bias [out] if there is one.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// The rows of table [count, width] that the int32 `ids` name. An id out of range is an error in a
/// layer that runs on the host, and gives NaN on a device. As in PyTorch, the row `padding_id` gets
/// no gradient.
Tensor embedding(const Tensor& table, const Tensor& ids, std::int32_t padding_id = -1);

/// RMSNorm over the last dimension.
Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps);

struct ResidualNorm {
  Tensor sum;
  Tensor normed;
};

/// x + residual, and its RMSNorm. With no residual `sum` is x; using it in x's place lets backward
/// add x's two gradients in the same pass.
ResidualNorm residual_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight,
                               float eps);

/// silu(gate) * up, from [..., 2 * width] with the gate first.
Tensor swiglu(const Tensor& gate_up);

struct RopeOptions {
  /// Radians per position, for each pair of elements (i, i + size / 2) of a head.
  std::span<const float> inverse_frequencies;
  /// Multiplies the rotated heads, as YaRN asks.
  float scale = 1;
  /// RMSNorm weights [size] for each query and key head before it is rotated: both or neither.
  Tensor query_norm;
  Tensor key_norm;
  float eps = 1e-6F;
};

/// Normalises and rotates the queries and keys of qkv [tokens, heads.qkv_width()], by the int32
/// `positions` [tokens]. Values pass through.
Tensor qk_norm_rope(const Tensor& qkv, const Tensor& positions, Heads heads,
                    const RopeOptions& options);

/// Causal grouped-query attention within each of the sequences packed in `qkv`. The int32 `offsets`
/// [sequences + 1] rise from 0 to the number of tokens, by at most `max_length` at a time. Returns
/// [tokens, heads.query * heads.size].
Tensor attention(const Tensor& qkv, const Tensor& offsets, std::int64_t max_length, Heads heads);

struct CrossEntropyOptions {
  /// Multiplies the sum: 1 over the step's label count gives the mean.
  float scale = 1;
  /// A promise that the result is the loss itself, with no op after it. Gradients are then made
  /// while each chunk of logits exists, which saves computing the logits twice.
  bool is_final = false;
};

/// The summed cross-entropy of the logits `linear(x, weight)`, at the distinct int32 `rows` [n] of
/// x [tokens, width], against the int32 `targets` [n]. One fp32 number; NaN if a row or target is
/// out of range. The logits exist a chunk at a time, and for those rows only.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& rows,
                            const Tensor& targets, const CrossEntropyOptions& options = {});

}  // namespace rondo
