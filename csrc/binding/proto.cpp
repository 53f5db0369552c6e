#include "common/proto.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

Metric to_metric(int64_t metric) {
  require(metric >= 0 && metric <= static_cast<int64_t>(Metric::Dot), "unknown metric");
  return static_cast<Metric>(metric);
}

Rows read_rows(Call& call, const Tensor& tensor) {
  const Sizes strides =
      tensor.stride(2) == 1 ? tensor.strides().vec() : contiguous_strides(sizes_of(tensor));
  return {call.read(tensor, strides), strides[0], strides[1]};
}

// A tensor that is dense but for its first stride, and that stride. Tasks may so share one row.
std::pair<const void*, int64_t> read_by_task(Call& call, const Tensor& tensor, const Sizes& sizes,
                                             ScalarType type) {
  Sizes strides = contiguous_strides(sizes);
  if (tensor.dim() == static_cast<int64_t>(sizes.size())) {
    Sizes own = strides;
    own[0] = tensor.stride(0);
    if (has_strides(tensor, own)) strides = own;
  }
  return {call.read(tensor, sizes, type, strides), strides[0]};
}

Membership read_members(Call& call, const Tensor& labels, const std::optional<Tensor>& mask,
                        const ProtoShape& shape, ScalarType acc) {
  Membership members{};
  if (labels.dim() == 3) {
    std::tie(members.shares, members.label_stride) =
        read_by_task(call, labels, {shape.batch, shape.supports, shape.ways}, acc);
  } else {
    const auto [data, stride] =
        read_by_task(call, labels, {shape.batch, shape.supports}, ScalarType::Long);
    members.labels = static_cast<const int64_t*>(data);
    members.label_stride = stride;
  }
  if (mask) {
    const auto [data, stride] =
        read_by_task(call, *mask, {shape.batch, shape.supports}, ScalarType::Bool);
    members.mask = static_cast<const bool*>(data);
    members.mask_stride = stride;
  }
  return members;
}

ProtoShape shape_of(const Tensor& support, const Tensor& query, int64_t ways) {
  require(support.dim() == 3 && query.dim() == 3 && support.size(0) == query.size(0) &&
              support.size(2) == query.size(2) && support.scalar_type() == query.scalar_type(),
          "support and query must be (B, S, D) and (B, Q, D), of one dtype");
  require(ways > 0 && query.size(2) > 0, "n_way and D must be positive");
  return {query.size(0), support.size(1), query.size(1), ways, query.size(2)};
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return torch::stable::to(tensor, torch::stable::Device(torch::headeronly::DeviceType::CPU));
}

[[noreturn]] void refuse_empty_class(int64_t k, int64_t b) {
  throw std::invalid_argument("labels has no support for class " + std::to_string(k) + " in task " +
                              std::to_string(b));
}

// On a GPU the checks wait for the device, which is why callers can turn them off there.
void check_hard(const Tensor& device_labels, const std::optional<Tensor>& device_mask,
                const ProtoShape& shape) {
  const Tensor labels = on_host(device_labels), mask = device_mask ? on_host(*device_mask) : labels;
  const auto* data = static_cast<const int64_t*>(labels.const_data_ptr());
  const auto* present = device_mask ? static_cast<const bool*>(mask.const_data_ptr()) : nullptr;
  const int64_t batch_stride = labels.stride(0), stride = labels.stride(1);
  const int64_t mask_batch_stride = mask.stride(0), mask_stride = mask.stride(1);
  std::vector<int64_t> seen_in(shape.ways, -1);
  for (int64_t b = 0; b < shape.batch; ++b) {
    for (int64_t s = 0; s < shape.supports; ++s) {
      if (present && !present[b * mask_batch_stride + s * mask_stride]) continue;
      const int64_t label = data[b * batch_stride + s * stride];
      if (label < 0 || label >= shape.ways) {
        throw std::invalid_argument("labels holds " + std::to_string(label) + ", outside 0.." +
                                    std::to_string(shape.ways - 1) + " (n_way - 1)");
      }
      seen_in[label] = b;
    }
    for (int64_t k = 0; !present && k < shape.ways; ++k) {
      if (seen_in[k] != b) refuse_empty_class(k, b);
    }
  }
}

