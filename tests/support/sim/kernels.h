// What the plug-in's kernels share. All compute in float32 and round their results, as cards do.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_registry.h"

using Context = phi::CustomContext;
using Tensor = phi::DenseTensor;
using In = const Tensor&;
using Maybe = const paddle::optional<Tensor>&;
using Out = Tensor*;
using Values = std::vector<float>;
using phi::DataType;

const std::vector<DataType> kHalf = {DataType::FLOAT16, DataType::BFLOAT16};
const std::vector<DataType> kReal = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};

inline void require(bool holds, const std::string& rule) {
  if (!holds) throw std::invalid_argument(rule);
}

template <typename Visit>
void by_type(DataType type, Visit visit) {
  if (type == DataType::FLOAT16) return visit(phi::dtype::float16());
  if (type == DataType::BFLOAT16) return visit(phi::dtype::bfloat16());
  require(type == DataType::FLOAT32, "a tensor of real numbers is needed");
  visit(float());
}

inline void read(In tensor, float* values) {
  by_type(tensor.dtype(), [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(tensor.data());
    for (int64_t i = 0, count = tensor.numel(); i < count; ++i) values[i] = float(data[i]);
  });
}

inline Values read(In tensor) {
  Values values(tensor.numel());
  return read(tensor, values.data()), values;
}

// A tensor that has memory keeps it, which is what makes an operation work in place.
inline void write(const Context& context, const float* values, Out tensor) {
  if (!tensor) return;
  by_type(tensor->dtype(), [&](auto type) {
    void* data = tensor->initialized() ? tensor->data() : context.Alloc(tensor, tensor->dtype());
    for (int64_t i = 0, count = tensor->numel(); i < count; ++i)
      static_cast<decltype(type)*>(data)[i] = decltype(type)(values[i]);
  });
}

inline bool is_lacking(const std::string& name) {
  const char* lacking = std::getenv("SIM_WITHOUT");
  return lacking && ("," + std::string(lacking) + ",").find("," + name + ",") != std::string::npos;
}

// `on_host` are the inputs that stay wherever they are.
template <typename... Arguments>
void add(const std::string& name, void (*kernel)(const Context&, Arguments...),
         const std::vector<DataType>& types = kReal, std::vector<int> on_host = {}) {
  if (is_lacking(name)) return;
  for (DataType type : types) {
    const phi::KernelKey key(paddle::experimental::StringToBackend("sim"), phi::DataLayout::ALL_LAYOUT, type);
    phi::Kernel entry([](phi::KernelContext*) { require(false, "only eager mode is served"); },
                      reinterpret_cast<void*>(kernel));
    phi::KernelArgsParseFunctor<decltype(kernel)>::Parse(key, entry.mutable_args_def());
    for (int input : on_host) entry.InputAt(input).SetBackend(phi::Backend::ALL_BACKEND);
    phi::CustomKernelMap::Instance().RegisterCustomKernel(name, key, entry);
  }
}
