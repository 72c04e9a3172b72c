#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "local/client.h"
#include "server/openai_logprobs.h"

namespace treadle {
namespace {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_options(nb::module_& module) {
  nb::enum_<Device>(module, "Device")
      .value("auto", Device::automatic)
      .value("cpu", Device::cpu)
      .value("cuda", Device::cuda)
      .value("mlx", Device::mlx);
  nb::enum_<KvType>(module, "KvType").value("bf16", KvType::bf16).value("fp8", KvType::fp8);
  nb::enum_<Quantization>(module, "Quantization")
      .value("none", Quantization::none)
      .value("int8", Quantization::int8)
      .value("int4", Quantization::int4);
  nb::class_<ExecutorOptions>(module, "ExecutorOptions")
      .def_rw("max_model_len", &ExecutorOptions::max_model_len)
      .def_rw("max_sequences", &ExecutorOptions::max_sequences)
      .def_rw("max_step_tokens", &ExecutorOptions::max_step_tokens)
      .def_rw("kv_cache_bytes", &ExecutorOptions::kv_cache_bytes)
      .def_rw("gpu_memory_utilization", &ExecutorOptions::gpu_memory_utilization)
      .def_rw("kv_type", &ExecutorOptions::kv_type)
      .def_rw("precise_activations", &ExecutorOptions::precise_activations)
      .def_rw("threads", &ExecutorOptions::threads);
  nb::class_<ModelFlags>(module, "ModelFlags")
      .def(nb::init())
      .def_rw("model", &ModelFlags::model)
      .def_rw("draft_model", &ModelFlags::draft_model)
      .def_rw("chat_template", &ModelFlags::chat_template)
      .def_rw("revision", &ModelFlags::revision)
      .def_rw("device", &ModelFlags::device)
      .def_rw("quantization", &ModelFlags::quantization)
      .def_rw("executor", &ModelFlags::executor)
      .def_rw("prefix_caching", &ModelFlags::prefix_caching)
      .def_rw("lookup_speculation", &ModelFlags::lookup_speculation)
      .def_rw("random_weights", &ModelFlags::random_weights);
}

void bind_server(nb::module_& module) {
  nb::class_<LocalServer>(module, "Server")
      .def(nb::init<const ModelFlags&, std::vector<std::string>>(), WithoutGil())
      .def("fault", [](const LocalServer& server) { return server.pipeline.engine.fault(); })
      .def("context",
           [](const LocalServer& server) { return context_limit(server.pipeline.engine.layout()); })
      .def(
          "encode",
          [](const LocalServer& server, const std::string& text) {
            return server.pipeline.text.tokenizer().encode(text, {.add_special_tokens = true});
          },
          WithoutGil())
      .def("token_name", [](const LocalServer& server, TokenId token) {
        return token_name(server.pipeline.text.tokenizer(), token);
      });

  using Piece = LocalClient::Piece;
  nb::class_<Piece>(module, "Piece")
      .def_ro("id", &Piece::id)
      .def_ro("status", &Piece::status)
      .def_ro("body", &Piece::body)
      .def_ro("last", &Piece::last);
  nb::class_<LocalClient>(module, "Client")
      .def(nb::init<LocalServer&>(), nb::keep_alive<1, 2>())
      .def("send", &LocalClient::send, WithoutGil())
      .def("cancel", &LocalClient::cancel, WithoutGil())
      .def(
          "receive",
          [](LocalClient& client, int milliseconds) {
            return client.receive(std::chrono::milliseconds(milliseconds));
          },
          WithoutGil())
      .def("fileno", &LocalClient::descriptor);
}

}  // namespace
}  // namespace treadle

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // A daemon thread may hold a model until the process ends.
  nanobind::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const treadle::InvalidArgument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    }
  });
  module.attr("__version__") = TREADLE_VERSION;
  treadle::log_to_stderr();
  treadle::bind_options(module);
  treadle::bind_server(module);
  treadle::bind_ops(module);
}
