#include "backend/cuda/step/forward.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/kernel_names.h"
#include "backend/cuda/kernels/routing.h"

namespace treadle::cuda {
namespace {

using namespace kernel_names;

class Pass {
 public:
  Pass(Queue& queue, const ForwardContext& context, const StepShape& shape)
      : queue_(queue),
        context_(context),
        program_(context.program),
        work_(context.workspace),
        shape_(shape),
        arrays_(&work_.all),
        tokens_(shape.tokens),
        end_(shape.outputs > 0 ? program_.ops.size() : program_.tail) {}

  void run() {
    prepare();
    run_ops(program_.tail);
    if (shape_.outputs == 0) return skip_tail();
    if (shape_.gathers) gather();
    run_ops(end_);
    run_head();
  }

 private:
  template <class T>
  StepArray<T> array(int index) const {
    return {context_.block, index};
  }

  void run_ops(int end) {
    for (; index_ < end; ++index_) {
      std::visit([this](const auto& op) { run(op); }, program_.ops[index_]);
    }
  }

  /// The last to read a window's keys and values still has to store them.
  void skip_tail() {
    for (const Op& op : std::span(program_.ops).subspan(program_.tail)) {
      if (const auto* attention = std::get_if<AttentionOp>(&op)) store_ring(*attention);
    }
  }

  /// From here on, only the tokens that have outputs take part.
  void gather() {
    const Residual all = residual(index_);
    arrays_ = &work_.gathered;
    tokens_ = shape_.outputs;
    run_gather(queue_, tokens_,
               {array<int>(StepPlanner::kOutputTokens), all, residual(index_),
                work_.all.side_inputs, arrays_->side_inputs, program_.side_stride()});
  }

  bool gathered() const { return arrays_ == &work_.gathered; }

  /// The residual stream, as the op of this index reads it.
  Residual residual(int index) const {
    const int width = program_.padded_width();
    return {arrays_->residual, arrays_->squares, Panel::of(arrays_->weighted, tokens_, width),
            program_.norms[index].weight, width};
  }

  NormInput norm(const DeviceNorm& norm) const {
    return {arrays_->squares, program_.padded_width() / kTileRows, 1.0F / program_.width,
            norm.epsilon};
  }

  NormInput norm() const { return norm(program_.norms[index_]); }

  /// The stream times the weight of another norm than the op's own.
  Panel reweigh(const DeviceNorm& norm) {
    Residual stream = residual(index_);
    stream.weighted.data = work_.reweighted;
    stream.norm_weight = norm.weight;
    run_reweigh(queue_, tokens_, stream);
    return stream.weighted;
  }

  Panel inner(const PackedLinear& reader) const {
    return Panel::of(work_.inner, tokens_, reader.weights.columns());
  }

  void multiply(const char* name, const PackedLinear& linear, const LinearPlan& plan,
                LinearParams params) {
    params.weights = linear.weights;
    params.bias = linear.bias;
    params.reordered_input = work_.reordered;
    if (tokens_ <= kNarrowTokens) params.idle_work = linear.idle_work;
    if (device_traits().hopper) params.bus = {work_.bus_marks, ++products_ + 1};
    run_linear(queue_, name, plan, params);
    berth_ = plan.takes_guest ? Berth::guest : Berth::host;
  }

  void multiply(const char* name, const PackedLinear& linear, const LinearParams& params) {
    multiply(name, linear, plan_linear(linear.weights, params.tokens, berth_, device_traits()),
             params);
  }

  /// The parameters of a block's first product, which reads the normalised residual stream.
  LinearParams reading_residual(Epilogue epilogue = Epilogue::store) const {
    return {.input = residual(index_).weighted,
            .tokens = tokens_,
            .norm = norm(),
            .factors = work_.factors,
            .epilogue = epilogue};
  }

  void multiply_into(const char* name, const PackedLinear& linear, LinearParams params,
                     Bf16* rows) {
    params.epilogue = Epilogue::store_bf16;
    params.panel = Panel::row_major(rows, linear.weights.rows());
    multiply(name, linear, params);
  }

