#pragma once

namespace nanobind {
class module_;
}

namespace treadle {

void bind_ops(nanobind::module_& module);
void log_to_stderr();

}  // namespace treadle
