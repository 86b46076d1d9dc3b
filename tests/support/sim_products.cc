// Matrix products for the plug-in device, which abort on what XPU would silently get wrong.
//
// XPU's matmul and matmul_grad (GetFCInfo in Paddle's xpu_api_wrapper.h) repeat a plain matrix for
// a batch, but give two batched operands the larger batch count, and neither broadcast nor compare
// them. Every product on this device passes through here, however Python spelled it.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "paddle/phi/capi/all.h"

namespace {
using Tensor = phi::DenseTensor;
using Dims = std::vector<int64_t>;

// A tensor as a batch of matrices. A plain matrix serves every member of the batch.
struct Matrices {
  Dims batch;
  int64_t rows, columns, row_step, column_step;

  Matrices(Dims dims, bool transposed, bool is_left) {
    if (dims.size() == 1) dims.insert(is_left ? dims.begin() : dims.end(), 1), transposed = false;
    batch.assign(dims.begin(), dims.end() - 2);
    rows = dims[dims.size() - 2], columns = row_step = dims.back(), column_step = 1;
    if (transposed) std::swap(rows, columns), std::swap(row_step, column_step);
  }
  int64_t count() const {
    int64_t product = 1;
    for (auto size : batch) product *= size;
    return product;
  }
  int64_t at(int64_t member, int64_t row, int64_t column) const {
    return (batch.empty() ? 0 : member * rows * columns) + row * row_step + column * column_step;
  }
};

std::string spelled(const Dims& dims) {
  std::string text;
  for (auto size : dims) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// Calls term(in x, in y, in the result) with the offsets of each term of the product.
template <typename Term>
void for_each_term(const Tensor& x, const Tensor& y, bool flip_x, bool flip_y, Term term) {
  const Matrices left(x.dims(), flip_x, true), right(y.dims(), flip_y, false);
  if (!left.batch.empty() && !right.batch.empty() && left.batch != right.batch) {
    throw std::invalid_argument("XPU does not broadcast the product of " + spelled(x.dims()) +
                                " and " + spelled(y.dims()));
  }
  int64_t result = 0;
  for (int64_t member = 0; member < std::max(left.count(), right.count()); ++member)
    for (int64_t row = 0; row < left.rows; ++row)
      for (int64_t column = 0; column < right.columns; ++column, ++result)
        for (int64_t inner = 0; inner < left.columns; ++inner)
          term(left.at(member, row, inner), right.at(member, inner, column), result);
}

template <typename T>
void store(const phi::Context& context, const std::vector<float>& sums, Tensor* target) {
  if (target) std::transform(sums.begin(), sums.end(), context.Alloc<T>(target),
                             [](float sum) { return T(sum); });
}

template <typename T>
void product(const phi::Context& context, const Tensor& x, const Tensor& y, bool flip_x,
             bool flip_y, Tensor* result) {
  const T *left = x.data<T>(), *right = y.data<T>();
  std::vector<float> sums(result->numel());
  for_each_term(x, y, flip_x, flip_y, [&](int64_t i, int64_t j, int64_t k) {
    sums[k] += float(left[i]) * float(right[j]);
  });
  store<T>(context, sums, result);
}

template <typename T>
void product_gradient(const phi::Context& context, const Tensor& x, const Tensor& y,
                      const Tensor& gradient, bool flip_x, bool flip_y, Tensor* for_x,
                      Tensor* for_y) {
  const T *left = x.data<T>(), *right = y.data<T>(), *above = gradient.data<T>();
  std::vector<float> x_sums(x.numel()), y_sums(y.numel());
  for_each_term(x, y, flip_x, flip_y, [&](int64_t i, int64_t j, int64_t k) {
    x_sums[i] += float(above[k]) * float(right[j]);
    y_sums[j] += float(above[k]) * float(left[i]);
  });
  store<T>(context, x_sums, for_x);
  store<T>(context, y_sums, for_y);
}
}  // namespace

PD_BUILD_PHI_KERNEL(matmul, sim, ALL_LAYOUT, product, float) {}
PD_BUILD_PHI_KERNEL(matmul_grad, sim, ALL_LAYOUT, product_gradient, float) {}
