// Continues one prompt in two ways at once, greedily and by sampling, with a scheduler of its own.
// The second sequence shares the first one's pages and does not read the prompt again.
//
// Usage: packed_steps CHECKPOINT_FOLDER TOKEN_ID...

#include <treadle/session.h>

#include <array>
#include <iostream>
#include <string>
#include <vector>

namespace {

using namespace treadle;

constexpr int kNewTokens = 16;

struct Sequence {
  SlotId slot;
  std::vector<TokenId> tokens;
  std::vector<PageId> pages;
};

/// Runs the sequences' unread tokens in one step, and adds a token to each.
void extend(Session& session, std::span<Sequence> sequences, int& next_page) {
  std::vector<PackedRow> rows;
  std::vector<TokenId> tokens;
  for (Sequence& sequence : sequences) {
    const int start = session.position(sequence.slot);
    const int end = static_cast<int>(sequence.tokens.size());
    while (std::ssize(sequence.pages) * session.layout().page_size < end) {
      sequence.pages.push_back(PageId{next_page++});
    }
    rows.push_back({sequence.slot, sequence.pages, start, end - start, 0, /*samples=*/true});
    tokens.insert(tokens.end(), sequence.tokens.begin() + start, sequence.tokens.end());
  }
  const std::vector<RowOutput> outputs = session.step({rows, tokens});
  for (size_t i = 0; i < sequences.size(); ++i) {
    sequences[i].tokens.push_back(outputs[i].predictions.back().token);
  }
}

void run(const std::string& folder, const std::vector<TokenId>& prompt) {
  Session session(folder, Device::automatic, {.max_sequences = 2});
  std::array sequences{Sequence{SlotId{0}, prompt}, Sequence{SlotId{1}, prompt}};
  auto& [greedy, sampled] = sequences;
  session.begin(greedy.slot, {.temperature = 0}, prompt);
  session.begin(sampled.slot, {.temperature = 0.8F, .top_p = 0.95F, .seed = 1}, prompt);

  int next_page = 0;
  extend(session, {&greedy, 1}, next_page);

  // A prefix hit takes whole pages, and leaves a token to run, from which the next is drawn.
  const int page_size = session.layout().page_size;
  const int shared_pages = static_cast<int>(prompt.size() - 1) / page_size;
  sampled.pages.assign(greedy.pages.begin(), greedy.pages.begin() + shared_pages);
  session.copy_rings(greedy.slot, sampled.slot);
  session.set_position(sampled.slot, shared_pages * page_size);

  for (int i = 0; i < kNewTokens; ++i) extend(session, sequences, next_page);

  for (const Sequence& sequence : sequences) {
    for (const TokenId token : std::span(sequence.tokens).subspan(prompt.size(), kNewTokens)) {
      std::cout << token << ' ';
    }
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "Usage: packed_steps CHECKPOINT_FOLDER TOKEN_ID...\n";
    return 2;
  }
  try {
    std::vector<TokenId> prompt;
    for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));
    run(argv[1], prompt);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
