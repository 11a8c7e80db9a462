//! Element-wise mathematics and reductions.

use super::super::call::Call;
use super::super::value::Value;
use super::entry::table;
use crate::bitwise::*;
use crate::engine::error::ensure;
use crate::engine::ops::broadcast::broadcast_shape;
use crate::engine::ops::cast::in_full_precision;
use crate::engine::ops::elementwise::activations::{sigmoid_gradient, tanh_gradient};
use crate::engine::ops::elementwise::conjugate;
use crate::engine::ops::elementwise::functions::sqrt_gradient;
use crate::engine::ops::elementwise::special::igamma_slope;
use crate::math::*;
use crate::{Axes, DType, Result, Tensor, cast, clip_by_value, complex, constant, keep_dims};
use crate::{bitcast, stop_gradient, truncatediv, truncatemod};

table! {
    OPS;
    Add | AddV2 -> z: |c| c.binary(if c.input(0).dtype() == DType::String { appended } else { add });
    Sub -> z: |c| c.binary(subtract);
    Mul -> z: |c| c.binary(multiply);
    MulNoNan -> z: |c| c.binary(multiply_no_nan);
    RealDiv -> z: |c| c.binary(divide);
    Div -> z: |c| c.binary(if c.input(0).dtype().is_integer() { truncatediv } else { divide });
    DivNoNan -> z: |c| c.binary(divide_no_nan);
    FloorDiv -> z: |c| c.binary(floordiv);
    FloorMod -> z: |c| c.binary(floormod);
    TruncateDiv -> z: |c| c.binary(truncatediv);
    Mod | TruncateMod -> z: |c| c.binary(truncatemod);
    Pow -> z: |c| c.binary(pow);
    Maximum -> z: |c| c.binary(maximum);
    Minimum -> z: |c| c.binary(minimum);
    SquaredDifference -> z: |c| c.binary(squared_difference);
    Atan2 -> z: |c| c.binary(atan2);
    ClipByValue -> output: |c| clip_by_value(c.input(0), c.input(1), c.input(2));
    AddN -> sum: |c| match c.value(0) {
        first @ (Value::List(_) | Value::Optional(_)) => {
            c.take_values(1).iter().try_fold(first, |sum, term| sum.plus(term))?
        }
        _ => add_n(c.inputs_from(0)).into(),
    };

    Neg -> y: |c| c.unary(negative);
    Abs | ComplexAbs -> y: |c| c.unary(abs);
    Sign -> y: |c| c.unary(sign);
    Square -> y: |c| c.unary(square);
    Sqrt -> y: |c| c.unary(sqrt);
    Rsqrt -> y: |c| c.unary(rsqrt);
    Inv | Reciprocal -> y: |c| c.unary(reciprocal);
    Floor -> y: |c| c.unary(floor);
    Ceil -> y: |c| c.unary(ceil);
    Round | Rint -> y: |c| c.unary(round);
    Exp -> y: |c| c.unary(exp);
    Expm1 -> y: |c| c.unary(expm1);
    Log -> y: |c| c.unary(log);
    Log1p -> y: |c| c.unary(log1p);
    Sin -> y: |c| c.unary(sin);
    Cos -> y: |c| c.unary(cos);
    Tan -> y: |c| c.unary(tan);
    Asin -> y: |c| c.unary(asin);
    Acos -> y: |c| c.unary(acos);
    Atan -> y: |c| c.unary(atan);
    Sinh -> y: |c| c.unary(sinh);
    Cosh -> y: |c| c.unary(cosh);
    Tanh -> y: |c| c.unary(tanh);
    Asinh -> y: |c| c.unary(asinh);
    Acosh -> y: |c| c.unary(acosh);
    Atanh -> y: |c| c.unary(atanh);
    Sigmoid -> y: |c| c.unary(sigmoid);
    Erf -> y: |c| c.unary(erf);
    Erfc -> y: |c| c.unary(erfc);
    Erfinv -> y: |c| c.unary(erfinv);
    Ndtri -> y: |c| c.unary(ndtri);
    Lgamma -> y: |c| c.unary(lgamma);
    Digamma -> y: |c| c.unary(digamma);
    BesselI0e -> y: |c| c.unary(bessel_i0e);
    BesselI1e -> y: |c| c.unary(bessel_i1e);
    BesselI0 -> y: |c| c.unary(|x| unscaled_bessel(x, bessel_i0e));
    BesselI1 -> y: |c| c.unary(|x| unscaled_bessel(x, bessel_i1e));
    Igamma -> z: |c| c.binary(igamma);
    Igammac -> z: |c| c.binary(igammac);
    IgammaGradA -> z: |c| c.binary(igamma_slope);
    Xlogy -> z: |c| c.binary(xlogy);
    Xlog1py -> z: |c| c.binary(xlog1py);
    Xdivy -> z: |c| c.binary(xdivy);
    // TensorFlow gives the parameters of these functions no gradient.
    Polygamma -> z: |c| c.binary(|order, x| polygamma(stop_gradient(order), x));
    Zeta -> z: |c| c.binary(|x, q| zeta(stop_gradient(x), q));
    Betainc -> z: |c| betainc(c.unary(stop_gradient), stop_gradient(c.input(1)), c.input(2));

    BitwiseAnd -> z: |c| c.binary(bitwise_and);
    BitwiseOr -> z: |c| c.binary(bitwise_or);
    BitwiseXor -> z: |c| c.binary(bitwise_xor);
    Invert -> y: |c| c.unary(invert);
    LeftShift -> z: |c| c.binary(left_shift);
    RightShift -> z: |c| c.binary(right_shift);
    Bitcast -> output: |c| bitcast(c.input(0), c.attr("type")?);

    TanhGrad -> z: |c| c.binary(|y, dy| tanh_gradient(dy, conjugate(y)));
    SigmoidGrad -> z: |c| c.binary(|y, dy| sigmoid_gradient(dy, conjugate(y)));
    SqrtGrad -> z: |c| c.binary(|y, dy| sqrt_gradient(dy, conjugate(y)));
    RsqrtGrad -> z: |c| c.binary(|y, dy| times_power(dy * -0.5, y, 3));
    InvGrad | ReciprocalGrad -> z: |c| c.binary(|y, dy| times_power(-dy, y, 2));

    Equal -> z: |c| compare(c, equal, false)?;
    NotEqual -> z: |c| compare(c, not_equal, true)?;
    Less -> z: |c| c.binary(less);
    LessEqual -> z: |c| c.binary(less_equal);
    Greater -> z: |c| c.binary(greater);
    GreaterEqual -> z: |c| c.binary(greater_equal);
    LogicalAnd -> z: |c| c.binary(logical_and);
    LogicalOr -> z: |c| c.binary(logical_or);
    LogicalNot -> y: |c| c.unary(logical_not);
    IsNan -> y: |c| c.unary(is_nan);
    IsInf -> y: |c| c.unary(is_inf);
    IsFinite -> y: |c| c.unary(is_finite);

    Cast -> y: |c| {
        ensure!(!c.flag("Truncate")?, Unsupported, "unsupported attribute Truncate = true");
        cast(c.input(0), c.attr("DstT")?)
    };
    Complex -> out: |c| c.binary(complex);
    Real -> output: |c| c.unary(real);
    Imag -> output: |c| c.unary(imag);
    Conj -> output: |c| c.unary(conj);
    Angle -> output: |c| c.unary(angle);

    Sum -> output: |c| reduce(c, reduce_sum)?;
    Mean -> output: |c| reduce(c, reduce_mean)?;
    Prod -> output: |c| reduce(c, reduce_prod)?;
    Max -> output: |c| reduce(c, reduce_max)?;
    Min -> output: |c| reduce(c, reduce_min)?;
    All -> output: |c| reduce(c, reduce_all)?;
    Any -> output: |c| reduce(c, reduce_any)?;
    EuclideanNorm -> output: |c| reduce(c, |x, axes| cast(crate::norm(&x, axes), x.dtype()))?;
    ArgMax -> output: |c| {
        cast(argmax(c.input(0), c.int(1)?), c.attr_or("output_type", DType::I64)?)
    };
    ArgMin -> output: |c| {
        cast(argmin(c.input(0), c.int(1)?), c.attr_or("output_type", DType::I64)?)
    };
}

