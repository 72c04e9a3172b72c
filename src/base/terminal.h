#pragma once

#include <string>
#include <string_view>

// Output that may be displayed on a terminal. Text from a model, a file or a peer can contain
// escape sequences, so it reaches stderr only through these functions. They ignore write errors:
// a closed stderr must not fail the operation that reports to it.

namespace treadle {

/// Replaces each byte of a control character (C0, DEL or C1) or of invalid UTF-8 with `\xNN`.
/// The ASCII characters in `allowed_controls` are preserved.
std::string escape_controls(std::string_view text, std::string_view allowed_controls = {});

/// Writes `text` to stderr as exactly one line, with control characters escaped.
void print_diagnostic(std::string_view text);

/// Overwrites the current terminal line on stderr with `text`, with control characters escaped.
/// Empty `text` erases the line. The caller checks that stderr is a terminal.
void draw_status_line(std::string_view text);

/// Sets the format of every spdlog logger: timestamp, level, and the message as one escaped line.
void set_log_format();

}  // namespace treadle