void check_soft(const Tensor& device_scales, const ProtoShape& shape) {
  const Tensor scales = on_host(device_scales);
  const AnyArray sizes{scales.const_data_ptr(), dtype_of(scales)};
  const int64_t stride = scales.size(1);
  for (int64_t b = 0; b < shape.batch; ++b) {
    for (int64_t k = 0; k < shape.ways; ++k) {
      if (sizes[b * stride + k] == 0) refuse_empty_class(k, b);
    }
  }
}

std::tuple<Tensor, Tensor, Tensor> proto(const Tensor& support, const Tensor& labels,
                                         const Tensor& query, int64_t n_way, int64_t metric,
                                         bool check_labels, std::optional<Tensor> mask) {
  Call call(query);
  const ProtoShape shape = shape_of(support, query, n_way);
  const ScalarType acc = acc_type(query);
  const Membership members = read_members(call, labels, mask, shape, acc);
  const bool check = check_labels || labels.is_cpu(), soft = labels.dim() == 3;
  if (check && !soft) check_hard(labels, mask, shape);
  Tensor logits = call.empty({shape.batch, shape.queries, n_way}, acc);
  Tensor prototypes = call.empty({shape.batch, n_way, shape.features}, acc);
  Tensor scales = call.empty({shape.batch, scales_per_task(shape, to_metric(metric))}, acc);
  launch(ProtoForward{dtype_of(query), to_metric(metric), shape, read_rows(call, support),
                      read_rows(call, query), members, logits.data_ptr(), prototypes.data_ptr(),
                      scales.data_ptr()},
         call);
  if (check && soft && !mask) check_soft(scales, shape);
  return {logits, prototypes, scales};
}

std::tuple<Tensor, Tensor, Tensor> proto_backward(const Tensor& grad_logits, const Tensor& support,
                                                  const Tensor& labels, const Tensor& query,
                                                  const Tensor& logits, const Tensor& prototypes,
                                                  const Tensor& scales, int64_t metric,
                                                  std::optional<Tensor> mask) {
  Call call(query);
  require(logits.dim() == 3, "expected the results of rdfml::proto");
  const ProtoShape shape = shape_of(support, query, logits.size(2));
  const ScalarType acc = acc_type(query);
  const bool soft = labels.dim() == 3;
  const Sizes logit_sizes{shape.batch, shape.queries, shape.ways};
  const auto saved = [&](const Tensor& t, const Sizes& sizes) {
    return const_cast<void*>(call.read(t, sizes, acc));
  };
  Tensor grad_support = call.empty(sizes_of(support), query.scalar_type());
  Tensor grad_query = call.empty(sizes_of(query), query.scalar_type());
  Tensor grad_shares = call.empty({shape.batch, shape.supports, soft ? shape.ways : 0}, acc);
  const ProtoForward forward{
      dtype_of(query),
      to_metric(metric),
      shape,
      soft ? read_rows(call, support) : Rows{},
      read_rows(call, query),
      read_members(call, labels, mask, shape, acc),
      saved(logits, logit_sizes),
      saved(prototypes, {shape.batch, shape.ways, shape.features}),
      saved(scales, {shape.batch, scales_per_task(shape, to_metric(metric))})};
  launch(ProtoBackward{forward, call.read(grad_logits, logit_sizes, acc), grad_support.data_ptr(),
                       grad_query.data_ptr(), grad_shares.data_ptr()},
         call);
  return {grad_support, grad_shares, grad_query};
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("proto", TORCH_BOX(&proto));
  m.impl("proto_backward", TORCH_BOX(&proto_backward));
}

}  // namespace rdfml
