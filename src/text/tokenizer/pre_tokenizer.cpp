#include "text/tokenizer/pre_tokenizer.h"

#include <span>

#include "text/tokenizer/unicode.h"

namespace treadle::tokenizer {
namespace {

using Stages = std::span<const std::variant<Split, MarkSpaces>>;

void run(Stages stages, std::string_view piece, bool starts_text, const WordSink& sink);

void run_stage(const Split& split, Stages next, std::string_view piece, bool starts_text,
               const WordSink& sink) {
  using enum Split::Behavior;
  size_t begin = 0;  // Of the piece being gathered.
  const auto cut = [&](size_t end) {
    run(next, slice(piece, {begin, end}), starts_text && begin == 0, sink);
    begin = end;
  };
  const auto take = [&](TextRange range, bool is_match) {
    if (range.begin == range.end) return;
    const bool is_delimiter = is_match != split.invert;
    // A range that joins the one after it cuts only at its start.
    const bool joins_next =
        split.behavior == (is_delimiter ? merged_with_next : merged_with_previous);
    if (is_delimiter && split.behavior == removed) {
      begin = range.end;
    } else {
      cut(joins_next ? range.begin : range.end);
    }
  };
  size_t done = 0;
  for (; const auto match = split.pattern.find(piece, done); done = match->end) {
    take({done, match->begin}, false);
    take(*match, true);
  }
  take({done, piece.size()}, false);
  cut(piece.size());
}

void run_stage(const MarkSpaces& mark, Stages next, std::string_view piece, bool starts_text,
               const WordSink& sink) {
  using enum MarkSpaces::Prepend;
  const bool prepend = mark.prepend == always || (mark.prepend == first && starts_text);
  std::string marked;
  if (prepend && !piece.starts_with(' ') && !piece.starts_with(mark.space)) marked = mark.space;
  for (const char byte : piece) {
    if (byte == ' ') {
      marked += mark.space;
    } else {
      marked += byte;
    }
  }
  run(next, marked, starts_text, sink);
}

void run(Stages stages, std::string_view piece, bool starts_text, const WordSink& sink) {
  if (piece.empty()) return;
  if (stages.empty()) return sink(piece);
  std::visit(
      [&](const auto& stage) { run_stage(stage, stages.subspan(1), piece, starts_text, sink); },
      stages.front());
}

}  // namespace

void PreTokenizer::split(std::string_view text, bool starts_text, const WordSink& sink) const {
  run(stages, text, starts_text, sink);
}

}  // namespace treadle::tokenizer
