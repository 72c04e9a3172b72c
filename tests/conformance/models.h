#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "exec/executor.h"
#include "model/spec.h"

namespace treadle::conformance {

/// A small model with random weights, whose sizes suit no tile.
struct TestModel {
  std::string name;
  std::string config;  ///< The fields of its config.json.
  DType dtype = DType::bf16;
  KvType kv_type = KvType::bf16;
  int length = 1200;  ///< Of the longest text that it runs.

  ModelSpec spec() const;
  ExecutorOptions options() const;
};

const std::vector<TestModel>& test_models();
const TestModel& test_model(std::string_view name);

/// Of the first layer that slides, or zero.
int window_of(const ModelSpec& spec);

}  // namespace treadle::conformance
