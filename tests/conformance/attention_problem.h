#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "base/integers.h"
#include "treadle/attention.h"

namespace treadle::conformance {

/// The arrays of a paged attention call, and a plain double-precision answer.
struct AttentionProblem {
  struct Shape {
    int heads, kv_heads, head_size, page_size;
    int window = 0;
    bool sinks = false;
  };
  struct Row {
    int start, count;
    std::vector<PageId> pages = {};
  };
  /// An element of the output, and what it would be if every value were positive.
  struct Answer {
    double value = 0, magnitude = 0;
  };

  Shape shape;
  std::vector<Row> rows;
  int page_count = 0;
  std::vector<float> queries = {}, keys = {}, values = {}, sinks = {};

  float scale() const { return 1 / std::sqrt(static_cast<float>(shape.head_size)); }
  int tokens() const { return static_cast<int>(queries.size()) / (shape.heads * shape.head_size); }
  int first_key(int position) const {
    return shape.window > 0 ? std::max(0, position - shape.window + 1) : 0;
  }
  size_t place(const Row& row, int position, int kv_head) const {
    const size_t page = index_of(row.pages[position / shape.page_size]);
    return ((page * shape.page_size + position % shape.page_size) * shape.kv_heads + kv_head) *
           shape.head_size;
  }

  /// Scattered pages that hold NaN wherever no query looks. `round` makes a number storable.
  static AttentionProblem random(Shape shape, std::vector<Row> rows, float (*round)(float)) {
    AttentionProblem problem{shape, std::move(rows), 3};
    std::mt19937 random(shape.heads + shape.window);
    const auto draw = [&] { return round(static_cast<float>(random() % 4001) / 1000 - 2); };
    const auto pages_of = [&](const Row& row) {
      return ceil_div(row.start + row.count, shape.page_size);
    };
    for (const Row& row : problem.rows) problem.page_count += pages_of(row);
    std::vector<PageId> unused(problem.page_count);
    for (int page = 0; page < problem.page_count; ++page) unused[page] = PageId{page};
    std::ranges::shuffle(unused, random);

    const int width = shape.kv_heads * shape.head_size;
    problem.keys.assign(static_cast<size_t>(problem.page_count) * shape.page_size * width, NAN);
    problem.values = problem.keys;
    for (Row& row : problem.rows) {
      row.pages.assign(unused.end() - pages_of(row), unused.end());
      unused.resize(unused.size() - row.pages.size());
      for (int key = problem.first_key(row.start); key < row.start + row.count; ++key) {
        std::generate_n(&problem.keys[problem.place(row, key, 0)], width, draw);
        std::generate_n(&problem.values[problem.place(row, key, 0)], width, draw);
      }
      std::generate_n(std::back_inserter(problem.queries),
                      row.count * shape.heads * shape.head_size, draw);
    }
    for (int head = 0; head < shape.heads && shape.sinks; ++head) {
      problem.sinks.push_back(3 * draw());
    }
    return problem;
  }

  std::vector<Answer> solve() const {
    std::vector<Answer> answers(queries.size());
    size_t at = 0;
    for (const Row& row : rows) {
      for (int position = row.start; position < row.start + row.count; ++position) {
        for (int head = 0; head < shape.heads; ++head, at += shape.head_size) {
          solve_query(row, position, head, &queries[at], &answers[at]);
        }
      }
    }
    return answers;
  }

  void solve_query(const Row& row, int position, int head, const float* query, Answer* out) const {
    const int size = shape.head_size;
    double total = sinks.empty() ? 0 : std::exp(double{sinks[head]});
    for (int key = first_key(position); key <= position; ++key) {
      const size_t at = place(row, key, head / (shape.heads / shape.kv_heads));
      const double weight =
          std::exp(scale() * std::inner_product(query, query + size, &keys[at], 0.0, std::plus(),
                                                std::multiplies<double>()));
      total += weight;
      for (int i = 0; i < size; ++i) {
        out[i].value += weight * values[at + i];
        out[i].magnitude += weight * std::abs(values[at + i]);
      }
    }
    for (int i = 0; i < size; ++i) out[i] = {out[i].value / total, out[i].magnitude / total};
  }
};

inline float round_to_bf16(float value) { return static_cast<float>(Bf16::from(value)); }

/// Awkward sizes, each with decodes, short chunks and long ones, at the edges of pages and tiles.
inline std::vector<AttentionProblem> awkward_problems(float (*round)(float)) {
  std::vector<AttentionProblem> problems;
  for (const AttentionProblem::Shape shape : {AttentionProblem::Shape{2, 2, 64, 16},
                                              {6, 2, 128, 48, 0, true},
                                              {7, 1, 64, 32, 5},
                                              {8, 1, 64, 64, 128, true},
                                              {20, 1, 128, 16, 64, true},
                                              {3, 3, 128, 256, 1},
                                              {4, 2, 64, 80, 700},
                                              {3, 1, 256, 16},
                                              {2, 1, 512, 32, 300}}) {
    problems.push_back(AttentionProblem::random(
        shape, {{0, 1}, {127, 1}, {128, 1}, {0, 70}, {1023, 3}, {250, 8}, {13, 131}, {2100, 1}},
        round));
  }
  problems.push_back(AttentionProblem::random({8, 2, 64, 16, 0, true}, {{5000, 1}}, round));
  return problems;
}

}  // namespace treadle::conformance
