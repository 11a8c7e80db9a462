//! The functions that are checked. A new primitive needs a line here that applies it.

use super::{Entry, Input};
use crate::bitwise::*;
use crate::engine::ops::elementwise::special::igamma_slope;
use crate::image::*;
use crate::linalg::*;
use crate::math::*;
use crate::nn::*;
use crate::signal::*;
use crate::*;

const fn of(dims: &'static [usize]) -> Input {
    Input { dims, range: (-2.0, 2.0), is_complex: false }
}

const fn within(low: f64, high: f64) -> Input {
    Input { range: (low, high), ..of(&[2, 3]) }
}

const fn z(input: Input) -> Input {
    Input { is_complex: true, ..input }
}

const ANY: Input = of(&[2, 3]);
const POSITIVE: Input = within(0.3, 2.0);
const UNIT: Input = within(-0.8, 0.8);
const ROW: Input = of(&[3]);
const COLUMN: Input = of(&[2, 1]);
const SCALAR: Input = of(&[]);
const CUBE: Input = of(&[2, 3, 4]);
const SQUARE: Input = of(&[2, 3, 3]);
const TALL: Input = of(&[4, 2]);
const SIX: Input = of(&[6]);
const VOLUMES: Input = of(&[1, 4, 3, 3, 2]);
const IMAGES: Input = of(&[2, 6, 5, 3]);

/// `x`, doubled where `flags` are true.
fn gated(x: &Tensor, flags: Tensor) -> Tensor {
    x * (cast(flags, DType::F64) + 1)
}

fn to_cpu(x: &Tensor) -> Tensor {
    x.to_device(Device::Cpu)
}

/// A well-conditioned matrix, made from any square one.
fn regular(x: &Tensor) -> Tensor {
    x / 2 + eye(3, x.dtype()) * 3
}

/// A Hermitian, positive definite matrix.
fn definite(x: &Tensor) -> Tensor {
    matmul(x, adjoint(x)) + eye(3, x.dtype())
}

/// A function of a decomposition that does not depend on its vectors' signs or phases.
fn without_phases(left: &Tensor, values: &Tensor, right: &Tensor) -> Tensor {
    matmul(left * expand_dims(cast(sin(values), left.dtype()), -2), adjoint(right))
}

/// Some integers that depend on `x`.
fn whole(x: &Tensor) -> Tensor {
    cast(floor(x * 2) + 5, DType::I32)
}

fn flipped(a: bool, b: bool) -> MatMulOptions {
    MatMulOptions::default().transpose_a(a).transpose_b(b)
}

fn dilated() -> Conv2dOptions {
    Conv2dOptions::default()
        .dilations([2, 1])
        .strides([1, 2])
        .padding(Padding::Explicit([[1, 0], [2, 1]]))
}

fn overlapping() -> Pool2dOptions {
    Pool2dOptions::new([2, 3]).strides([1, 2]).dilations([2, 1]).padding(Padding::Same)
}

/// Calls `body` through a function that is traced for any size.
fn traced(x: &Tensor, body: impl Fn(Tensor) -> Result<Tensor> + Send + Sync) -> Result<Tensor> {
    function(body)
        .input_signature([TensorSpec::new(x.dtype(), vec![-1; x.rank()?])])
        .call(x.clone())
}

macro_rules! table {
    ($(($($name:ident: $input:expr),+) => $body:expr;)*) => {
        vec![$(Entry {
            source: stringify!($body),
            inputs: vec![$($input),+],
            function: |inputs| {
                let [$($name),+] = inputs else { unreachable!("an input for each name") };
                Ok($body)
            },
        }),*]
    };
}

/// Entries for functions of one argument, at each of the given inputs.
macro_rules! unary {
    ($($inputs:tt: $($function:ident)+;)*) => {
        [$($($inputs.map(|input| Entry {
            source: stringify!($function),
            inputs: vec![input],
            function: |x| Ok($function(&x[0])),
        }).into_iter().collect::<Vec<_>>(),)+)*].into_iter().flatten()
    };
}

