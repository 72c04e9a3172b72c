#include "conformance/fixture.h"

namespace treadle::conformance {

std::map<Conformance::ParamType, Conformance::Subject> Conformance::subjects_;

void Conformance::SetUp() {
  if (const auto reason = why_absent(device())) GTEST_SKIP() << *reason;
  const std::string test = testing::UnitTest::GetInstance()->current_test_info()->name();
  if (!is_reproducible(device()) && !test.starts_with("Agrees")) {
    GTEST_SKIP() << "this device's bits depend on the batch";
  }
  if (const auto reason = why_refused(device(), model().spec())) GTEST_SKIP() << *reason;
  subject_ = &subjects_[GetParam()];
  if (!subject_->executor) {
    subject_->spec = model().spec();
    subject_->executor = make_executor(device(), spec(), model().options());
    Driver driver(executor(), Driver::Pages::contiguous);
    for (unsigned seed = 0; seed < 5; ++seed) {
      const int length = seed == 0 ? model().length : kShortLength;
      const Tokens tokens = random_tokens(length, spec().vocabulary(), seed);
      subject_->texts.push_back({tokens, driver.run_alone(tokens)});
    }
  }
  driver_.emplace(executor());
}

void Conformance::TearDown() {
  if (HasFailure()) subjects_.erase(GetParam());  // It may have left steps in flight.
}

void Conformance::TearDownTestSuite() { subjects_.clear(); }

namespace {

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  for (const TestModel& model : test_models()) names.push_back(model.name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         testing::Combine(testing::Values("cpu", "cuda", "mlx"),
                                          testing::ValuesIn(model_names())),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

}  // namespace
}  // namespace treadle::conformance
