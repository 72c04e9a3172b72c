#include "cache/prefix_index.h"

#include <cassert>

#include "base/integers.h"

namespace treadle {

std::string PrefixIndex::key(Prefix prefix, size_t depth) const {
  const auto tokens = prefix.tokens.subspan(depth * page_size_, page_size_);
  std::string bytes(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes());
  // The tokens have a fixed length, so no partition can pass for another.
  if (depth == 0) bytes += prefix.partition;
  return bytes;
}

std::vector<PageId> PrefixIndex::find(Prefix prefix) const {
  std::vector<PageId> path;
  const Children* children = &roots_;
  while (path.size() < prefix.tokens.size() / page_size_) {
    const auto child = children->find(key(prefix, path.size()));
    if (child == children->end()) break;
    path.push_back(child->second);
    children = &nodes_[index_of(child->second)].children;
  }
  return path;
}

PageId PrefixIndex::insert(Prefix prefix, std::span<const PageId> path) {
  const size_t depth = path.size() - 1;
  const PageId page = path.back();
  Children& siblings = depth == 0 ? roots_ : nodes_[index_of(path[depth - 1])].children;
  const auto [entry, added] = siblings.try_emplace(key(prefix, depth), page);
  if (added) {
    if (index_of(page) >= std::ssize(nodes_)) nodes_.resize(index_of(page) + 1);
    nodes_[index_of(page)] = {.siblings = &siblings, .entry = entry};
  }
  return entry->second;
}

void PrefixIndex::erase(PageId page) {
  if (index_of(page) >= std::ssize(nodes_)) return;
  Node& node = nodes_[index_of(page)];
  if (node.siblings == nullptr) return;
  assert(node.children.empty());
  node.siblings->erase(node.entry);
  node.siblings = nullptr;
}

}  // namespace treadle
