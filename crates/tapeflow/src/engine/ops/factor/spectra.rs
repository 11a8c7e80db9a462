//! The gradients of singular values, eigenvalues and their vectors. `g` before a name is the
//! gradient of that.
//!
//! The rules divide by the gaps between values. Where a gap is zero, so is its numerator for any
//! smooth target, and the right term is a limit that the incoming gradients do not determine. It is
//! known to be zero only if the target does not read the two vectors, and does not tell the two
//! values apart. Anything else is refused, even with no gradient for the values: the target may
//! have them from another factorisation, or from the matrix itself.

use crate::engine::ops::create::iota;
use crate::engine::ops::require::require;
use crate::linalg::{adjoint, diag, matmul};
use crate::math::{logical_and, logical_not, logical_or, reciprocal};
use crate::{DType, Tensor, abs, add_n, cast, equal, expand_dims, greater, keep_dims, less_equal};
use crate::{maximum, not_equal, reduce_max, select, stop_gradient};

const NOT_UNIQUE: &str = "the target depends on the vectors of a repeated eigenvalue or singular \
    value, or of a singular value of zero. They are not unique, so the gradient cannot be found \
    through them; use only the values, or move those apart";

/// `s` is real, and `g` holds the gradients of `s`, `u` and `v`.
pub(super) fn svd(s: Tensor, u: Tensor, v: Tensor, g: &[Option<Tensor>]) -> Tensor {
    let of_values = g[0].as_ref().map(|gs| matmul(&u * across(&cast(gs, u.dtype())), adjoint(&v)));
    if g[1].is_none() && g[2].is_none() {
        return add_n(of_values);
    }
    let spectrum = Spectrum::new(&s, g);
    let [gu, gv] = [(&u, &g[1]), (&v, &g[2])]
        .map(|(vectors, g)| g.clone().unwrap_or_else(|| crate::zeros_like(vectors)));
    let (within_u, within_v) = (matmul(adjoint(&u), &gu), matmul(adjoint(&v), &gv));
    let [turn_u, turn_v] = [&within_u, &within_v].map(|within| within - adjoint(within));

    // Turning `u` and `v` alike changes the matrix by a gap, and against each other by a sum.
    let alike = spectrum.over_gaps(&turn_u + &turn_v);
    let (sums, may_turn) =
        (across(&s) + down(&s), logical_or(off_diagonal(&s), u.dtype().is_complex()));
    let ignores = equal(&spectrum.gvalues, 0);
    let ignores_pair = logical_and(across(&ignores), down(&ignores));
    let against = spectrum.of_pairs(turn_u - turn_v, sums, may_turn, ignores_pair);
    let inside = matmul(matmul(&u, (alike + against) / 2), adjoint(&v));

    // The vectors of the longer side can also leave the space that they span.
    let outside = |own: &Tensor, g: Tensor, within: Tensor| {
        let has_room = greater(own.dim(-2).to_tensor(DType::I64), s.dim(-1).to_tensor(DType::I64));
        let x = g - matmul(own, within);
        spectrum.quotient(
            x,
            across(&spectrum.gradient_sizes),
            across(&s),
            has_room,
            across(&ignores),
        )
    };
    let of_u = g[1].as_ref().map(|_| matmul(outside(&u, gu, within_u), adjoint(&v)));
    let of_v = g[2].as_ref().map(|_| matmul(&u, adjoint(outside(&v, gv, within_v))));
    add_n([of_values, Some(inside), of_u, of_v].into_iter().flatten())
}

/// `values` are real, and `g` holds the gradients of `values` and `v`. The result is Hermitian.
pub(super) fn eigen(values: Tensor, v: Tensor, g: &[Option<Tensor>]) -> Tensor {
    let of_values = g[0].as_ref().map(|gvalues| diag(cast(gvalues, v.dtype())));
    let of_vectors = g[1].as_ref().map(|gv| {
        let within = matmul(adjoint(&v), gv);
        Spectrum::new(&values, g).over_gaps(&within - adjoint(&within)) / 2
    });
    matmul(matmul(&v, add_n([of_values, of_vectors].into_iter().flatten())), adjoint(&v))
}

