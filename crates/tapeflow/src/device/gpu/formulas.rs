//! The element-wise ops in WGSL, as expressions of their arguments `x` and `y`.

use tapeflow_gpu::{Element, Formula};

use super::{element, no_kernel};
use crate::op::Op;
use crate::ops::elementwise::Row;
use crate::ops::select::Select;
use crate::{DType, Result, Tensor};

/// The formula of `x`, `y` and `z` that gives `dtype`.
pub(crate) fn arithmetic(expression: &'static str, dtype: DType) -> Result<Formula> {
    Ok(Formula { arguments: &["x", "y", "z"], expression, result: element(dtype)? })
}

/// What an element-wise `op` computes, if its last input has `dtype`.
pub(crate) fn formula_of(op: &dyn Op, dtype: DType) -> Result<Formula> {
    let kind = element(dtype)?;
    if op.downcast::<Select>().is_some() {
        return Ok(Formula::select(kind));
    }
    let row = op.downcast::<Row>().ok_or_else(no_kernel)?;
    let expression = match kind {
        Element::F32 => of_floats(row.name()),
        Element::I32 | Element::I64 => of_integers(row.name()),
        Element::Bool => of_flags(row.name()),
    };
    arithmetic(expression.or(of_any(row.name())).ok_or_else(no_kernel)?, row.kernel(dtype)?.1)
}

/// Whether `op` may be a link of a chain. Integers may not, so that those of the host stay there.
pub(crate) fn can_fuse(op: &dyn Op, inputs: &[Tensor]) -> bool {
    inputs.last().is_some_and(|x| !x.dtype().is_integer() && formula_of(op, x.dtype()).is_ok())
}

fn of_any(row: &str) -> Option<&'static str> {
    Some(match row {
        "Add" => "x + y",
        "Sub" => "x - y",
        "Mul" => "x * y",
        "Neg" => "-x",
        "Square" => "x * x",
        "Abs" => "abs(x)",
        "Equal" => "x == y",
        "NotEqual" => "!(x == y)",
        "Less" => "x < y",
        "LessEqual" => "x <= y",
        "Greater" => "x > y",
        "GreaterEqual" => "x >= y",
        _ => return None,
    })
}

fn of_floats(row: &str) -> Option<&'static str> {
    Some(match row {
        "MulNoNan" => "select(x * y, 0.0, y == 0.0)",
        "Gap" => "gap(x, y)",
        "Rise" => "select(y - x, y, is_inf(x))",
        "Div" => "x / y",
        "DivNoNan" => "select(x / y, 0.0, y == 0.0)",
        "Pow" => "power(x, y)",
        "Maximum" => "larger(x, y)",
        "Minimum" => "smaller(x, y)",
        "Reciprocal" => "1.0 / x",
        "Sign" => "select(with_sign(1.0, x), x, (x == 0.0) | is_nan(x))",
        "Floor" => "floor(x)",
        "Ceil" => "ceil(x)",
        "Round" => "round(x)",
        "RealPart" | "Conj" => "x",
        "Sqrt" => "sqrt(x)",
        "SqrtGrad" => "select(x / (y + y), 0.0, x == 0.0)",
        "Rsqrt" => "1.0 / sqrt(x)",
        "Exp" => "exponential(x)",
        "Expm1" => "expm1(x)",
        "Log" => "logarithm(x)",
        "Log1p" => "log1p(x)",
        "Sin" => "with_sign(1.0, x) * sine(x, 0u)",
        "Cos" => "sine(x, 1u)",
        "Erf" => "erf(x)",
        "Erfc" => "erfc(x)",
        "Tanh" => "hyperbolic_tangent(x)",
        "TanhGrad" => "x * (1.0 - y * y)",
        "Sigmoid" => "sigmoid(x)",
        "SigmoidGrad" => "x * y * (1.0 - y)",
        "Relu" => "larger(x, 0.0)",
        "ReluGrad" => "select(0.0, x, y > 0.0)",
        "Relu6" => "limit(x, 0.0, 6.0)",
        "LeakyRelu" => "select(select(y * x, 0.0, (y == 0.0) & (x < 0.0)), x, x > 0.0)",
        "Softplus" => "softplus(x)",
        "Softsign" => "select(x / (1.0 + abs(x)), with_sign(1.0, x), abs(x) > 1e30)",
        "Gelu" => "larger(x, -40.0) * normal_distribution(x)",
        "GeluGrad" => "x * (normal_distribution(y) + limit(y, -40.0, 40.0) * normal_density(y))",
        "ApproximateGelu" => "larger(x, -40.0) * cubic_gate(limit(x, -40.0, 40.0))",
        "ApproximateGeluGrad" => "x * approximate_gelu_slope(limit(y, -40.0, 40.0))",
        "Silu" => "larger(x, -750.0) * sigmoid(x)",
        "SiluGrad" => "x * sigmoid(y) * (1.0 + limit(y, -750.0, 750.0) * sigmoid(-y))",
        "IsNan" => "is_nan(x)",
        "IsInf" => "is_inf(x)",
        "IsFinite" => "is_finite(x)",
        _ => return None,
    })
}

fn of_integers(row: &str) -> Option<&'static str> {
    Some(match row {
        "Maximum" => "max(x, y)",
        "Minimum" => "min(x, y)",
        "Sign" => "clamp(x, -1, 1)",
        "BitwiseAnd" => "x & y",
        "BitwiseOr" => "x | y",
        "BitwiseXor" => "x ^ y",
        "Invert" => "~x",
        _ => return None,
    })
}

fn of_flags(row: &str) -> Option<&'static str> {
    Some(match row {
        "LogicalAnd" => "x & y",
        "LogicalOr" => "x | y",
        "LogicalXor" => "x != y",
        "LogicalNot" => "!x",
        _ => return None,
    })
}
