#pragma once

#include <vector>

#include "backend/cuda/runtime/device.h"

namespace treadle::cuda {

template <class T>
DeviceArray<T> upload(const std::vector<T>& values) {
  auto array = make_device_array<T>(values.size());
  check(cudaMemcpy(array.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());
  return array;
}

template <class T>
std::vector<T> download(const T* array, size_t count) {
  std::vector<T> values(count);
  check(cudaDeviceSynchronize());
  check(cudaMemcpy(values.data(), array, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

}  // namespace treadle::cuda
