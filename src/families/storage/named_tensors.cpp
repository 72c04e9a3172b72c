#include "families/storage/named_tensors.h"

#include <fmt/format.h>

#include <algorithm>

#include "families/storage/decoders.h"

namespace treadle::families {
namespace {

bool same_values(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.dtype == DType::u8) return false;
  constexpr size_t kChunk = size_t{256} << 10;
  std::vector<unsigned char> first, second;
  for (size_t offset = 0; offset < a.byte_count() && first == second; offset += kChunk) {
    first.resize(std::min(kChunk, a.byte_count() - offset));
    second.resize(first.size());
    a.data->read(offset, std::as_writable_bytes(std::span(first)));
    b.data->read(offset, std::as_writable_bytes(std::span(second)));
  }
  return first == second;
}

class NamedTensors : public Checkpoint {
 public:
  NamedTensors(const Scheme& scheme, const TensorSource& tensors, bool random)
      : scheme_(scheme),
        tensors_(tensors),
        mxfp4_(scheme.method == Scheme::Method::mxfp4),
        random_codes_(random && !mxfp4_ && scheme.method != Scheme::Method::none) {}

  bool stores(const std::string& name) const override { return tensors_.stores(name); }
  Tensor get(const TensorRequest& request) const override { return tensors_.get(request); }

  Matrix matrix(const MatrixRequest& request) const override {
    return random_codes_ && request.role == Role::projection
               ? random_matrix(scheme_, tensors_, request, 1)
               : stored_matrix(scheme_, tensors_, request);
  }

  ExpertMatrices experts(const ExpertsRequest& request) const override {
    const auto& [name, count, inner, width, storage] = request;
    const MatrixRequest gate_up{name + ".gate_up_proj", 2 * inner, width, Role::expert_input};
    const MatrixRequest down{name + ".down_proj", width, inner, Role::expert_output};
    if (storage == ExpertsRequest::Storage::interleaved) {
      return {transposed_or_mxfp4(gate_up, count), transposed_or_mxfp4(down, count)};
    }
    if (random_codes_) {
      return {random_matrix(scheme_, tensors_, gate_up, count),
              random_matrix(scheme_, tensors_, down, count)};
    }
    if (!stores_matrix(tensors_, name + ".0.down_proj")) {
      return {interleave_halves(stored_stack(scheme_, tensors_, gate_up, count)),
              stored_stack(scheme_, tensors_, down, count)};
    }
    std::vector<Matrix> inputs, outputs;
    for (int expert = 0; expert < count; ++expert) {
      const std::string module = fmt::format("{}.{}.", name, expert);
      inputs.push_back(matrix({module + "gate_proj", inner, width, gate_up.role}));
      inputs.push_back(matrix({module + "up_proj", inner, width, gate_up.role}));
      outputs.push_back(matrix({module + "down_proj", width, inner, down.role}));
    }
    return {interleave_halves(stack(inputs, count)), stack(outputs, count)};
  }

  std::pair<Matrix, Matrix> tables(const TablesRequest& request) const override {
    const auto table = [&](const std::string& name, Role role) {
      return matrix({name, request.vocabulary, request.width, role});
    };
    const std::string head_name = find_head_name(request.head);
    const bool has_head = stores_matrix(tensors_, head_name);
    if (request.tied && !(has_head && stores_matrix(tensors_, request.embedding))) {
      const Matrix both = table(has_head ? head_name : request.embedding, Role::head);
      return {both, both};
    }
    const Matrix embedding = table(request.embedding, Role::embedding);
    const Matrix head = table(head_name, Role::head);
    // Fine-tuning may part the two and leave the flag set. Comparing costs less than loading twice.
    const bool tied =
        request.tied && (!tensors_.has_data() || same_values(embedding.values, head.values));
    return {embedding, tied ? embedding : head};
  }

 private:
  /// A multimodal checkpoint may store its head under either name, whatever its decoder's prefix.
  std::string find_head_name(const std::string& default_name) const {
    for (const char* name : {default_name.c_str(), "lm_head", "language_model.lm_head"}) {
      if (stores_matrix(tensors_, name)) return name;
    }
    return default_name;
  }

  Matrix transposed_or_mxfp4(const MatrixRequest& request, int count) const {
    using enum TensorRequest::Content;
    const auto& [name, rows, columns, role] = request;
    if (!mxfp4_) {
      return {count, rows, columns, Matrix::Encoding::transposed,
              get({name, {count, columns, rows}, role, columns})};
    }
    const int groups = columns / 32;
    return {count,
            rows,
            columns,
            Matrix::Encoding::mxfp4,
            get({name + "_blocks", {count, rows, groups, 16}, role, columns, mxfp4_values}),
            get({name + "_scales", {count, rows, groups}, role, columns, mxfp4_scales})};
  }

  Scheme scheme_;
  const TensorSource& tensors_;
  bool mxfp4_;
  bool random_codes_;
};

}  // namespace

std::unique_ptr<Checkpoint> named_tensors(const Scheme& scheme, const TensorSource& tensors,
                                          bool random) {
  return std::make_unique<NamedTensors>(scheme, tensors, random);
}

}  // namespace treadle::families
