// How generated code describes its ops. The runtime's dispatcher kernels are boxed and
// read these tables, so torch's heavy headers are compiled once however many ops there are.
#pragma once

#include <optional>
#include <vector>

#include "runtime/torch/functions.h"

// Null where a build leaves it out: a CUDA kernel without nvcc, or what is compiled on demand.
#define OF_OPTIONAL [[gnu::weak]]

namespace torch {
class CppFunction;
}

namespace of {

class ShapeCall;
struct ShapeFunction {
  // Whether a result's shape may depend on data.
  bool has_unknowns = false;
  void (*run)(ShapeCall&) = nullptr;
};

enum class Body { pointwise, kernel, composite };
enum class Promotion { standard, int_to_float, always_bool };
enum class Autocast { none, float32, lower, promote };
// An op that declares written arguments has one form, which is `mutating`.
enum class Mode { functional, inplace, out, mutating };

struct Handwritten {
  torch::CppFunction (*cpu)() = nullptr;
  torch::CppFunction (*cuda)() = nullptr;
};

// A tensor that is not cut is whole in every part, or is the sum of the parts' own.
constexpr int kWhole = -1, kSummed = -2;

// Positions count an op's arguments, then its results. For what the functions take, see
// Note [The arguments of a derivative] in opforge's transform/autodiff/formulas.py.
struct Derivative {
  struct Gradient {
    int position;
    std::vector<int> saves;
    // The result whose gradient this one is, unchanged.
    std::optional<int> passes;
  };

  // Gives the gradients of some arguments, or the tangents of some results.
  struct Formula {
    TensorCode code;
    std::vector<int> targets;
  };

  const char* node_name;
  std::vector<Gradient> gradients;
  std::vector<int> constant_results;

  // For a pointwise op.
  Kernels fused;
  TensorFunction recorded;
  // Forward-mode formulas, and the results that they are for.
  TensorFunction tangents;
  std::vector<int> tangent_results;

  // For any other. See Note [The values of a tensor formula] in
  // transform/autodiff/tensor_formulas.py.
  std::vector<Formula> backward;
  std::vector<Formula> forward;
  // The results whose tangent is the op itself, applied to the arguments' tangents.
  std::vector<int> linear_results;
  // Whether the gradients can be differentiated by their seeds, which gives any tangent.
  bool is_transposable = false;
  // Arguments that were taken for integers, and so were not asked for a formula.
  std::vector<int> unstated;
  // Whether a gradient may be a sparse tensor.
  bool may_be_sparse = false;
};

// What a shaped kernel saves for its derived backward. See Note [Residuals] in opforge's
// transform/autodiff/residuals.py.
struct Residuals {
  // Which of the private op's results they are. It has the op's own, and then some more.
  std::vector<int> results;
  // That op's schema.
  const char* schema = nullptr;
  // Otherwise this is the backward, whose last arguments they are.
  bool is_forward = false;
  // How many more, and how many of those, which come last, only a call that saves allocates.
  int added = 0, optional = 0;
  // The private op's.
  std::vector<std::vector<int>> cuts;
};

// One schema of an op.
struct Form {
  const char* schema;
  Mode mode;
  // The form with the same arguments that returns fresh tensors, as an index.
  int functional;
  // The schema of the private op that runs the fused backward, for a functional form.
  const char* backward_schema = nullptr;
  // For a form over lists, the form that each member follows, as an index.
  std::optional<int> member;
};

struct Op {
  const char* name;
  Body body;
  int arguments;
  int results;
  // The tensors and lists of tensors. In a scalar form, one of them is a number.
  std::vector<int> operands;
  // The one that the in-place form overwrites, and takes first.
  int target;
  // The arguments that are declared as written.
  std::vector<int> written;
  // The position of each tensor that it returns. Empty if those are just its results.
  std::vector<int> returns;
  std::vector<DType> dtypes;
  // By position, the dtypes that a pointwise op declares. Empty if there are none.
  std::vector<std::optional<DType>> declared;
  Promotion promotion;
  Autocast autocast;
  // The ATen op that it stands in for.
  const char* replaces = nullptr;
  Handwritten handwritten;
  // Whether float atomics, its own or a callee's, can change its bits from run to run.
  bool has_atomics = false;
  // Whether it or a callee draws random numbers.
  bool draws = false;
  // Whether a CUDA call may wait for a size that depends on data, which no graph can hold.
  bool waits = false;
  Kernels kernels;
  ShapeFunction shapes;
  // The arguments that the shape function reads without settling their values.
  std::vector<int> symbolic;
  // The ways to run it in parts: each has the declared axis that is cut, for each position.
  std::vector<std::vector<int>> cuts;
  Residuals residuals;
  // Whether it is the private op that vmap calls. See Note [The batched op].
  bool is_batched = false;
  TensorCode composite;
  // For each result, the argument that it is a view of. Empty if none is a view.
  std::vector<std::optional<int>> bases;
  std::vector<Form> forms;
  // If those take a key, the public schema of each. See keyed.cpp.
  std::vector<const char*> unkeyed;
  // The highest derivative that may be asked for. At 0, `derivative` has no code.
  int grad_order = 2;
  std::optional<Derivative> derivative;

  // A gradient, which follows the results, has the dtype of its result.
  std::optional<DType> declared_at(int position) const {
    if (declared.empty()) return std::nullopt;
    return declared[position < arguments + results ? position : position - results];
  }
};

// Registers an op's forms with the dispatcher, for the life of the process.
void define(Op op);

// Loads the CPU kernels, and calls a function that defines each op. library.cpp does so as the glue
// is loaded, and is linked last, so that all else has been initialised. Returns whether it worked.
bool define_library(const char* name, void (*define_ops)());

}  // namespace of