  void join(const DeviceJoin& join, const JoinParams::Branch& first,
            const JoinParams::Branch& second = {}) {
    run_join(queue_, tokens_,
             {{first, second}, join.norm, join.scale, program_.width, residual(index_ + 1)});
  }

  /// A block's last product.
  void add_to_residual(const char* name, const PackedLinear& linear, const DeviceJoin& how = {}) {
    LinearParams params{.input = inner(linear), .tokens = tokens_};
    if (how.norm) {
      multiply_into(name, linear, params, work_.outputs);
      return join(how, {work_.outputs});
    }
    params.epilogue = Epilogue::residual;
    params.residual = residual(index_ + 1);
    multiply(name, linear, params);
  }

  void place(int index) {
    const LayerGroup& group = program_.groups[index];
    PlaceParams params{
        .positions = work_.all.positions,
        .token_rows = work_.token_rows,
        .rows = array<RowPages>(StepPlanner::array(index, StepPlanner::kRowPages)),
        .tables = array<int>(StepPlanner::array(index, StepPlanner::kAttentionArrays)),
        .page_shift = kPageShift,
        .frequencies = group.frequencies,
        .frequency_count = group.shape.head_size / 2,
        .rope_scale = group.rope.scale,
        .places = work_.places[index],
        .turns = work_.all.turns[index]};
    run_place(queue_, tokens_, params);
    if (!shape_.gathers || shape_.outputs == 0 || group.tail_readers == 0) return;
    params.turns = work_.gathered.turns[index];
    params.chosen_positions = work_.gathered.positions;
    params.chosen = array<int>(StepPlanner::kOutputTokens);
    run_place(queue_, shape_.outputs, params);
  }

  void prepare() {
    run_resolve(queue_, shape_.rows,
                {.rows = array<StepRow>(StepPlanner::kRows),
                 .given_tokens = array<TokenId>(StepPlanner::kTokens),
                 .capacity = tokens_,
                 .cursors = context_.cursors,
                 .tokens = work_.tokens,
                 .positions = arrays_->positions,
                 .token_rows = work_.token_rows});
    for (int index = 0; index < std::ssize(program_.groups); ++index) place(index);
    run_embed(queue_, tokens_,
              {program_.embedding, work_.tokens, program_.embedding_scale, residual(0)});
    if (program_.side_inputs) make_side_inputs(*program_.side_inputs);
  }

  void make_side_inputs(const DeviceSideInputs& inputs) {
    multiply_into(kSideProjection, inputs.projection,
                  {.input = reweigh({program_.ones}), .tokens = tokens_}, arrays_->side_inputs);
    SideInputParams params = inputs.params;
    params.rows = arrays_->side_inputs;
    params.row_stride = program_.side_stride();
    params.tokens = work_.tokens;
    run_side_inputs(queue_, tokens_, params);
    berth_ = Berth::host;
  }

  void project_heads(const AttentionOp& op, const KvView& cache) {
    const AttentionShape& shape = program_.groups[op.group].shape;
    const HeadOutputs heads{.queries = work_.queries,
                            .query_rows = shape.kv_heads * shape.group * shape.head_size,
                            .key_rows = op.borrows ? 0 : shape.kv_heads * shape.head_size,
                            .head_shift = std::countr_zero(static_cast<unsigned>(shape.head_size)),
                            .turns = arrays_->turns[op.group],
                            .places = work_.places[op.group],
                            .cache = cache};
    LinearParams params = reading_residual(op.is_plain() ? Epilogue::heads : Epilogue::store);
    params.floats = work_.head_rows;
    params.heads = heads;
    multiply(kQueryKeyValue, op.query_key_value, params);
    if (op.is_plain()) return;
    run_head_norm(queue_, tokens_,
                  {work_.head_rows,
                   op.query_key_value.weights.rows(),
                   {op.query_norm, op.key_norm, op.value_norm},
                   heads});
  }