pub(super) fn entries() -> impl Iterator<Item = Entry> {
    let unary = unary! {
        [ANY, z(ANY)]: negative square abs sign real imag conj angle identity to_cpu;
        [ANY, z(UNIT)]: exp expm1 sin cos sinh cosh tanh sigmoid silu atan asinh;
        [POSITIVE, z(POSITIVE)]: sqrt rsqrt reciprocal log log1p;
        [UNIT, z(UNIT)]: tan asin acos atanh;
        [within(1.2, 3.0), z(ANY)]: acosh;
        [POSITIVE]: lgamma digamma;
        [UNIT]: erfinv;
        [within(0.1, 0.9)]: ndtri;
        [ANY]: bessel_i0e bessel_i1e log_sigmoid l2_loss;
        [z(CUBE)]: fft ifft2d fft3d;
        [ANY]: erf erfc softplus gelu approximate_gelu relu elu selu softsign;
        [within(-3.0, 9.0)]: relu6;
    };
    unary.chain(table! {
        (x: COLUMN, y: ROW) => x + y;
        (x: z(COLUMN), y: z(ROW)) => x - y;
        (x: COLUMN, y: ROW) => x * y;
        (x: z(ANY), y: z(SCALAR)) => x * y;
        (x: ROW, y: POSITIVE) => x / y;
        (x: z(ROW), y: z(ANY)) => x / y;
        (x: ROW, y: POSITIVE) => divide_no_nan(x, y * [1, 0, 1]);
        (x: z(ROW), y: z(ANY)) => multiply_no_nan(x, y);
        (x: POSITIVE, y: ROW) => pow(x, y);
        (x: z(POSITIVE), y: z(ROW)) => pow(x, y);
        (x: ANY) => pow(x, 3);
        (x: ROW, y: POSITIVE) => x % y + floordiv(x, y) * x;
        (x: COLUMN, y: ROW) => maximum(x, y) * minimum(x, y * 2);
        (x: ANY, low: SCALAR) => clip_by_value(x, low, low + 1);
        (x: COLUMN, y: ROW) => atan2(x, y);
        (x: COLUMN, y: ROW) => complex(x, y);
        (x: z(COLUMN), y: z(ROW)) => squared_difference(x, y);
        (x: ANY, alpha: ROW) => leaky_relu(x, alpha);
        (x: ANY) => x * (floor(x) + ceil(x) + round(x));
        (x: ANY, y: ANY, w: ANY) => add_n([x, y, w, x]);
        (x: ANY) => cast(x, DType::Complex128) * Complex::new(1.0, 2.0);
        (x: z(ANY)) => cast(x, DType::F64);

        (x: COLUMN, y: ROW) => select(less(x, y), x * y, y);
        (x: ANY) => gated(x, logical_and(less_equal(x, 1), greater_equal(x, -1)));
        (x: ANY) => gated(x, logical_or(equal(floor(x), 0), is_nan(x)));
        (x: ANY) => gated(x, logical_xor(not_equal(floor(x), 0), logical_not(is_inf(x))));
        (x: ANY) =>
            gated(x, logical_and(reduce_any(greater(x, 0), 0), reduce_all(is_finite(x), ..)));
        (x: ANY) => x * cast(argmax(x, 0) + argmin(x, 0) * 2, DType::F64);

        (x: CUBE) => reduce_sum(x, [0, 2]);
        (x: z(CUBE)) => reduce_mean(x, keep_dims(1));
        (x: CUBE) => reduce_prod(x, [0, 2]);
        (x: z(ANY)) => reduce_prod(x, ..);
        (x: ANY) => reduce_prod(x * [[1, 1, 0], [1, 0, 0]], 0);
        (x: CUBE) => reduce_max(x, -1) * reduce_min(x, [2]);
        (x: CUBE) => reduce_logsumexp(x, 1);
        (x: CUBE) => reduce_std(x, [0, 1]);
        (x: z(ANY)) => norm(x, -1);

        (x: CUBE) => transpose(reshape(x, [3, -1, 2]), [2, 0, 1]);
        (x: COLUMN) => broadcast_to(squeeze(expand_dims(x, 0), 0), [4, 2, 3]);
        (x: ANY) => tile(x, [2, 3]);
        (x: SCALAR) => fill([2, 2], x);
        (start: SCALAR, delta: SCALAR) => range(start, start + delta * 3.5, delta);
        (start: SCALAR, stop: SCALAR) => linspace(start, stop, 4);
        (x: CUBE) => x.slice(s![-1, NewAxis, ..., ..;-2]);
        (x: CUBE, y: ROW) => x.clone().with_slice(s![..., 1], y);
        (x: ANY, y: COLUMN) => concat([x, y, x], 1);
        (x: CUBE) => stack(&unstack(x, 4, 2)[1..], 0);
        (x: CUBE) => split_sizes(x, [1, -1], 1).remove(1);
        (x: ANY, value: SCALAR) => pad_with(x, [[1, 0], [1, 2]], PadMode::constant(value));
        (x: ANY) => pad_with(x, [[1, 1], [2, 0]], PadMode::Reflect);

        (x: CUBE) => gather(x, [[1, 0], [1, 1]], 0);
        (x: z(CUBE)) => gather(x, [3, 0, 3], -1);
        (x: CUBE) => gather(x, [2, 2], 1) * gather(x, [0, 2], 1);
        (x: CUBE) =>
            gather_with(x, [[3, 3], [0, 1]], GatherOptions::default().batch_dims(1).axis(2));
        (x: CUBE) => gather_nd(x, [[1, 2], [0, 0], [1, 2]]);
        (x: ANY) => scatter_nd([[3], [3]], x, [4, 3]);
        (x: ANY, y: ROW) => tensor_scatter_nd_update(x, [[0, 1], [1, 2], [0, 1]], y);
        (x: ANY, y: ANY) => tensor_scatter_nd_add(x, [[1], [1]], y);
        (x: ANY, y: SCALAR) => tensor_scatter_nd_sub(x, [[0, 2], [1, 0]], y);
        (on: SCALAR, off: SCALAR) =>
            one_hot_with([2, 0], 3, OneHotOptions::default().values(on, off));

        (a: ANY, b: of(&[3, 4])) => matmul(a, b);
        (a: z(CUBE), b: z(of(&[2, 4]))) => matmul_with(a, b, flipped(false, true));
        (a: CUBE, b: of(&[3, 2])) => matmul_with(a, b, flipped(true, false));
        (a: z(of(&[2, 1, 3, 2])), b: z(of(&[3, 4, 3]))) => matmul_with(a, b, flipped(true, true));
        (a: ANY, b: CUBE) => matmul(a, b);

        (x: IMAGES, w: of(&[3, 2, 3, 2])) => conv2d(x, w, [2, 1], Padding::Same);
        (x: IMAGES, w: of(&[2, 3, 3, 2])) => conv2d_with(x, w, dilated());
        (x: of(&[2, 3, 3, 2]), w: of(&[3, 2, 3, 2])) =>
            conv2d_transpose(x, w, [2, 6, 5, 3], [2, 2], Padding::Same);
        (x: IMAGES, w: of(&[3, 2, 3, 1])) => depthwise_conv2d(x, w, [2, 2], Padding::Same);
        (x: IMAGES, w: of(&[2, 3, 3, 2])) => depthwise_conv2d_with(x, w, dilated());
        (x: IMAGES) => resize(x, [4, 7], ResizeMethod::Bilinear);
        (x: IMAGES) => resize(x, [7, 3], ResizeMethod::Nearest);
        (x: of(&[1, 4, 2, 2])) => depth_to_space(sin(space_to_depth(x, 2)), 2);
        (x: CUBE) => batch_to_space(space_to_batch(x, &[2], &[[1, 0]]), &[2], &[[0, 1]]);
        (x: IMAGES, w: ROW) =>
            fused_batch_norm(x, w, w, w, w, BatchNormOptions::default())[0].clone();
        (a: CUBE, b: of(&[3, 3, 4])) => einsum("...ik,iik->...kk", [a, b]);
        (x: CUBE) => band_part(x, 1, 0);
        (x: ANY, y: ROW) => bias_add(ensure_shape(x, [2, -1]), y);
        (x: CUBE) => slice(x, [x.dim(0) - 1, 1.into(), 0.into()], [1, 2, -1]);
        (x: IMAGES) => avg_pool2d(x, [3, 2], [2, 1], Padding::Same);
        (x: IMAGES) => max_pool2d(x, [2, 2], [2, 2], Padding::Valid);
        (x: IMAGES) => max_pool2d_with(x, overlapping());
        (x: IMAGES) => avg_pool2d_with(x, overlapping());

        (x: CUBE) => softmax(x, 1);
        (x: CUBE) => log_softmax(x, -1);
        (x: ANY) => sparse_softmax_cross_entropy_with_logits([2, 0], x);
        (labels: POSITIVE, x: ANY) => softmax_cross_entropy_with_logits(labels, x);
        (labels: POSITIVE, x: ANY) => sigmoid_cross_entropy_with_logits(labels, x);
        (x: of(&[2, 4, 3]), scale: ROW, offset: ROW) => layer_norm(x, scale, offset, 0.01);
        (x: ANY, mean: ROW, variance: POSITIVE, w: ROW) =>
            batch_normalization(x, mean, variance, w, w, 0.01);
        (q: CUBE, k: of(&[5, 4]), v: of(&[2, 5, 2])) => attention(q, k, v, Mask::Causal);
        (q: ANY, k: ANY) =>
            attention(q, k, k, Mask::Keep(constant([[false, false], [true, true]])));

        (q: ANY, k: ANY) => attention(q, k, k, Mask::CausalKeep(constant([false, true])));
        (q: ANY, k: of(&[4, 3])) =>
            attention(q, k, k, Mask::CausalAtEndKeep(constant([true, false, true, true])));
        (x: POSITIVE) => polygamma(2, x + 0.5) + zeta(2.5, x + 0.5) + betainc(1.5, 2.5, x / 2.5);
        (x: POSITIVE) => igamma(1.5, x) * igammac(2.5, x) + igamma_slope(1.5, x);
        (x: ROW, y: POSITIVE) => xlogy(x, y) + xlog1py(x, y) + xdivy(x, y);
        (x: ROW, y: POSITIVE) => truncatemod(x, y) + truncatediv(x, y) * x;
        (x: ANY) => x * cast(bitwise_xor(bitwise_or(whole(x), 2), 5), DType::F64);
        (x: ANY) => x * cast(bitwise_and(invert(whole(x)), 3), DType::F64);
        (x: ANY) => x * cast(right_shift(left_shift(whole(x), 2), 1), DType::F64);
        (x: ANY) => x * cast(bitcast(whole(x), DType::U8).slice(s![..., 0]), DType::F64);
        (x: z(CUBE)) =>
            cumsum_with(x, 1, CumulativeOptions::default().exclusive(true).reverse(true));
        (x: ANY) => cumprod(x * [[1, 0, 1], [1, 1, 1]], -1);
        (x: ANY) => cumulative_logsumexp(x, 1);
        (x: CUBE) => top_k(x, 2)[0].clone();
        (x: CUBE) => sort(x, 1, Direction::Ascending);
        (x: ANY) => x * cast(searchsorted([[-1.0, 0.5], [0.0, 1.0]], x, Side::Right), DType::F64);
        (x: SIX) => x * cast(unique(whole(x))[1].clone(), DType::F64);
        (x: CUBE) => boolean_mask(x, [true, false, true], 1);
        (x: SIX) =>
            dynamic_stitch([[3, 0, 1], [2, 5, 4]], dynamic_partition(x, [0, 1, 1, 0, 0, 1], 2));
        (x: ANY) => roll(repeat(reverse_sequence(x, [2, 3], 1, 0), [2, 0, 1], 1), -1, 1);
        (x: SIX) => segment_mean(x, [0, 0, 1, 3, 3, 3]) * segment_max(x, [0, 1, 1, 1, 3, 3]);
        (x: of(&[6, 2])) =>
            unsorted_segment_prod(x * [[1], [0], [1], [0], [1], [1]], [2, 0, 0, 0, -1, 2], 3);
        (x: ANY, y: ANY) => tensor_scatter_nd_min(x, [[1], [1]], y);
        (x: CUBE) => diag(diag_part_with(x, DiagOptions::default().k(-1..=2)));
        (a: ANY, b: CUBE) => tensordot(cross(a, sin(a)), b, [&[1, 0], &[1, 0]]);
        (x: SQUARE) => cholesky(definite(x));
        (x: z(SQUARE)) => cholesky(definite(x));
        (a: z(SQUARE), b: z(of(&[3, 2]))) => solve(regular(a), b);
        (a: of(&[3, 3]), b: CUBE) => solve(regular(a), b);
        (a: z(TALL)) => svdvals(a);
        (a: SQUARE, b: CUBE) => triangular_solve(regular(a), b, Triangle::Upper);
        (a: SQUARE) => det(regular(a)) / 10 + trace(inv(regular(a)));
        (a: z(SQUARE)) => det(regular(a)) / 10;
        (a: TALL) => { let [q, r] = qr(a, false); matmul(square(q), square(r)) };
        (a: ANY) => { let [q, r] = qr(a, false); matmul(square(q), square(r)) };
        (a: z(TALL)) => { let [q, r] = qr(a, false); matmul(square(q), square(r)) };
        (a: TALL) => { let [s, u, v] = svd(a, false); without_phases(&u, &s, &v) };
        (a: z(ANY)) => { let [s, u, v] = svd(a, false); without_phases(&u, &s, &v) };
        (a: SQUARE) => { let [e, v] = eigh(a); without_phases(&v, &e, &v) };
        (a: z(SQUARE)) => { let [e, v] = eigh(definite(a) / 4); without_phases(&v, &e, &v) };
        (x: CUBE) => irfft2d(square(rfft2d(x / 4, [2, 5])), [3, 6]);
        (x: CUBE, w: of(&[2, 4, 2])) => conv1d(x, w, 2, Padding::Causal);
        (x: of(&[1, 4, 3, 4]), w: of(&[2, 2, 2, 4])) =>
            conv2d(
                ensure_shape(x, [-1, -1, -1, 4]),
                ensure_shape(w, [2, 2, 2, 4]),
                [1, 1],
                Padding::Same,
            );
        (x: IMAGES, w: of(&[2, 2, 1, 6])) =>
            conv2d_with(ensure_shape(x, [-1, -1, -1, 3]), ensure_shape(w, [2, 2, 1, 6]), dilated());
        (x: SIX) => random::stateless_shuffle(x, [1, 2]);
        (x: ANY) =>
            x * cast(random::stateless_categorical(x, 3, random::fold_in([1, 2], 3)), DType::F64);
        (x: VOLUMES, w: of(&[2, 2, 2, 2, 2])) => conv3d(x, w, [2, 1, 2], Padding::Same);
        (x: VOLUMES) => max_pool3d(x, [2; 3], [2; 3], Padding::Same);
        (x: VOLUMES) => avg_pool3d(x, [3; 3], [2; 3], Padding::Same);
        (x: IMAGES) => extract_patches(x, [2, 2], [2, 3], [2, 1], Padding::Same);
        (x: IMAGES) => local_response_normalization(x, 1, 1.0, 0.5, 0.75);
        (x: IMAGES) => resize(x, [4, 8], ResizeMethod::Bicubic);
        (x: ANY, y: ROW) =>
            clip_by_norm(l2_normalize(x, 0), 1.1, 1) * &clip_by_global_norm([x, y], 1).0[1];
        (labels: within(0.1, 0.9), p: within(0.1, 0.9)) =>
            losses::binary_crossentropy(labels, p, losses::Scores::Probabilities);
        (x: ANY, y: ANY) => losses::log_cosh(x, y) + losses::huber(x, y, 1.0);
        (x: ANY, y: ROW) => traced(x, |x| Ok(bias_add(x, y)))?;
        (x: ANY) => x * cast(floor(cast(x, DType::F16)), x.dtype());
        (x: ANY) => stateless_dropout(x, 0.4, [1, 2]);
        (mean: ROW, stddev: SCALAR) =>
            random::stateless_normal([2, 3], [1, 2], mean, stddev, DType::F64);
        (x: ANY) => custom_gradient(x, |x| Ok((sin(&x), move |dy: Tensor| Ok(dy * cos(&x)))))?;
        (x: ANY) =>
            override_gradient("Sin", |op, dy| Ok(Some(dy.first() * cos(op.input(0))).into()), || {
                Ok(sin(x))
            })?;
        (x: ANY, y: ROW) => recompute_grad(x.clone(), |x| Ok(sin(x * y)))?;
        (x: ANY) => debugging::assert_all_finite(x, "finite").map(|()| x * x)?;
        (x: ROW, y: ROW) => TensorArray::growing(DType::F64, [3]).write(2, x).write(0, y).stack();
        (x: ANY, y: ROW) => traced(x, |x| scan(|h, row| Ok(sin(h * row + y)), x, y.clone()))?;
        (x: ANY, y: ROW) =>
            traced(x, |x| cond(less(reduce_sum(&x, ..), 0), || Ok(&x * y), || Ok(sin(&x))))?;
        (x: ANY) =>
            Variable::new(2.0)
                .and_then(|w| traced(x, |x| Ok(reshape(&x, [x.dim(1), x.dim(0)]) * &w)))?;
    })
}
