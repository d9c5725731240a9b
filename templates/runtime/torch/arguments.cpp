#include "runtime/torch/arguments.h"

#include <ATen/Dispatch.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

namespace of {
namespace {

constexpr at::ScalarType kScalarTypes[] = {
    at::kBool,   at::kByte,          at::kChar,       at::kShort, at::kInt,
    at::kLong,   at::kHalf,          at::kBFloat16,   at::kFloat, at::kDouble,
    at::kUInt32, at::kFloat8_e4m3fn, at::kFloat8_e5m2};

Number to_number(const char* op, const at::Scalar& value) {
  TORCH_CHECK_TYPE(!value.isComplex(), op, ": complex numbers are not supported");
  if (value.isFloatingPoint() || value.type() == at::kUInt64) {
    const double real = value.toDouble();
    const bool is_integer = real == std::trunc(real) && std::abs(real) < 0x1p63;
    return {real, static_cast<float>(real), is_integer ? static_cast<int64_t>(real) : 0,
            is_integer};
  }
  const int64_t integer = value.toLong();
  return {static_cast<double>(integer), static_cast<float>(integer), integer, true};
}

std::string_view lasting_name(at::ScalarType type) {
  static auto& names = *new std::map<at::ScalarType, std::string>([] {
    std::map<at::ScalarType, std::string> found;
    for (const at::ScalarType each : kScalarTypes) found[each] = dtype_name(each);
    return found;
  }());
  const auto name = names.find(type);
  return name == names.end() ? std::string_view(c10::toString(type)) : name->second;
}

at::ScalarType promote_operands(const Frame& frame) {
  if (frame.op.operands.size() == 1 && frame.op.declared.empty())
    return frame[frame.op.operands[0]].toTensor().scalar_type();
  at::native::ResultTypeState state;
  for (const int position : frame.op.operands) {
    if (frame.op.declared_at(position)) continue;
    if (const Tensor* tensor = frame.tensor(position)) {
      state = at::native::update_result_type_state(*tensor, state);
    } else if (frame[position].isScalar()) {
      state = at::native::update_result_type_state(frame[position].toScalar(), state);
    }
  }
  const at::ScalarType type = at::native::result_type(state);
  return type == at::ScalarType::Undefined ? scalar_type(frame.op.dtypes[0]) : type;
}

at::ScalarType common_type(const Frame& frame) {
  if (frame.overload.is_backward) return frame[frame.overload.arguments() - 1].toScalarType();
  const at::ScalarType type = promote_operands(frame);
  const bool to_float =
      frame.op.promotion == Promotion::int_to_float && at::isIntegralType(type, true);
  return to_float ? c10::get_default_dtype_as_scalartype() : type;
}

}  // namespace

at::ScalarType scalar_type(DType dtype) { return kScalarTypes[dtype]; }

std::string dtype_name(at::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

DType promoted_dtype(const Frame& frame) {
  const at::ScalarType type = common_type(frame);
  for (const DType dtype : frame.op.dtypes) {
    if (scalar_type(dtype) == type) return dtype;
  }
  std::string taken;
  for (const DType dtype : frame.op.dtypes)
    taken += (taken.empty() ? "" : ", ") + dtype_name(scalar_type(dtype));
  TORCH_CHECK_NOT_IMPLEMENTED(false, frame.op.name, ": not implemented for ", dtype_name(type),
                              "; it takes ", taken);
}

at::ScalarType type_at(const Op& op, int position, DType dtype) {
  const bool is_bool = op.promotion == Promotion::always_bool && position >= op.arguments;
  return scalar_type(op.declared_at(position).value_or(is_bool ? boolean : dtype));
}

bool is_wide_number(const Tensor& operand, DType dtype) {
  return dtype != compute_dtype(dtype) && operand.dim() == 0 &&
         operand.scalar_type() != scalar_type(dtype);
}

Arguments::Arguments(const Frame& frame) {
  for (int position = 0; position < frame.overload.arguments(); ++position)
    add(frame.overload, frame[position]);
}

Arguments::Arguments(const Overload& overload, c10::ArrayRef<IValue> values) {
  for (const IValue& value : values) add(overload, value);
}

void Arguments::add(const Overload& overload, const IValue& value) {
  const int position = arguments_.size();
  Argument& argument = arguments_.emplace_back();
  const char* op = argument.op = overload.op.name;
  argument.name = position < overload.arguments() ? overload.names[position] : "";
  argument.present = value.isTensor() ? value.toTensor().defined() : !value.isNone();
  if (value.isInt() && std::ranges::count(overload.dtype_arguments, position)) {
    argument.text = lasting_name(value.toScalarType());
  } else if (value.isScalar()) {
    argument.number = to_number(op, value.toScalar());
  } else if (value.isString()) {
    argument.text = value.toStringRef();
  } else if (value.isList()) {
    std::vector<Number>& items = lists_.emplace_back();
    for (const IValue& item : value.toListRef()) items.push_back(to_number(op, item.toScalar()));
    argument.items = items.data();
    argument.length = items.size();
  }
}

void set_constant(Argument& operand, const at::Scalar& value, DType dtype, bool must_fit) {
  const Number number = to_number(operand.op, value);
  AT_DISPATCH_ALL_TYPES_AND2(
      at::kBool, at::kUInt32, scalar_type(compute_dtype(dtype)), "constant", [&] {
        if constexpr (std::is_integral_v<scalar_t>) {
          TORCH_CHECK(!must_fit || number.fits<scalar_t>(), operand.op, ": ", operand.name, " = ",
                      number.str(), " does not fit in ", dtype_name(scalar_type(dtype)));
        }
        const scalar_t element = number.as<scalar_t>();
        std::memcpy(operand.constant, &element, sizeof element);
      });
}

}  // namespace of