  void store_ring(const AttentionOp& op) {
    const int runs = shape_.groups[op.group].ring_runs;
    if (runs == 0 || !op.reads_last) return;
    run_ring_store(
        queue_, runs,
        {array<RingRun>(StepPlanner::array(op.group, StepPlanner::kRingRuns)),
         context_.cache.view(op.group, op.layer), program_.groups[op.group].shape.kv_heads});
  }

  void run(const AttentionOp& op) {
    const KvView cache = context_.cache.view(op.group, op.layer);
    project_heads(op, cache);

    const StepShape::Group& group = shape_.groups[op.group];
    AttentionParams params{.shape = program_.groups[op.group].shape,
                           .scale = op.scale,
                           .sinks = op.sinks,
                           .queries = work_.queries,
                           .positions = arrays_->positions,
                           .cache = cache,
                           .output = inner(op.output),
                           .partials = work_.partials,
                           .past_is_ready = !gathered()};
    if (op.first_gate != 0) {
      params.gate_stride = op.query_key_value.weights.rows();
      params.gates = work_.head_rows + op.first_gate;
    }
    const auto lists =
        gathered() ? StepPlanner::kTailAttentionArrays : StepPlanner::kAttentionArrays;
    AttentionPlanner::bind(params, context_.block, StepPlanner::array(op.group, lists));
    run_attention(queue_, gathered() ? group.tail_attention : group.attention, params);
    berth_ = Berth::host;
    store_ring(op);
    add_to_residual(kAttentionOutput, op.output, op.join);
  }

  void run(const DeltaNetOp& op) {
    const int stride = op.input.weights.rows();
    if (op.gates) multiply_into(kDeltaInput, *op.gates, reading_residual(), work_.delta_gates);
    multiply_into(kDeltaInput, op.input, reading_residual(), work_.delta_rows);
    run_delta_net(queue_, shape_.delta,
                  {.weights = op.weights,
                   .rows = work_.delta_rows,
                   .row_stride = stride,
                   .gates = op.gates ? work_.delta_gates : work_.delta_rows + op.head_rows(),
                   .gate_stride = op.gates ? op.gates->weights.rows() : stride,
                   .positions = arrays_->positions,
                   .states = context_.cache.delta_states() + op.first_state,
                   .slot_stride = program_.delta_states,
                   .output = inner(op.output),
                   .runs = array<DeltaRun>(StepPlanner::kDeltaRuns),
                   .chunks = array<DeltaChunk>(StepPlanner::kDeltaChunks),
                   .first_chunks = array<int>(StepPlanner::kFirstChunks),
                   .tiles = work_.delta_tiles,
                   .terms = work_.delta_terms});
    berth_ = Berth::host;
    add_to_residual(kDeltaOutput, op.output);
  }

  void run(const MlpOp& op) {
    LinearParams params = reading_residual(Epilogue::gate);
    params.panel = inner(op.down);
    params.activation = op.activation;
    multiply(kGateUp, op.gate_up, params);
    add_to_residual(kDown, op.down, op.join);
  }

  void run(const SideOp& op) {
    const SideInputParams& inputs = program_.side_inputs->params;
    multiply(kSideGate, op.gate,
             {.input = residual(index_).weighted, .tokens = tokens_, .floats = work_.head_rows});
    run_activation(queue_, tokens_,
                   {.gates = work_.head_rows,
                    .gate_stride = op.gate.weights.rows(),
                    .values = arrays_->side_inputs + op.index * inputs.size,
                    .value_stride = program_.side_stride(),
                    .columns = inputs.size,
                    .activation = op.activation,
                    .output = inner(op.down)});
    add_to_residual(kSideDown, op.down, op.join);
  }

  void run_shared_expert(const ExpertsOp::Shared& shared, const Activation& activation) {
    LinearParams params = reading_residual(Epilogue::gate);
    params.panel = inner(shared.down);
    params.activation = activation;
    if (shared.norm) {
      params.input = reweigh(shared.norm);
      params.norm = norm(shared.norm);
    }
    multiply(kSharedGateUp, shared.gate_up, params);
    multiply_into(kSharedDown, shared.down, {.input = params.panel, .tokens = tokens_},
                  work_.outputs);
  }

