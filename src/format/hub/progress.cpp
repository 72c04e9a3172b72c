#include "format/hub/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/terminal.h"
#include "format/hub/settings.h"

namespace treadle::hub {

std::string size_text(double bytes) {
  const int power = std::clamp(static_cast<int>(std::log10(std::max(bytes, 1.0))) / 3, 1, 4);
  return fmt::format("{:.1f} {}B", bytes / std::pow(1000, power), " kMGT"[power]);
}

Progress::Progress(std::string name, uint64_t done, uint64_t total)
    : name_(std::move(name)),
      first_(done),
      done_(done),
      total_(total),
      visible_(shows_progress()) {}

Progress::~Progress() {
  if (visible_) draw_status_line("");
}

void Progress::add_bytes(int64_t byte_count) {
  const std::scoped_lock lock(mutex_);
  done_ += byte_count;
  const auto now = Clock::now();
  if (!visible_ || now - drawn_ < std::chrono::milliseconds(100)) return;
  drawn_ = now;
  const double seconds = std::max(std::chrono::duration<double>(now - started_).count(), 0.1);
  const double rate =
      std::max((static_cast<double>(done_) - static_cast<double>(first_)) / seconds, 1.0);
  const auto left = static_cast<uint64_t>(static_cast<double>(total_ - done_) / rate);
  // At most 80 columns, since a line that wraps cannot be redrawn.
  draw_status_line(fmt::format("{:.32} {:3}% of {}, {}/s, {}:{:02} left", name_,
                               100 * done_ / total_, size_text(total_), size_text(rate), left / 60,
                               left % 60));
}

}  // namespace treadle::hub
