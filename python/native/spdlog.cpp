// spdlog's shared library needs a newer C++ runtime than Python's process may have loaded, so the
// module compiles the little of it that the engine uses.

#include <spdlog/spdlog.h>
// The definitions need the declarations above.
#include <spdlog/common-inl.h>
#include <spdlog/details/backtracer-inl.h>
#include <spdlog/details/log_msg-inl.h>
#include <spdlog/details/log_msg_buffer-inl.h>
#include <spdlog/details/os-inl.h>
#include <spdlog/details/periodic_worker-inl.h>
#include <spdlog/details/registry-inl.h>
#include <spdlog/logger-inl.h>
#include <spdlog/pattern_formatter-inl.h>
#include <spdlog/sinks/ansicolor_sink-inl.h>
#include <spdlog/sinks/sink-inl.h>
#include <spdlog/spdlog-inl.h>

#include "base/terminal.h"
#include "bindings.h"

void treadle::log_to_stderr() {
  spdlog::set_default_logger(spdlog::create<spdlog::sinks::ansicolor_stderr_sink_mt>("treadle"));
  set_log_format();
}
