#include "common/proto.h"

#include "binding/tensors.h"

namespace rdfml {
namespace {

Metric to_metric(int64_t metric) {
  require(metric >= 0 && metric <= static_cast<int64_t>(Metric::Cosine), "unknown metric");
  return static_cast<Metric>(metric);
}

Rows read_rows(Call& call, const Tensor& tensor) {
  const Sizes strides =
      tensor.stride(2) == 1 ? tensor.strides().vec() : contiguous_strides(sizes_of(tensor));
  return {call.read(tensor, strides), strides[0], strides[1]};
}

const int64_t* read_labels(Call& call, const Tensor& labels, const ProtoShape& shape) {
  return static_cast<const int64_t*>(
      call.read(labels, {shape.batch, shape.supports}, ScalarType::Long));
}

Sizes norm_sizes(const ProtoShape& shape, Metric metric) {
  return {shape.batch, metric == Metric::Cosine ? shape.queries + shape.ways : 0};
}

// On a GPU this waits for the device, which is why callers can turn it off there.
void check(const Tensor& labels, const ProtoShape& shape) {
  Tensor host = labels;
  if (!labels.is_cpu())
    host = torch::stable::to(labels, torch::stable::Device(torch::headeronly::DeviceType::CPU));
  const auto* data = static_cast<const int64_t*>(host.const_data_ptr());
  const int64_t batch_stride = host.stride(0), stride = host.stride(1);
  std::vector<int64_t> seen_in(shape.ways, -1);
  for (int64_t b = 0; b < shape.batch; ++b) {
    for (int64_t s = 0; s < shape.supports; ++s) {
      const int64_t label = data[b * batch_stride + s * stride];
      if (label < 0 || label >= shape.ways) {
        throw std::invalid_argument("labels holds " + std::to_string(label) + ", outside 0.." +
                                    std::to_string(shape.ways - 1) + " (n_way - 1)");
      }
      seen_in[label] = b;
    }
    for (int64_t k = 0; k < shape.ways; ++k) {
      if (seen_in[k] == b) continue;
      throw std::invalid_argument("labels has no support for class " + std::to_string(k) +
                                  " in task " + std::to_string(b));
    }
  }
}

std::tuple<Tensor, Tensor, Tensor> proto(const Tensor& support, const Tensor& labels,
                                         const Tensor& query, int64_t n_way, int64_t metric,
                                         bool check_labels) {
  Call call(query);
  require(support.dim() == 3 && query.dim() == 3 && support.size(0) == query.size(0) &&
              support.size(2) == query.size(2) && support.scalar_type() == query.scalar_type(),
          "support and query must be (B, S, D) and (B, Q, D), of one dtype");
  require(n_way > 0 && query.size(2) > 0, "n_way and D must be positive");
  const ProtoShape shape{query.size(0), support.size(1), query.size(1), n_way, query.size(2)};
  const int64_t* label_data = read_labels(call, labels, shape);
  if (check_labels || labels.is_cpu()) check(labels, shape);
  Tensor logits = call.empty({shape.batch, shape.queries, n_way}, acc_type(query));
  Tensor prototypes = call.empty({shape.batch, n_way, shape.features}, acc_type(query));
  Tensor norms = call.empty(norm_sizes(shape, to_metric(metric)), acc_type(query));
  launch(ProtoForward{dtype_of(query), to_metric(metric), shape, read_rows(call, support),
                      read_rows(call, query), label_data, logits.data_ptr(), prototypes.data_ptr(),
                      norms.data_ptr()},
         call);
  return {logits, prototypes, norms};
}

std::tuple<Tensor, Tensor> proto_backward(const Tensor& grad_logits, const Tensor& labels,
                                          const Tensor& query, const Tensor& logits,
                                          const Tensor& prototypes, const Tensor& inverse_norms,
                                          int64_t metric) {
  Call call(query);
  require(query.dim() == 3 && labels.dim() == 2 && logits.dim() == 3 && logits.size(2) > 0 &&
              query.size(2) > 0,
          "expected the results of rdfml::proto");
  const ProtoShape shape{query.size(0), labels.size(1), query.size(1), logits.size(2),
                         query.size(2)};
  const ScalarType acc = acc_type(query);
  const Sizes logit_sizes{shape.batch, shape.queries, shape.ways};
  Tensor grad_support =
      call.empty({shape.batch, shape.supports, shape.features}, query.scalar_type());
  Tensor grad_query = call.empty(sizes_of(query), query.scalar_type());
  launch(ProtoBackward{dtype_of(query), to_metric(metric), shape, read_rows(call, query),
                       read_labels(call, labels, shape), call.read(grad_logits, logit_sizes, acc),
                       call.read(logits, logit_sizes, acc),
                       call.read(prototypes, {shape.batch, shape.ways, shape.features}, acc),
                       call.read(inverse_norms, norm_sizes(shape, to_metric(metric)), acc),
                       grad_support.data_ptr(), grad_query.data_ptr()},
         call);
  return {grad_support, grad_query};
}

}  // namespace

RDFML_IMPLEMENT(m) {
  m.impl("proto", TORCH_BOX(&proto));
  m.impl("proto_backward", TORCH_BOX(&proto_backward));
}

}  // namespace rdfml
