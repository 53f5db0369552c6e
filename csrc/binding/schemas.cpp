// These ops are private to the package: rdfml_ext.ops adds the checks and the autograd.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(rdfml, m) {
  m.def("moments(Tensor x) -> Tensor");
  m.def(
      "bn_stat_loss(Tensor x, Tensor running_mean, Tensor running_var, bool squared=False) -> "
      "(Tensor, Tensor, Tensor)");
  m.def("moments_backward(Tensor x, Tensor stats, Tensor grad_stats, Tensor? factor) -> Tensor");
  m.def("block(Tensor x, Tensor affine, bool with_stats) -> (Tensor, Tensor, Tensor)");
  m.def("block_reduce(Tensor grad_y, Tensor winner, Tensor x, Tensor centre) -> Tensor");
  m.def(
      "block_backward(Tensor grad_y, Tensor winner, Tensor affine, Tensor x, Tensor? stats, "
      "Tensor? grad_stats) -> Tensor");
  m.def(
      "proto(Tensor support, Tensor labels, Tensor query, int n_way, int metric, "
      "bool check_labels, Tensor? mask=None) -> (Tensor, Tensor, Tensor)");
  m.def(
      "proto_backward(Tensor grad_logits, Tensor support, Tensor labels, Tensor query, "
      "Tensor logits, Tensor prototypes, Tensor scales, int metric, Tensor? mask) -> "
      "(Tensor, Tensor, Tensor)");
  // Each optional tensor takes the place of the number of the like name.
  m.def(
      "pgd_step(Tensor adv, Tensor clean, Tensor grad, float step_size, float eps, bool l2, "
      "float low, float high, Tensor? step_sizes=None, Tensor? radii=None, Tensor? lows=None, "
      "Tensor? highs=None) -> Tensor");
  m.def(
      "pgd_step_into(Tensor(a!) out, Tensor adv, Tensor clean, Tensor grad, float step_size, "
      "float eps, bool l2, float low, float high, Tensor? step_sizes=None, Tensor? radii=None, "
      "Tensor? lows=None, Tensor? highs=None) -> ()");
  m.def("leaky_norm(Tensor x, Tensor table, float leak) -> Tensor");
  m.def(
      "leaky_norm_backward(Tensor grad_y, Tensor x, Tensor table, float leak) -> (Tensor, Tensor)");
  m.def("thin_conv(Tensor x, Tensor weight) -> Tensor");
  m.def("winograd(Tensor x, Tensor weight, Tensor? bias, int resample) -> Tensor");
  m.def("winograd_weight_grad(Tensor x, Tensor grad_y, int resample) -> Tensor");
}
