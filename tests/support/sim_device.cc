// A Paddle plug-in device with two cards, "sim:0" and "sim:1". Its memory is the host's. Its
// only kernels are the products in sim_products.cc, so Paddle computes the rest on the CPU while
// tensors really live on another place.
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"

namespace {
const auto succeed = [](auto...) { return C_SUCCESS; };
const auto copy = [](const C_Device, void* to, const void* from, size_t size) {
  std::memcpy(to, from, size);
  return C_SUCCESS;
};
thread_local int current_card = 0;
}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("sim");
  params->sub_device_type = const_cast<char*>("test");
  C_DeviceInterface& api = *params->interface;
  std::memset(&api, 0, sizeof api);
  api.size = sizeof api;

  api.get_device_count = [](size_t* count) { return *count = 2, C_SUCCESS; };
  api.get_device_list = [](size_t* cards) { return cards[0] = 0, cards[1] = 1, C_SUCCESS; };
  api.set_device = [](const C_Device card) { return current_card = card->id, C_SUCCESS; };
  api.get_device = [](const C_Device card) { return card->id = current_card, C_SUCCESS; };
  api.device_memory_allocate = [](const C_Device, void** block, size_t size) {
    return posix_memalign(block, 4096, size) ? C_FAILED : C_SUCCESS;
  };
  api.device_memory_deallocate = [](const C_Device, void* block, size_t) {
    return std::free(block), C_SUCCESS;
  };
  api.device_memory_stats = [](const C_Device, size_t* total, size_t* free) {
    return *total = *free = size_t{1} << 32, C_SUCCESS;
  };
  api.device_min_chunk_size = [](const C_Device, size_t* size) { return *size = 512, C_SUCCESS; };
  api.memory_copy_h2d = api.memory_copy_d2h = api.memory_copy_d2d = copy;
  api.create_stream = succeed;
  api.destroy_stream = succeed;
  api.create_event = succeed;
  api.record_event = succeed;
  api.destroy_event = succeed;
  api.synchronize_device = succeed;
  api.synchronize_stream = succeed;
  api.synchronize_event = succeed;
  api.stream_wait_event = succeed;
}
