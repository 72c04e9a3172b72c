#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "conformance/devices.h"
#include "conformance/driver.h"
#include "conformance/models.h"

namespace treadle::conformance {

/// A text, and its logits when run alone on contiguous pages.
struct Baseline {
  Tokens tokens;
  Logits logits;

  Tokens first(int count) const { return {tokens.begin(), tokens.begin() + count}; }
};

/// One model on one device. Its executor serves every test, so each finds used pages and slots.
class Conformance : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 public:
  static void TearDownTestSuite();

 protected:
  static constexpr int kShortLength = 200;

  void SetUp() override;
  void TearDown() override;

  Device device() const { return device_named(std::get<0>(GetParam())); }
  const TestModel& model() const { return test_model(std::get<1>(GetParam())); }
  const ModelSpec& spec() const { return subject_->spec; }
  Executor& executor() { return *subject_->executor; }
  const Layout& layout() { return executor().layout(); }
  Driver& driver() { return *driver_; }

  /// Of the model's whole length.
  const Baseline& long_text() const { return subject_->texts[0]; }
  /// One of a few different texts of at least kShortLength.
  const Baseline& text(size_t index) const {
    return subject_->texts[index % subject_->texts.size()];
  }
  Tokens noise(int count) { return random_tokens(count, layout().vocabulary, ++noise_seed_); }

 private:
  struct Subject {
    ModelSpec spec;
    std::unique_ptr<Executor> executor;
    std::vector<Baseline> texts;
  };
  static std::map<ParamType, Subject> subjects_;

  Subject* subject_ = nullptr;
  std::optional<Driver> driver_;
  unsigned noise_seed_ = 100;
};

}  // namespace treadle::conformance