/// `scaled(x) * exp(abs(x))`. The exponential alone overflows before the product does.
fn unscaled_bessel(x: Tensor, scaled: fn(Tensor) -> Tensor) -> Tensor {
    in_full_precision(x, |x| {
        let root = exp(abs(&x) * 0.5);
        scaled(x) * &root * root
    })
}

/// `dy` times a power of the conjugate of `y`, but 0 wherever `dy` is. It takes one factor at a
/// time, since the power alone may overflow.
fn times_power(dy: Tensor, y: Tensor, power: usize) -> Tensor {
    let y = conjugate(y);
    (0..power).fold(dy, |product, _| multiply_no_nan(&y, product))
}

/// Shapes that do not broadcast are an error, unless an attribute has them give `otherwise`.
fn compare(c: &Call, op: fn(Tensor, Tensor) -> Tensor, otherwise: bool) -> Result<Tensor> {
    let is_strict = c.attr_or("incompatible_shape_error", true)?;
    let fit = c.input(0).shape()?.broadcast(c.input(1).shape()?).is_ok();
    Ok(if fit || is_strict { c.binary(op) } else { constant(otherwise) })
}

fn reduce(c: &Call, op: fn(Tensor, Axes) -> Tensor) -> Result<Tensor> {
    let axes = Axes::from(c.ints(1)?);
    Ok(op(c.input(0), if c.flag("keep_dims")? { keep_dims(axes) } else { axes }))
}

/// TensorFlow's sum of two strings.
fn appended(a: Tensor, b: Tensor) -> Tensor {
    let shape = broadcast_shape(&a, &b);
    crate::strings::join([a, b].map(|x| crate::broadcast_to(x, shape.clone())), "")
}