/// `x[j]` at row `i` and column `j`.
fn across(x: &Tensor) -> Tensor {
    expand_dims(x, -2)
}

/// `x[i]` at row `i` and column `j`.
fn down(x: &Tensor) -> Tensor {
    expand_dims(x, -1)
}

fn off_diagonal(values: &Tensor) -> Tensor {
    let places = iota(&values.dim(-1));
    not_equal(across(&places), down(&places))
}

/// The distance from 1 to the next number of a real dtype.
fn epsilon(dtype: DType) -> f64 {
    if dtype == DType::F32 { f32::EPSILON.into() } else { f64::EPSILON }
}

/// The values of a factorisation, and what the target is seen to make of them.
struct Spectrum {
    values: Tensor,
    gvalues: Tensor,
    /// For each value, the largest size in the gradients of its vectors.
    gradient_sizes: Tensor,
}

impl Spectrum {
    /// `g` holds the gradient of `values`, and those of their vectors, of which there is one.
    fn new(values: &Tensor, g: &[Option<Tensor>]) -> Self {
        let gradient_sizes = g[1..].iter().flatten().map(|g| reduce_max(abs(stop_gradient(g)), -2));
        Self {
            values: values.clone(),
            gvalues: g[0].clone().unwrap_or_else(|| crate::zeros_like(values)),
            gradient_sizes: gradient_sizes.reduce(maximum).expect("a vector has a gradient"),
        }
    }

    /// `x[i, j] / (values[j] - values[i])`, and 0 on the diagonal.
    fn over_gaps(&self, x: Tensor) -> Tensor {
        let gaps = across(&self.values) - down(&self.values);
        let treats_alike = equal(across(&self.gvalues), down(&self.gvalues));
        self.of_pairs(x, gaps, off_diagonal(&self.values), treats_alike)
    }

    /// The [`quotient`](Self::quotient) for an `x` that comes from the vectors of both values.
    fn of_pairs(&self, x: Tensor, divisors: Tensor, applies: Tensor, is_known: Tensor) -> Tensor {
        let gradient_sizes = maximum(across(&self.gradient_sizes), down(&self.gradient_sizes));
        self.quotient(x, gradient_sizes, divisors, applies, is_known)
    }

    /// `x / divisors` where `applies`, and 0 elsewhere. A quotient that rounding decides is 0 too,
    /// if the limit `is_known` and the `gradient_sizes` that `x` comes from are zero.
    fn quotient(
        &self,
        x: Tensor,
        gradient_sizes: Tensor,
        divisors: Tensor,
        applies: Tensor,
        is_known: Tensor,
    ) -> Tensor {
        let (sizes, epsilon) =
            (across(&abs(stop_gradient(&self.values))), epsilon(gradient_sizes.dtype()));
        let (largest, divisor_sizes) = (reduce_max(&sizes, keep_dims(-1)), abs(&divisors));
        // The values were computed in double precision, and then each was rounded to its dtype.
        let rounding = &largest * (64.0 * f64::EPSILON) + sizes * (4.0 * epsilon);
        // A wider gap, as between small values, still magnifies an `x` that is mostly rounding.
        let is_noise = logical_and(
            less_equal(&divisor_sizes, largest * (8.0 * epsilon)),
            less_equal(abs(&x), &gradient_sizes * (32.0 * epsilon)),
        );
        let vanishes =
            logical_and(&applies, logical_or(less_equal(divisor_sizes, rounding), is_noise));
        let is_sound =
            logical_or(logical_not(&vanishes), logical_and(is_known, equal(gradient_sizes, 0)));

        // The check is attached to the factor, because forward mode keeps that and drops `x`.
        let counts = logical_and(applies, logical_not(vanishes));
        let factor = select(&counts, reciprocal(select(&counts, divisors, 1)), 0);
        &x * cast(require(factor, is_sound, NOT_UNIQUE), x.dtype())
    }
}