  void multiply_experts(const char* name, const PackedLinear& linear, const Routing& routing,
                        LinearParams params) {
    params.routing = routing;
    multiply(name, linear, plan_experts(linear.weights, routing.load, berth_, device_traits()),
             params);
  }

  /// Leaves their outputs in `sorted`.
  void run_routed_experts(const ExpertsOp& op, const Routing& routing) {
    const Panel input = residual(index_).weighted;
    const int width = program_.padded_width();
    LinearParams gate_up{
        .awaits_tiles = true, .epilogue = Epilogue::gate, .activation = op.activation};
    if (routing.narrow()) {
      gate_up.input = input;
      gate_up.input.group_stride = 0;
      gate_up.factors = routing.factors;
      gate_up.factor_mask = tokens_ - 1;
      gate_up.panel = inner(op.down);
    } else {
      const int columns = expert_columns(routing.load);
      gate_up.input = Panel::wide(work_.sorted, columns);
      gate_up.factors = work_.sorted_factors;
      gate_up.panel = Panel::wide(work_.inner, columns);
      run_dispatch(queue_, {routing, expert_tile_tokens(routing.load, device_traits()), width,
                            input, gate_up.input, work_.sorted_factors});
    }
    multiply_experts(kExpertGateUp, op.gate_up, routing, gate_up);
    multiply_experts(kExpertDown, op.down, routing,
                     {.input = gate_up.panel,
                      .epilogue = Epilogue::store_bf16,
                      .panel = Panel::row_major(work_.sorted, width)});
  }

  void run(const ExpertsOp& op) {
    if (op.shared) run_shared_expert(*op.shared, op.activation);
    Routing routing = work_.routing;
    routing.load = {tokens_, op.experts, op.active};
    routing.ends_with_shared = op.ends_with_shared;
    routing.logit_count = op.logit_count;
    routing.bias = op.router.bias;
    routing.live_tokens =
        array<int>(gathered() ? StepPlanner::kOutputTokens : StepPlanner::kTokens).size_address();
    const Panel input = op.router_norm ? reweigh(op.router_norm) : residual(index_).weighted;
    run_router(queue_, {routing, op.router.weights, input, norm()});
    run_choice(queue_, routing);
    berth_ = Berth::host;
    run_routed_experts(op, routing);

    const bool is_last =
        std::none_of(program_.ops.begin() + index_ + 1, program_.ops.begin() + end_,
                     [](const Op& later) { return std::holds_alternative<ExpertsOp>(later); });
    const bool joins = op.has_branches() || op.join.norm;
    run_combine(queue_, {.routing = routing,
                         .outputs = work_.sorted,
                         .scales = op.scales,
                         .shared = op.shared && !op.has_branches() ? work_.outputs : nullptr,
                         .residual = residual(index_ + 1),
                         .sums = joins ? work_.routed : nullptr,
                         .report = is_last ? context_.experts_used : nullptr});
    if (!joins) return;
    JoinParams::Branch shared;
    if (op.shared && op.has_branches()) shared = {work_.outputs, op.shared->output_norm};
    join(op.join, {work_.routed, op.routed_norm}, shared);
  }

  void run_head() {
    LinearParams params = reading_residual();
    params.floats = work_.logits;
    multiply(kHead, {program_.head}, params);
    if (program_.logit_cap == 0) return;
    run_cap(queue_, shape_.outputs, {work_.logits, program_.head.rows(), program_.logit_cap});
  }

  Queue& queue_;
  const ForwardContext& context_;
  const Program& program_;
  const Workspace& work_;
  const StepShape& shape_;
  const TokenArrays* arrays_;
  int tokens_;
  int end_;        ///< Of the ops that this step runs.
  int index_ = 0;  ///< Of the op being queued.
  int products_ = 0;
  Berth berth_ = Berth::host;  ///< Of the next product. Only small kernels may precede a guest.
};

}  // namespace

void run_forward(Queue& queue, const ForwardContext& context, const StepShape& shape) {
  Pass(queue, context, shape).run();
}

}  // namespace treadle::cuda
