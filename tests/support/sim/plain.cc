// Kernels that are the CPU's float32 ones, run on the plug-in's memory.
//
// Paddle's own fallback will not do for these. The CPU lacks them in half precision, or they work in
// place, and the fallback would move a tensor out of the buffer that sharding put it in.
#include <deque>

#include "kernels.h"
#include "paddle/phi/backends/context_pool.h"

namespace {
using Axes = const std::vector<int>&;
using Integers = const phi::IntArray&;
using Number = const phi::Scalar&;

bool is_real(In tensor) { return std::count(kReal.begin(), kReal.end(), tensor.dtype()); }

// Lends a kernel float32 copies on the CPU, and writes its results back.
struct Loan {
  const Context& context;
  const phi::DeviceContext& cpu = *phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
  std::deque<Tensor> copies;
  std::vector<std::pair<Out, Out>> results;
  DataType type = DataType::UNDEFINED;
  bool is_mixed = false;

  Tensor& like(In tensor) {
    Tensor& copy = copies.emplace_back();
    const phi::DenseTensorMeta meta(is_real(tensor) ? DataType::FLOAT32 : tensor.dtype(), tensor.dims());
    copy.set_meta(meta);
    return copy;
  }
  In lend(In tensor) {
    Tensor& copy = like(tensor);
    if (!tensor.initialized()) return copy;  // A gradient kernel may get only the shape.
    void* data = cpu.Alloc(&copy, copy.dtype());
    if (!is_real(tensor)) {
      return std::memcpy(data, tensor.data(), tensor.numel() * phi::SizeOf(tensor.dtype())), copy;
    }
    if (type == DataType::UNDEFINED) type = tensor.dtype();
    is_mixed |= type != tensor.dtype();
    return read(tensor, static_cast<float*>(data)), copy;
  }
  std::vector<const Tensor*> lend(const std::vector<const Tensor*>& tensors) {
    std::vector<const Tensor*> lent;
    for (auto* tensor : tensors) lent.push_back(&lend(*tensor));
    return lent;
  }
  Out lend(Out tensor) { return tensor ? results.emplace_back(&like(*tensor), tensor).first : tensor; }
  std::vector<Out> lend(const std::vector<Out>& tensors) {
    std::vector<Out> lent;
    for (Out tensor : tensors) lent.push_back(lend(tensor));
    return lent;
  }
  paddle::optional<Tensor> lend(Maybe tensor) { return tensor ? lend(*tensor) : tensor; }
  DataType lend(DataType) { return DataType::FLOAT32; }
  template <typename Attribute>
  const Attribute& lend(const Attribute& attribute) { return attribute; }
};

template <typename... Arguments>
void on_cpu(const std::string& name, const Context& context, Arguments... arguments) {
  const auto kernel = phi::KernelFactory::Instance().SelectKernel(
      name, {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32});
  Loan loan{context};
  kernel.GetVariadicKernelFn<void (*)(const phi::DeviceContext&, Arguments...)>()(
      loan.cpu, loan.lend(arguments)...);
  // Cards add half precision to float32, and keep a norm's moments in float32. Nothing else mixes types.
  const bool may_mix = (name == "add" && loan.type == DataType::FLOAT32) || name == "layer_norm_grad";
  require(!loan.is_mixed || may_mix, name + " got mixed types");
  for (auto [copy, tensor] : loan.results) {
    tensor->Resize(copy->dims());
    write(context, copy->template data<float>(), tensor);
  }
}

template <const char* name, typename... Arguments>
void borrowed(const Context& context, Arguments... arguments) {
  on_cpu<Arguments...>(name, context, arguments...);
}

#define BORROW(name, types, ...)          \
  static const char name##_[] = #name;    \
  ::add(#name, borrowed<name##_, __VA_ARGS__>, types)

// XPU's matmul and matmul_grad (GetFCInfo in Paddle's xpu_api_wrapper.h) repeat a plain matrix for
// a batch, but give two batched operands the larger batch count, and neither broadcast nor compare
// them. Every product on this device passes through here, however Python spelled it.
void refuse_a_broadcast(In x, In y) {
  const auto batch = [](In tensor) {
    const auto dims = common::vectorize(tensor.dims());
    return std::vector<int64_t>(dims.begin(), dims.end() - std::min<size_t>(2, dims.size()));
  };
  require(batch(x).empty() || batch(y).empty() || batch(x) == batch(y),
          "XPU does not broadcast the product of [" + x.dims().to_str() + "] and [" +
              y.dims().to_str() + "]");
}

void product(const Context& context, In x, In y, bool flip_x, bool flip_y, Out result) {
  refuse_a_broadcast(x, y);
  on_cpu<In, In, bool, bool, Out>("matmul", context, x, y, flip_x, flip_y, result);
}

void product_gradient(const Context& context, In x, In y, In above, bool flip_x, bool flip_y,
                      Out for_x, Out for_y) {
  refuse_a_broadcast(x, y);
  on_cpu<In, In, In, bool, bool, Out, Out>("matmul_grad", context, x, y, above, flip_x, flip_y,
                                           for_x, for_y);
}

void swiglu_gradient(const Context& context, In gate, Maybe up, In above, Out for_gate, Out for_up) {
  require(for_gate && for_up, "XPU's swiglu_grad writes both gradients");
  on_cpu<In, Maybe, In, Out, Out>("swiglu_grad", context, gate, up, above, for_gate, for_up);
}

const bool added = [] {
  add("swiglu_grad", swiglu_gradient);
  add("matmul", product);
  add("matmul_grad", product_gradient);
  BORROW(add, kReal, In, In, Out);
  BORROW(scale, kReal, In, Number, Number, bool, Out);
  BORROW(fill, kReal, In, Number, Out);
  BORROW(full, kReal, Integers, Number, DataType, Out);
  BORROW(scatter, is_lacking("half scatter") ? std::vector{DataType::FLOAT32} : kReal, In, In, In, bool, Out);
  BORROW(swiglu, kReal, In, Maybe, Out);
  BORROW(add_grad, kHalf, In, In, In, int, Out, Out);
  BORROW(concat_grad, kHalf, const std::vector<const Tensor*>&, In, Number, std::vector<Out>);
  BORROW(embedding, kHalf, In, In, int64_t, Out);
  BORROW(embedding_grad, kReal, In, In, In, int64_t, Out);
  BORROW(gather, kHalf, In, In, Number, Out);
  BORROW(gather_grad, kHalf, In, In, In, Number, Out);
  BORROW(gelu, kHalf, In, bool, Out);
  BORROW(gelu_grad, kHalf, In, In, bool, Out);
  BORROW(layer_norm, kHalf, In, Maybe, Maybe, float, int, Out, Out, Out);
  BORROW(layer_norm_grad, kHalf, In, Maybe, Maybe, In, In, In, float, int, Out, Out, Out);
  BORROW(multiply, kHalf, In, In, Out);
  BORROW(multiply_grad, kHalf, In, In, In, int, Out, Out);
  BORROW(sigmoid, kHalf, In, Out);
  BORROW(sigmoid_grad, kHalf, In, In, Out);
  BORROW(silu, kHalf, In, Out);
  BORROW(silu_grad, kHalf, In, In, In, Out);
  BORROW(transpose, kHalf, In, Axes, Out);
  BORROW(transpose_grad, kHalf, In, Axes, Out);
  return true;
}();
}  // namespace
