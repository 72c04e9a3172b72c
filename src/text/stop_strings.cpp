#include "text/stop_strings.h"

#include <numeric>
#include <unordered_map>
#include <vector>

namespace treadle {
namespace {

uint64_t edge(uint32_t node, char byte) { return uint64_t{node} << 8 | static_cast<uint8_t>(byte); }

}  // namespace

/// An Aho-Corasick automaton.
class StopStrings::Automaton {
 public:
  /// A state: a prefix of some stop.
  struct Node {
    uint32_t length = 0;
    uint32_t fallback = 0;     ///< The longest proper suffix that is also a state.
    uint32_t stop = 0;         ///< The longest stop that ends here,
    uint32_t stop_length = 0;  ///< if this is not zero.
  };

  explicit Automaton(std::span<const std::string> stops);

  uint32_t advance(uint32_t node, char byte) const;
  const Node& get_node(uint32_t node) const { return nodes_[node]; }

 private:
  std::vector<Node> nodes_;
  std::unordered_map<uint64_t, uint32_t> edges_;
};

StopStrings::Automaton::Automaton(std::span<const std::string> stops) : nodes_(1) {
  // All stops grow together, a byte at a time, so that a state's fallback is complete before it.
  std::vector<uint32_t> tips(stops.size());
  std::vector<uint32_t> growing(stops.size());
  std::iota(growing.begin(), growing.end(), 0);
  for (uint32_t length = 1; !growing.empty(); ++length) {
    std::erase_if(growing, [&](uint32_t stop) { return stops[stop].size() < length; });
    for (const uint32_t stop : growing) {
      const char byte = stops[stop][length - 1];
      const uint32_t parent = tips[stop];
      const auto [child, is_new] = edges_.try_emplace(edge(parent, byte), nodes_.size());
      tips[stop] = child->second;
      if (is_new) {
        const uint32_t fallback = parent == 0 ? 0 : advance(nodes_[parent].fallback, byte);
        nodes_.push_back({length, fallback, nodes_[fallback].stop, nodes_[fallback].stop_length});
      }
      Node& node = nodes_[tips[stop]];
      if (stops[stop].size() == length && node.stop_length < length) {
        node.stop = stop;
        node.stop_length = length;
      }
    }
  }
}

uint32_t StopStrings::Automaton::advance(uint32_t node, char byte) const {
  for (;; node = nodes_[node].fallback) {
    if (const auto child = edges_.find(edge(node, byte)); child != edges_.end()) {
      return child->second;
    }
    if (node == 0) return 0;
  }
}

StopStrings::StopStrings(std::span<const std::string> stops)
    : automaton_(std::make_shared<const Automaton>(stops)) {}

std::string StopStrings::push(std::string_view text) {
  if (matched_) return {};
  for (const char byte : text) {
    held_ += byte;
    node_ = automaton_->advance(node_, byte);
    if (const auto& node = automaton_->get_node(node_); node.stop_length > 0) {
      matched_ = node.stop;
      held_.resize(held_.size() - node.stop_length);
      return finish();
    }
  }
  const size_t safe = held_.size() - automaton_->get_node(node_).length;
  std::string released = held_.substr(released_, safe - released_);
  released_ = safe;
  // Erasing on every call would move a long partial match again and again.
  if (released_ >= held_.size() / 2) {
    held_.erase(0, released_);
    released_ = 0;
  }
  return released;
}

std::string StopStrings::finish() {
  std::string rest = held_.substr(released_);
  held_.clear();
  released_ = 0;
  node_ = 0;
  return rest;
}

}  // namespace treadle
