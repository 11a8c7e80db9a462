//! Penalties on weights, with Keras's formulas. Give one to a layer's builder, or to a
//! [variable's](crate::VariableBuilder::regularizer). Any function from a tensor to a scalar will do.
//!
//! ```
//! use tapeflow::layers::{Dense, with_penalties};
//! use tapeflow::{initializers::Initializer, regularizers};
//!
//! let dense = Dense::builder(3, 2).kernel_initializer(Initializer::Ones);
//! let dense = dense.kernel_regularizer(regularizers::l2(0.5)).build()?;
//! let (_, penalties) = with_penalties(&dense, || dense.call([[1.0, 2.0, 3.0]]));
//! assert_eq!(penalties[0].scalar::<f32>()?, 3.0);
//! # Ok::<(), tapeflow::Error>(())
//! ```

use crate::engine::error::ensure;
use crate::engine::ops::cast::compose_in_full_precision;
use crate::linalg::matrix_transpose;
use crate::math::l2_normalize;
use crate::{Result, Tensor, abs, eye, matmul, reduce_sum, square, zeros};

/// `factor * sum(|w|)`.
pub fn l1(factor: f64) -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    l1_l2(factor, 0.0)
}

/// `factor * sum(w²)`.
pub fn l2(factor: f64) -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    l1_l2(0.0, factor)
}

/// The sum of [`l1`] and [`l2`].
pub fn l1_l2(l1: f64, l2: f64) -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    move |w| {
        compose_in_full_precision("Regularizer", [w], |[w]| {
            check_factor(l1).and(check_factor(l2))?;
            let sizes = (l1 > 0.0).then(|| reduce_sum(abs(&w), ..) * l1);
            let squares = (l2 > 0.0).then(|| reduce_sum(square(&w), ..) * l2);
            let total = sizes.into_iter().chain(squares).reduce(|total, term| total + term);
            Ok(total.unwrap_or_else(|| zeros([], w.dtype())))
        })
    }
}

/// `factor` times the mean absolute cosine between two rows of a matrix.
pub fn orthogonal(factor: f64) -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    move |w| {
        compose_in_full_precision("OrthogonalRegularizer", [w], |[w]| {
            check_factor(factor).and(w.shape()?.of_rank::<2>("a matrix"))?;
            let (count, rows) = (w.dims()?[0], l2_normalize(&w, 1));
            let cosines = matmul(&rows, matrix_transpose(&rows)) * (1 - eye(count, w.dtype()));
            let pairs = (count as f64 * (count as f64 - 1.0)).max(1.0);
            Ok(reduce_sum(abs(cosines), ..) * (factor / pairs))
        })
    }
}

/// As [`orthogonal`], between columns.
pub fn orthogonal_columns(factor: f64) -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    move |w| orthogonal(factor)(matrix_transpose(w))
}

fn check_factor(factor: f64) -> Result<()> {
    let is_valid = factor.is_finite() && factor >= 0.0;
    ensure!(is_valid, InvalidArgument, "a factor is finite and at least 0, not {factor}");
    Ok(())
}
